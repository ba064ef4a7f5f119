"""The stored rows of the log of purges open whole, and a node goes on from its stored cursor."""

import msgspec
import pytest
import sqlalchemy as sa

from distrib.fleet.model.commands import Envelope
from distrib.fleet.model.instances import Registration
from distrib.fleet.model.purge_log import START, digest_of, read_entry
from distrib.fleet.model.records import Record
from distrib.fleet.store.forwarding import Forwarded
from distrib.fleet.store.purge_log import StoredEntry
from distrib.fleet.store.results import _LoggedResult
from distrib.registry.store import Draft
from support.nodes import QUICK, catch_up
from support.purges import RECORDS_SCOPE, engine_for, purged, scopes
from support.waiting import wait_for
from upgrades.test_formats import assert_kept
from upgrades.test_releases import stored

TYPES = {
    "commands": Envelope,
    "instances": Registration,
    "purges": Record,
    "results": _LoggedResult,
}


def rows(*folders):
    return [it for it in stored("v3", "purge_log.jsonl") if it["topic"].split("/")[2] in folders]


def put(cluster, some):
    cluster.fleet.store.sql.put(
        [
            Draft([it["topic"]], it["key"], msgspec.json.encode(it["body"]), owner=it["owner"])
            for it in some
        ]
    )


def ids():
    """Of the entries that are purges."""
    return [entry["id"] for it in rows("log") if "scope" in (entry := it["body"]["entry"])]


@pytest.mark.parametrize("folder", TYPES)
def test_a_row_beside_the_log_opens_whole(folder):
    (row,) = rows(folder)
    body = msgspec.json.encode(row["body"])
    assert_kept(row["body"], msgspec.json.decode(body, type=TYPES[folder]))


def test_the_state_of_forwarding_opens_whole():
    (state,) = stored("v3", "forwarded.json")
    assert_kept(state, msgspec.convert(state, Forwarded))


def test_a_nodes_scheduled_runs_open_whole():
    (registration,) = stored("v3", "scheduled.json")
    assert_kept(registration, msgspec.convert(registration, Registration))


def test_each_entry_opens_whole_and_has_its_digest():
    assert len(rows("log")) == 5
    for row in rows("log"):
        opened = msgspec.json.decode(msgspec.json.encode(row["body"]), type=StoredEntry)
        assert_kept(row["body"].pop("entry"), read_entry(opened.entry))
        assert_kept(row["body"], opened)
        assert digest_of(bytes(opened.entry)) == row["owner"]


def test_reports_follow_from_the_stored_cursor_and_result(cluster):
    put(cluster, rows("log", *TYPES))
    fleet, log = cluster.fleet, cluster.fleet.store.log
    assert [entry.id for _, entry in log.read_on(START, 10) if entry.scope] == ids()
    reports = [fleet.status(it).results for it in ids()]
    assert [it["web-1"].status for it in reports] == ["ok", "ok", "queued", "queued"]
    assert [list(it) for it in reports] == [["web-1"], ["web-1"], ["web-1", "web-2"], ["web-1"]]
    assert log.with_ticket(next(iter(rows("log")[0]["body"]["tickets"]))).cursor.number == 1
    assert "'shop.test/a' is no URL" in log.newest_widened().widened


def test_a_node_goes_on_from_the_stored_cursor(cluster):
    plain, keyed, asking, with_inboxes, widened = rows("log")
    put(cluster, [plain, keyed, asking, *rows("instances", "purges")])
    node = catch_up(cluster.node("web-1", RECORDS_SCOPE, instance=QUICK))
    before = len(scopes(node))
    for row in with_inboxes, widened:
        put(cluster, [row])
        wait_for(
            lambda row=row: cluster.fleet.store.log.readers().applied[node.id] == int(row["key"])
        )
    assert scopes(node)[before:] == [{"tags": ["inboxes"], "urls": []}, None]
    run = [it["command_id"] for it in node.events("command") if it["sender"] != "on_join"]
    assert run == ids()[1:]


def test_the_stored_row_of_the_table_is_numbered_with_its_senders_note(cluster):
    put(cluster, rows("log"))
    node = catch_up(cluster.node("web-1", RECORDS_SCOPE, instance=QUICK))
    (row,) = stored("v3", "purge_table.jsonl")
    with engine_for(cluster.url) as engine, engine.begin() as connection:
        connection.execute(sa.table("distrib_purges", *map(sa.column, row)).insert().values(row))
    wait_for(lambda: purged(node) == {"waiting"})
    entry = cluster.fleet.store.log.with_ticket("0123456789abcdef").entry
    assert (entry.number, entry.previous) == (6, rows("log")[-1]["owner"])
    assert entry.sender == "shop@app-1"
