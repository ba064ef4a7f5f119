"""Retries, leases, and workers that die."""

import signal
from itertools import pairwise

import pytest

from support.cluster import appends, gated
from support.processes import is_running
from support.waiting import wait_for
from support.workers import let_pass, outcome, result, submit, worker


def test_a_repeatable_task_is_retried_with_backoff_and_then_fails(sqlite_cluster):
    cluster = sqlite_cluster
    failing = {"run": ["sh", "-c", 'date +%s.%N >> "$0"; echo broken; exit 7', "runs"]}
    once = {"run": [*failing["run"][:-1], "once"]}
    node = worker(cluster, job=failing | {"repeatable": True, "attempts": 3}, once=once)
    task, plain = submit(cluster), submit(cluster, "once")

    assert outcome(task) == outcome(plain) == ("web-1", "failed")
    assert (result(task).exit_code, result(task).output.strip()) == (7, "broken")
    first, second = (b - a for a, b in pairwise(map(float, node.lines())))
    assert first >= 0.5 and second >= 1
    assert len(node.lines("once")) == 1


def test_what_becomes_of_a_dead_workers_tasks(sqlite_cluster):
    cluster = sqlite_cluster
    handlers = {
        "again": gated("again", repeatable=True),
        "last": gated("last", repeatable=True, attempts=1),
        "once": gated("once"),
    }
    dead = worker(cluster, "dead", instance={"concurrency": 3}, **handlers)
    tasks = [submit(cluster, name) for name in handlers]
    for name in handlers:
        dead.wait_at_gate(name)
    dead.kill()
    heir = worker(cluster, "heir", **handlers)
    heir.open_gate("again")

    ends = [outcome(task) for task in tasks]
    assert ends == [("heir", "ok"), ("dead", "failed"), ("dead", "interrupted")]
    assert [len(heir.lines(name)) for name in handlers] == [1, 0, 0]


def test_a_long_task_keeps_its_lease_and_can_be_killed_while_its_agent_drains(sqlite_cluster):
    cluster = sqlite_cluster
    handlers = {"job": gated(), "doomed": gated("doomed")}
    busy = worker(cluster, "busy", instance={"concurrency": 2, "drain": 120}, **handlers)
    task, doomed = submit(cluster), submit(cluster, "doomed")
    busy.wait_at_gate()
    busy.wait_at_gate("doomed")
    idle = worker(cluster, "idle", **handlers)
    let_pass(cluster, 2.5)
    busy.signal(signal.SIGTERM)
    let_pass(cluster, 2.5)

    assert cluster.fleet.cancel(doomed.id, kill=True).running == []
    assert outcome(doomed) == ("busy", "cancelled")
    busy.open_gate()
    assert outcome(task) == ("busy", "ok")
    assert busy.process.wait(30) == 0
    assert idle.lines("gate") == []


def test_a_worker_ends_a_repeatable_task_that_another_has_taken(postgres_cluster):
    cluster = postgres_cluster  # a frozen agent could be holding SQLite's lock
    frozen = worker(cluster, "frozen", job=gated(repeatable=True))
    task = submit(cluster)
    pid = frozen.wait_at_gate()
    frozen.freeze()
    heir = worker(cluster, "heir", job=gated(repeatable=True))
    heir.wait_at_gate()
    frozen.signal(signal.SIGCONT)
    wait_for(lambda: not is_running(pid))

    # The run that it gave up does not keep it from the next attempt.
    heir.kill()
    frozen.open_gate()
    assert outcome(task) == ("frozen", "ok")


def test_concurrency_bounds_the_tasks_that_run_at_once(sqlite_cluster):
    cluster = sqlite_cluster
    node = worker(cluster, instance={"concurrency": 3}, job=gated())
    tasks = [submit(cluster) for _ in range(5)]
    node.wait_at_gate(runs=3)
    assert cluster.fleet.broadcast("ping").wait(30).ok
    assert [result(task).status for task in tasks] == ["running"] * 3 + ["queued"] * 2
    node.open_gate()
    assert {outcome(task) for task in tasks} == {("web-1", "ok")}


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_result_in_the_journal_is_stored_after_a_restart(cluster, proxy):
    node = worker(cluster, register={"url": proxy.url_for(cluster.url)}, job=gated())
    task = submit(cluster)
    node.wait_at_gate()
    proxy.refuse()
    proxy.cut()
    node.open_gate()
    wait_for(lambda: any(it["command_id"] == task.id for it in node.events("command")))
    node.kill()
    assert result(task).status == "running"

    proxy.refuse(False)
    node.start()
    assert outcome(task) == ("web-1", "ok")
    assert len(node.lines("gate")) == 1


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_no_task_is_taken_over_right_after_an_outage(cluster, proxy):
    register = {"url": proxy.url_for(cluster.url)}
    busy = worker(cluster, "busy", register=register, job=gated())
    task = submit(cluster)
    busy.wait_at_gate()
    # It leaves leases alone for four of its own heartbeats: time enough on a busy machine too.
    idle = worker(cluster, "idle", register=register, instance={"heartbeat": 2}, job=gated())
    proxy.refuse()
    proxy.cut()
    busy.freeze()  # so that it is the last to come back
    let_pass(cluster, 2.2)
    proxy.refuse(False)
    assert outcome(submit(cluster, "ping")) == ("idle", "ok")
    assert result(task).status == "running"

    busy.signal(signal.SIGCONT)
    busy.open_gate()
    assert outcome(task) == ("busy", "ok")
    assert idle.lines("gate") == []


