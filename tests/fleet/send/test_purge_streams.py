"""Purges that keep coming, or pile up, while a node has other work."""

import msgspec
import pytest

from distrib.fleet.control import housekeeping
from distrib.fleet.store import topics
from distrib.registry.store import Draft
from support.cluster import gated
from support.nodes import QUICK, catch_up, problems, succeed, waiting_for
from support.purges import RECORDS_SCOPE, engine_for, purged, scopes, wait_for_drain
from support.waiting import wait_for

SIGNED = {"clearCache": RECORDS_SCOPE["clearCache"] | {"signed": True}}


def test_a_node_gets_ready_without_waiting_for_purges_sent_since_it_joined(sqlite_cluster):
    takes_turn = {"run": ["sh", "-c", "echo >> began; until rm turn; do sleep 0.02; done"]}
    node = sqlite_cluster.node(handlers={"clearCache": takes_turn})
    wait_for(lambda: node.lines("began"))
    sqlite_cluster.fleet.purge(tags="a")
    assert sqlite_cluster.fleet.broadcast("ping").wait(30).ok  # so it has read the purge
    assert waiting_for(node)
    (node.folder / "turn").touch()
    catch_up(node)
    wait_for(lambda: len(node.lines("began")) == 2)


def test_a_rerun_has_only_the_scopes_that_waited_for_the_same_commands(sqlite_cluster):
    fleet, handlers = sqlite_cluster.fleet, {"one": gated("one"), "two": gated("two")}
    node = catch_up(sqlite_cluster.node(handlers=RECORDS_SCOPE | handlers))
    fleet.broadcast("one")
    node.wait_at_gate("one")
    succeed(fleet.broadcast("clearCache"))
    fleet.broadcast("two")
    succeed(fleet.purge(tags="a"))
    node.open_gate("one")
    wait_for(lambda: len(scopes(node)) == 4)
    node.open_gate("two")
    wait_for(lambda: len(scopes(node)) == 5)
    assert scopes(node)[3:] == [None, {"tags": ["a"], "urls": []}]


def test_a_stream_of_purges_reaches_a_node_that_wants_signatures(sqlite_cluster):
    node = catch_up(sqlite_cluster.node(handlers=SIGNED))
    wait_for_drain(sqlite_cluster)
    for tag in "abc":
        sqlite_cluster.fleet.purge(tags=tag)
    wait_for(lambda: purged(node) == set("abc"))


def test_a_purge_from_the_table_is_a_whole_clear_where_signatures_are_needed(sqlite_cluster):
    node = catch_up(sqlite_cluster.node(handlers=SIGNED))
    with engine_for(sqlite_cluster.url) as engine, engine.begin() as connection:
        sqlite_cluster.fleet.purge(tags="a", within=connection)
    wait_for(lambda: scopes(node) == [None, None])


@pytest.mark.parametrize("handlers", [RECORDS_SCOPE, SIGNED], ids=["unsigned", "signed"])
def test_the_clear_for_missed_purges_follows_earlier_commands(
    sqlite_cluster, monkeypatch, handlers
):
    fleet = sqlite_cluster.fleet
    node = catch_up(sqlite_cluster.node(handlers=handlers | {"deploy": gated()}))
    node.stop()
    fleet.broadcast("deploy")
    for number in range(25):
        fleet.purge(tags=f"t{number}", to=node.id)
    monkeypatch.setattr(housekeeping, "_PURGES_KEPT", 20)
    monkeypatch.setattr(housekeeping, "PURGE_KEPT_FOR", 0)
    housekeeping.Housekeeper(fleet.store).sweep(3600)
    node.start().wait_at_gate()
    wait_for(lambda: scopes(node).count(None) == 2)
    node.open_gate()
    wait_for(lambda: scopes(node).count(None) == 3)


def test_a_purge_in_waves_is_recorded_where_every_agent_looks_for_rollouts(sqlite_cluster):
    node = catch_up(sqlite_cluster.node(handlers=RECORDS_SCOPE))
    succeed(purge := sqlite_cluster.fleet.purge(tags="a", batch=1))
    assert purged(node) == {"a"}
    assert purge.id in sqlite_cluster.fleet.store.broadcasts.ids(after="", limit=10)


def test_purges_that_fail_do_not_each_start_a_whole_clear(sqlite_cluster):
    fleet = sqlite_cluster.fleet
    node = sqlite_cluster.node(handlers={"clearCache": {"run": ["test", "-e", "mended"]}})
    for _ in range(20):
        assert fleet.purge(tags="a").wait(30).exit_code == 1
    assert fleet.store.sql.count(topics.BROADCASTS) < 10
    (node.folder / "mended").touch()
    catch_up(node)


def test_an_agent_drops_its_complaint_when_another_drains_the_table(sqlite_cluster):
    nodes = sqlite_cluster.nodes(2, instance=QUICK)
    with engine_for(sqlite_cluster.url) as engine:
        with engine.begin() as connection:
            connection.exec_driver_sql("ALTER TABLE distrib_purges RENAME TO away")
        wait_for(lambda: all(map(problems, nodes)))
        with engine.begin() as connection:
            connection.exec_driver_sql("ALTER TABLE away RENAME TO distrib_purges")
    wait_for(lambda: not any(map(problems, nodes)))


def test_a_record_with_a_nul_does_not_stop_the_housekeeping(postgres_cluster, monkeypatch):
    store = postgres_cluster.fleet.store
    command = {"register": store.name, "id": "0", "kind": "broadcast", "handler": "clearCache"}
    record = {"v": 1, "command": command | {"sent": 1, "expires": 2}, "targets": ["a\0"]}
    store.sql.put([Draft([topics.PURGES], f"0{n}", msgspec.json.encode(record)) for n in range(25)])
    monkeypatch.setattr(housekeeping, "_PURGES_KEPT", 20)
    housekeeping.Housekeeper(store).sweep(3600)
    assert store.sql.count(topics.PURGES) == 20
