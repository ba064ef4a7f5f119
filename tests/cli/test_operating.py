"""Live output, `retry`, `retained` and the audit trail, as an operator meets them."""

import json
import re

import pytest

from cli.incident import Incident
from support.cluster import appends, gated
from support.nodes import DEPLOY, deploy, succeed
from support.waiting import wait_for

#: Prints a line, waits at the gate, and prints another.
TALKS = gated()
TALKS["run"][2] = f"printf 'first \\033[2J\\n'; {TALKS['run'][2]}; printf 'last'"


def test_a_failed_rollout_alerts_once_shows_why_and_is_finished_by_a_retry(postgres_cluster):
    cluster, incident = postgres_cluster, Incident(postgres_cluster)
    sent = cluster.cli(
        "broadcast", "deploy", "version=v2", "--retain", "--canary=1", "--batch=3", "-f"
    )
    first = re.search(r"id (\w+)", sent.stdout)[1]
    assert sent.returncode == 1
    assert f"distrib retry {first}" in sent.stdout
    incident.expect_alert(first)
    node = incident.broken[0]
    assert re.search(rf"{node} *\| disk is full", sent.stdout)
    logs = cluster.cli("logs", first, "--node", node)
    assert logs.stdout == f"{node} | unpacking v2\n{node} | disk is full\n"
    assert f"distrib retry {first}" in cluster.cli("resume", first).stdout
    assert [it["id"] for it in cluster.json("history", "--failed")[1]] == [first]
    assert cluster.json("retained")[1] == []

    incident.mend()
    code, report = cluster.json("retry", first)
    assert (code, report["retained"]) == (0, True)
    assert list(map(len, report["rollout"]["waves"])) == [3, 2]
    incident.expect_recovery()
    wait_for(lambda: [(it.nodes, it.behind) for it in cluster.fleet.retained()] == [(11, [])])
    assert "deploy version=v2" in cluster.cli("retained").stdout
    history = cluster.cli("history", "--command", "deploy").stdout
    assert f"a retry of {first}" in history
    assert "retried by " in history
    again = cluster.cli("retry", first)
    assert again.returncode == 4
    assert "ok everywhere" in again.stderr


@pytest.mark.parametrize("how", [["broadcast", "talk"], ["submit", "talk", "--queue", "q"]])
def test_follow_shows_each_line_once_while_it_runs(cluster, how):
    node = cluster.node(handlers={"talk": TALKS}, instance={"queues": ["q"]})
    process = cluster.spawn(*how, "--follow")
    assert "talk → " in process.stdout.readline()
    assert process.stdout.readline() == "web-1 | first \\x1b[2J\n"
    node.open_gate()
    rest, errors = process.stdout.read(), process.stderr.read()
    assert rest.startswith("web-1 | last\n  ok")
    assert "first" not in rest
    assert "Running since " in errors
    assert process.wait() == 0


def test_logs_shows_a_running_nodes_output_and_follows_it(sqlite_cluster):
    node = sqlite_cluster.node(handlers={"talk": TALKS})
    sent = sqlite_cluster.fleet.broadcast("talk")
    node.wait_at_gate()
    assert re.search(r"running .* since \d", sqlite_cluster.cli("status", sent.id).stdout)
    assert sqlite_cluster.fleet.store.outputs.find(sent.id, [node.id]) == {}
    process = sqlite_cluster.spawn("logs", sent.id, "-f", "--json")
    assert json.loads(process.stdout.readline()) == {"instance": "web-1", "text": "first \x1b[2J"}
    assert sqlite_cluster.cli("logs", sent.id).stdout == "web-1 | first \\x1b[2J\n"
    node.open_gate()
    assert json.loads(process.stdout.read())["text"] == "last"
    assert process.wait() == 0
    wrong = sqlite_cluster.cli("logs", sent.id, "--node", "web1")
    assert wrong.returncode == 2
    assert "did you mean web-1?" in wrong.stderr


def test_logs_shows_a_line_that_a_running_node_has_not_ended(sqlite_cluster):
    asks = gated()
    asks["run"][2] = f"printf 'Overwrite? '; {asks['run'][2]}"
    node = sqlite_cluster.node(handlers={"ask": asks})
    sent = sqlite_cluster.fleet.broadcast("ask")
    node.wait_at_gate()
    wait_for(lambda: sent.logs()[0].output)
    assert sqlite_cluster.cli("logs", sent.id).stdout == "web-1 | Overwrite? \n"