def test_a_worker_with_a_long_id_is_named_in_full(sqlite_cluster):
    name = "ip-10-0-0-1.eu-central-1.compute.internal.example-"
    first = worker(sqlite_cluster, f"{name}b", job=gated())
    task = submit(sqlite_cluster)
    first.wait_at_gate()
    worker(sqlite_cluster, f"{name}a", job=gated())
    assert (result(task).instance, result(task).status) == (first.id, "running")
    first.kill()
    assert outcome(task) == (first.id, "interrupted")


def test_tasks_that_wait_for_a_lane_hold_up_no_others(sqlite_cluster):
    fleet, instance = sqlite_cluster.fleet, {"queues": ["jobs", "bulk"], "concurrency": 2}
    handlers = {"report": gated(lane="reports"), "mail": {"run": ["true"]}}
    node = worker(sqlite_cluster, instance=instance, **handlers)
    reports = fleet.submit_many("report", [{}] * 120, queue="bulk")
    reports += fleet.submit_many("report", [{}] * 3, queue="jobs")
    node.wait_at_gate()
    assert outcome(submit(sqlite_cluster, "mail")) == (node.id, "ok")
    assert len(node.lines("gate")) == 1
    node.open_gate()
    assert {outcome(it) for it in reports} == {(node.id, "ok")}


def test_a_lanes_backlog_of_tasks_holds_up_no_broadcast_in_that_lane(sqlite_cluster):
    handlers = {"job": gated(lane="app"), "deploy": appends("deploy", "gate", lane="app")}
    node = worker(sqlite_cluster, instance={"concurrency": 3}, **handlers)
    tasks = sqlite_cluster.fleet.submit_many("job", [{}] * 5, queue="jobs")
    node.wait_at_gate()
    sqlite_cluster.fleet.broadcast("deploy")
    assert sqlite_cluster.fleet.broadcast("clearCache").wait(30).ok  # so it has read the deploy
    node.open_gate()
    assert {outcome(it) for it in tasks} == {(node.id, "ok")}
    assert node.lines("gate").index("deploy") == 1


def test_a_task_that_waits_for_a_broadcasts_lane_holds_up_no_other(sqlite_cluster):
    handlers = {"deploy": gated(lane="app"), "job": appends(lane="app"), "mail": {"run": ["true"]}}
    node = worker(sqlite_cluster, instance={"heartbeat": 60}, **handlers)
    sqlite_cluster.fleet.broadcast("deploy")
    node.wait_at_gate()
    waiting = submit(sqlite_cluster)
    assert outcome(submit(sqlite_cluster, "mail")) == (node.id, "ok")
    node.open_gate()
    assert outcome(waiting) == (node.id, "ok")


def test_queues_that_share_a_lane_take_turns(sqlite_cluster):
    instance = {"queues": ["a", "b", "c"], "concurrency": 2, "heartbeat": 60}
    job = appends("{name}", args={"name": {}}, lane="app")
    node = worker(sqlite_cluster, start=False, instance=instance, job=job, mail={"run": ["true"]})
    sqlite_cluster.fleet.submit_many("mail", [{}] * 20, queue="c")
    for name in "ab":
        sqlite_cluster.fleet.submit_many("job", [{"name": name}] * 4, queue=name)
    node.start()
    wait_for(lambda: len(node.lines()) == 8)
    assert "".join(node.lines()) == "abababab"


def test_a_task_takes_its_turn_among_the_broadcasts_of_its_lane(sqlite_cluster):
    fleet = sqlite_cluster.fleet
    handlers = {"deploy": gated(lane="app"), "job": appends("task", "gate", lane="app")}
    node = worker(sqlite_cluster, instance={"concurrency": 2}, mail={"run": ["true"]}, **handlers)
    for _ in range(2):
        fleet.broadcast("deploy")
    node.wait_at_gate()
    assert fleet.broadcast("clearCache").wait(30).ok  # so it has read both
    submit(sqlite_cluster)
    assert outcome(submit(sqlite_cluster, "mail")) == (node.id, "ok")  # and the task
    last = fleet.broadcast("deploy")
    assert fleet.broadcast("clearCache").wait(30).ok
    node.open_gate()
    assert last.wait(30).ok
    assert node.lines("gate").index("task") == 2
