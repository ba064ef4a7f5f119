"""Sending tasks, taking them back, and copies of them."""

from enum import Enum

import psutil
import pytest

from distrib import UsageError
from distrib.fleet.store import topics
from distrib.registry.store import Draft
from support.cluster import appends, gated
from support.processes import is_running
from support.waiting import wait_for
from support.workers import let_pass, outcome, result, submit, worker

pytestmark = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


def test_a_task_waits_for_a_worker_until_its_ttl(cluster):
    brief = submit(cluster, ttl=0.1)
    done = cluster.cli("submit", "job", "--queue", "jobs")
    assert done.returncode == 3
    assert "no live node serves the queue jobs" in done.stderr
    assert outcome(brief)[1] == "expired"

    node = worker(cluster, job=appends())
    assert outcome(cluster.fleet.find(cluster.fleet.history(command="job")[0].id))[1] == "ok"
    assert outcome(brief) == ("web-1", "expired")
    assert node.lines() == ["ran"]
    assert "jobs" in cluster.cli("submit", "job", "--queue", "jbos").stderr


def test_delay_and_key(cluster):
    # With so slow a heartbeat, only the task's own time can start it.
    node = worker(cluster, instance={"heartbeat": 120, "poll": 120}, job=appends())
    command = "submit", "job", "--queue", "jobs", "--delay", "1s", "--key", "once"
    code, first = cluster.json(*command)
    report = cluster.fleet.status(first["id"])
    assert code == 0
    assert (report.results["web-1"].started - report.sent).total_seconds() >= 1

    code, second = cluster.json(*command)
    assert (code, second["id"], node.lines()) == (0, first["id"], ["ran"])
    assert cluster.cli("submit", "ping", "--queue", "jobs", "--key", "once").returncode == 2


def test_cancel_takes_back_a_waiting_task_and_kill_ends_a_running_one(cluster):
    node = worker(cluster, instance={"concurrency": 1}, job=gated(repeatable=True))
    running, waiting = submit(cluster), submit(cluster)
    pid = node.wait_at_gate()

    assert cluster.cli("cancel", waiting.id).returncode == 0
    assert result(waiting).status == "cancelled"
    assert cluster.fleet.cancel(running.id).running == ["web-1"]
    assert is_running(pid)

    assert cluster.json("cancel", "--kill", running.id)[1]["running"] == []
    assert outcome(running) == ("web-1", "cancelled")
    assert not is_running(pid)
    assert outcome(submit(cluster, "ping")) == ("web-1", "ok")
    assert len(node.lines("gate")) == 1


def test_a_copy_of_a_task_never_runs_and_leaves_its_result_alone(cluster):
    store, task = cluster.fleet.store.sql, submit(cluster)
    body = store.get(topics.queue("jobs"), task.id).body

    def copy_to(*places):
        store.put([Draft(places, task.id, body)])
        wait_for(lambda: not any(store.get(place, task.id) for place in places))

    other = worker(cluster, "other", instance={"queues": ["mail"]}, job=appends())
    copy_to(topics.queue("mail"), topics.inbox("other"))
    assert result(task).status == "queued"

    first = worker(cluster, "first", job=appends())
    assert outcome(task) == ("first", "ok")
    first.stop()
    second = worker(cluster, "second", job=appends())
    copy_to(topics.queue("jobs"))
    assert outcome(task) == ("first", "ok")
    assert (other.lines(), first.lines(), second.lines()) == ([], ["ran"], [])


def test_a_worker_with_nothing_to_take_rests(cluster):
    node = worker(cluster, instance={"concurrency": 2}, job=gated())
    submit(cluster, delay="1h")
    submit(cluster)
    node.wait_at_gate()
    agent = psutil.Process(node.pid)
    before = sum(agent.cpu_times()[:2])
    let_pass(cluster, 1.5)
    assert sum(agent.cpu_times()[:2]) - before < 0.25


def test_many_tasks_are_stored_once_and_all_or_none(cluster):
    fleet, args = cluster.fleet, [{"n": str(it)} for it in range(5)]
    with pytest.raises(UsageError, match="arguments"):
        fleet.submit_many("job", [*args, {"n": object()}], queue="jobs")
    assert fleet.submit_many("job", [], queue="jobs") == fleet.history() == []
    tasks, again = (fleet.submit_many("job", iter(args), queue="jobs", key="k") for _ in range(2))
    assert [it.id for it in tasks] == [it.id for it in again]
    with pytest.raises(UsageError, match="different command"):
        fleet.submit_many("job", args[:4], queue="jobs", key="k")
    node = worker(cluster, job=appends("{n}", args={"n": {}}))
    assert [outcome(it) for it in tasks] == [(node.id, "ok")] * 5
    assert node.lines() == list("01234")


def test_an_enum_names_a_queue_and_what_would_arrive_changed_is_refused(cluster):
    fleet, names = cluster.fleet, Enum("Names", {"JOBS": "jobs", "JOB": "job"}, type=str)
    assert fleet.submit(names.JOB, queue=names.JOBS).report().queue == "jobs"
    for args, queue, problem in [
        ({}, None, "a queue name is text"),
        ("a=1", "jobs", "a mapping"),
        ({"data": [{b"hello"}]}, "jobs", "holds bytes"),
    ]:
        with pytest.raises(UsageError, match=problem):
            fleet.submit("job", args, queue=queue)
