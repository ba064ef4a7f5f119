"""The main job, with real agents on each database."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from distrib import NoTargetsError, RegisterError, UsageError
from distrib.errors import SetupError
from distrib.fleet.store import topics
from distrib.registry.store import Draft
from support.cluster import appends, gated
from support.nodes import catch_up
from support.waiting import wait_for

SAY = {"say": appends("{text}", args={"text": {}})}


def statuses(report):
    return {name: result.status for name, result in report.results.items()}


def test_a_refusal_after_an_unheard_commit_does_not_deny_the_send(sqlite_cluster, monkeypatch):
    fleet = sqlite_cluster.fleet
    put_new = fleet.store.sql.put_new

    def refuse(*_):
        raise SetupError("the password has changed")

    def commit_unheard(*arguments):
        put_new(*arguments)
        monkeypatch.setattr(fleet.store.sql, "put_new", refuse)
        raise RegisterError("the connection is closed")

    monkeypatch.setattr(fleet.store.sql, "put_new", commit_unheard)
    with pytest.raises(RegisterError, match=r"unknown whether .* --key first"):
        fleet.submit("ping", queue="work", key="first")
    with pytest.raises(SetupError, match="Nothing was sent"):
        fleet.submit("ping", queue="work", key="second")
    assert len(fleet.history()) == 1


def test_one_broadcast_empties_every_cache(cluster):
    nodes = cluster.nodes(3)
    for node in nodes:
        node.fill_cache()
    code, report = cluster.json("broadcast", "clearCache")
    assert code == 0
    assert [(it["instance"], it["status"]) for it in report["results"]] == [
        (node.id, "ok") for node in nodes
    ]
    assert [node.cached() for node in nodes] == [[], [], []]
    assert cluster.json("status", report["id"]) == (0, report)
    (line,) = wait_for(lambda: [e for e in nodes[0].events("command") if report["id"] in str(e)])
    assert (line["status"], line["sender"]) == ("ok", report["sender"])
    assert line["duration"] > 0


def test_a_node_that_was_stopped_runs_what_it_missed_once_and_in_order(cluster):
    stays, returns = cluster.nodes(2, SAY)
    assert returns.stop() == 0
    sent = [cluster.fleet.broadcast("say", {"text": str(number)}) for number in range(5)]
    assert statuses(sent[-1].wait()) == {stays.id: "ok", returns.id: "queued"}
    returns.start()
    assert statuses(sent[-1].wait()) == {stays.id: "ok", returns.id: "ok"}
    returns.stop()
    returns.start()
    assert cluster.fleet.broadcast("say", {"text": "5"}).wait().ok
    assert stays.lines() == returns.lines() == list("012345")


def test_a_bare_name_in_an_inbox_works_for_unsigned_handlers_only(cluster):
    node = catch_up(cluster.node(handlers={"deploy": appends()}))
    node.fill_cache()
    store, inbox = cluster.fleet.store.sql, [topics.inbox(node.id)]
    store.put([Draft(inbox, "a", b'"deploy"'), Draft(inbox, "b", b'"clearCache"')])
    wait_for(lambda: store.count(inbox[0]) == 0)
    answers = [json.loads(store.get(topics.results(key), node.id).body) for key in "ab"]
    assert [answer["status"] for answer in answers] == ["rejected", "ok"]
    assert (node.cached(), node.lines()) == ([], [])


def test_a_large_command_is_stored_once_and_arrives_whole(cluster):
    count = {"run": ["sh", "-c", 'printf %s "$1" | wc -c', "sh", "{text}"], "args": {"text": {}}}
    nodes = cluster.nodes(2, {"count": count})
    nodes[1].stop()
    sent = cluster.fleet.broadcast("count", {"text": "é" * 30_000})
    assert sent.wait().results["web-1"].output.strip() == "60000"
    assert len(cluster.fleet.store.sql.get(topics.inbox("web-2"), sent.id).body) < 100


def test_a_key_sends_once_however_many_use_it(cluster):
    node = cluster.node(handlers=SAY)
    send = lambda _: cluster.fleet.broadcast("say", {"text": "a"}, key="release-7")  # noqa: E731
    with ThreadPoolExecutor(4) as pool:
        sent = list(pool.map(send, range(8)))
    assert len({broadcast.id for broadcast in sent}) == 1
    with pytest.raises(UsageError, match="different command"):
        cluster.fleet.broadcast("say", {"text": "b"}, key="release-7")
    assert cluster.fleet.broadcast("say", {"text": "end"}).wait().ok
    assert node.lines() == ["a", "end"]


def test_selectors_pick_the_targets(sqlite_cluster):
    for name, role in (("web-1", "web"), ("web-2", "web"), ("db-1", "db")):
        sqlite_cluster.node(name, instance={"labels": {"role": role, "rack": 7}})

    def reached(*options, env=None):
        code, report = sqlite_cluster.json("broadcast", "ping", *options, env=env)
        assert code == 0
        return [result["instance"] for result in report["results"]]

    assert reached("--to", "web-*", "--exclude", "web-2") == ["web-1"]
    assert reached("--to", "db-1", "--to", "web-2") == ["db-1", "web-2"]
    assert reached("--where", "role=web", "--where", "rack=7") == ["web-1", "web-2"]
    assert reached("--exclude-self", env={"DISTRIB_INSTANCE": "web-1"}) == ["db-1", "web-2"]
    for selector in ({"where": {"role": "cache"}}, {"to": ["web-1", "wbe-2"]}):
        with pytest.raises(NoTargetsError, match="Nothing was sent"):
            sqlite_cluster.fleet.broadcast("ping", **selector)
    with pytest.raises(UsageError, match="empty"):
        sqlite_cluster.fleet.broadcast("ping", to=[])


def test_a_command_expires_unless_it_has_started(sqlite_cluster):
    node = sqlite_cluster.node(handlers={"slow": gated(), "next": appends()})
    slow = sqlite_cluster.fleet.broadcast("slow", ttl=2)
    node.wait_at_gate()
    behind = sqlite_cluster.fleet.broadcast("next", ttl=2)
    assert statuses(behind.wait()) == {node.id: "expired"}
    assert statuses(slow.report()) == {node.id: "running"}
    node.open_gate()
    assert slow.wait().ok
    wait_for(lambda: sqlite_cluster.fleet.store.sql.count(topics.inbox(node.id)) == 0)
    assert (behind.report().exit_code, node.lines()) == (1, [])


def test_an_unconfigured_clear_cache_is_rejected_with_a_hint(sqlite_cluster):
    sqlite_cluster.node(handlers={"clearCache": None})
    done = sqlite_cluster.cli("broadcast", "clearCache")
    assert done.returncode == 1
    assert "rejected" in done.stdout
    assert "[handlers.clearCache]" in done.stdout