def test_the_history_keeps_the_start_of_large_arguments_and_finds_purges(sqlite_cluster):
    fleet = sqlite_cluster.fleet
    sqlite_cluster.node().stop()
    spared = [f"host-{number}.example.com" for number in range(100)]
    fleet.broadcast("deploy", {"version": "v2"}, exclude=spared, allow_unmatched=True)
    fleet.broadcast("deploy", {"notes": "x" * 3000, "count": 2})
    purges = [fleet.purge(tags="a").id, fleet.purge(tags="b", batch=1).id]
    assert [it.args for it in fleet.history(command="deploy", sender="")] == [
        {"notes": "x" * 200 + "…", "count": 2},
        {"version": "v2"},
    ]
    for sender in None, fleet.status(purges[0]).sender:
        assert [it.id for it in fleet.history(command="purge", sender=sender)] == purges[::-1]


def test_logs_of_a_task_names_its_worker_if_asked_for_another(sqlite_cluster):
    sqlite_cluster.node(handlers={"job": {"run": ["echo", "hi"]}}, instance={"queues": ["jobs"]})
    task = sqlite_cluster.fleet.submit("job", queue="jobs")
    assert sqlite_cluster.cli("logs", task.id, "-f", "--node", "web-1").stdout == "web-1 | hi\n"
    wrong = sqlite_cluster.cli("logs", task.id, "--node", "web-2")
    assert wrong.returncode == 2
    assert "was answered by web-1" in wrong.stderr


def test_a_flood_of_output_is_stored_only_in_part(sqlite_cluster):
    flood = gated()
    flood["run"][2] = f"seq 1000000; {flood['run'][2]}"
    node = sqlite_cluster.node(handlers={"flood": flood})
    sent = sqlite_cluster.fleet.broadcast("flood")
    wait_for(lambda: sent.logs()[0].output.endswith("\n1000000\n"))
    (log,) = sent.logs()
    assert len(log.output) <= 32 * 1024
    assert log.offset + len(log.output) == sum(len(str(it)) + 1 for it in range(1, 1000001))
    node.open_gate()
    succeed(sent)


def test_the_history_filters_and_names_who_did_what(cluster):
    cluster.node(handlers={"note": appends(), "broken": {"run": ["false"]}})
    fleet = cluster.fleet
    good, bad = (
        fleet.broadcast("note", to="web-*", sender="ci"),
        fleet.broadcast("broken", sender="ann"),
    )
    assert (good.wait().exit_code, bad.wait().exit_code) == (0, 1)
    later = fleet.broadcast("note", delay=600, sender="ann")
    fleet.cancel(later.id, sender="ci")

    def found(*options):
        return [it["id"] for it in cluster.json("history", *options)[1]]

    assert found("--sender", "ann") == [later.id, bad.id]
    assert [it.id for it in fleet.history(failed=True)] == [bad.id]
    wait_for(lambda: fleet.store.ledger.failed_among([bad.id]))
    assert found("--failed", "--since", "1h") == [bad.id]
    assert fleet.history(since=0.000001) == []
    cancelled, sent = fleet.history(command="note")
    assert [(it.action, it.by) for it in cancelled.actions] == [("cancelled", "ci")]
    assert (sent.selector.to, [sent.key]) == (["web-*"], fleet.nodes()[0].keys)


def test_retained_names_the_nodes_that_are_behind(sqlite_cluster):
    first, second = sqlite_cluster.nodes(2, DEPLOY)
    second.stop()
    sent = deploy(sqlite_cluster, "v1")
    wait_for(lambda: [it.behind for it in sqlite_cluster.fleet.retained()] == [[second.id]])
    assert first.lines() == ["v1"]
    assert re.search(rf"{sent.id} .* all +2 +web-2", sqlite_cluster.cli("retained").stdout)


def test_a_stopped_rollout_names_a_canary_that_is_away_and_offers_no_useless_retry(sqlite_cluster):
    node, words = sqlite_cluster.node(handlers=DEPLOY), ("broadcast", "deploy", "--canary", "1")
    rejected = sqlite_cluster.cli(*words, "version=1.4").stdout
    assert rejected.endswith("Stopped: the canary web-1 was not ok.\n")
    node.stop()
    away = sqlite_cluster.cli(*words, "version=v1").stdout
    assert "was not ok: it is late, so see to its agent. To go on: distrib retry" in away
