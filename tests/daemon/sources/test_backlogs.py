"""What waits behind what, and what never waits."""

import pytest

from distrib.fleet.store import topics
from distrib.registry.store import Draft
from support.cluster import appends, gated
from support.faults import answer
from support.nodes import catch_up, succeed
from support.waiting import wait_for
from support.workers import outcome, result, submit, worker

OPEN = {"signed": False, "repeatable": True}


def flood(node, name, count, prefix="0"):
    body, inbox = f'"{name}"'.encode(), [topics.inbox(node.id)]
    node.cluster.fleet.store.sql.put([Draft(inbox, f"{prefix}{n:06}", body) for n in range(count)])


def clears(node):
    return [it for it in node.events("command") if it["command"] == "clearCache"]


@pytest.mark.parametrize("restarts", [False, True])
def test_clear_cache_runs_at_once_and_again_after_what_came_before(sqlite_cluster, restarts):
    fleet, handlers = sqlite_cluster.fleet, {"deploy": gated(), "later": gated("later")}
    node = catch_up(sqlite_cluster.node(handlers=handlers))
    fleet.broadcast("deploy")
    node.wait_at_gate()
    node.fill_cache()
    assert fleet.broadcast("clearCache").wait(10).ok
    assert not node.cached()
    node.fill_cache()
    fleet.broadcast("later")
    wait_for(lambda: len(clears(node)) == 2)  # the log is written after the answer
    if restarts:
        node.kill()
        node.start()
    else:
        assert answer(fleet.broadcast("ping")).status == "ok"
        assert node.cached()
        node.open_gate()
    wait_for(lambda: len(clears(node)) == 3)
    assert (node.cached(), clears(node)[-1]["sender"]) == ([], "rerun")
    node.open_gate("later")
    succeed(fleet.broadcast("later"))
    assert len(clears(node)) == 3


def test_clear_cache_runs_again_after_a_task(sqlite_cluster):
    node = catch_up(worker(sqlite_cluster, job=gated()))
    submit(sqlite_cluster)
    node.wait_at_gate()
    succeed(sqlite_cluster.fleet.broadcast("clearCache"))
    node.fill_cache()
    node.open_gate()
    wait_for(lambda: not node.cached())


def test_a_long_backlog_holds_up_no_other_lane_and_is_not_read_again(postgres_cluster, proxy):
    cluster = postgres_cluster
    handlers = {"slow": gated(**OPEN), "other": appends(lane="other")}
    node = catch_up(cluster.node(handlers=handlers, register={"url": proxy.url_for(cluster.url)}))
    flood(node, "slow", 12_000)
    node.wait_at_gate()
    for name in ("clearCache", "other", "ping"):
        assert answer(cluster.fleet.broadcast(name), 20).status == "ok"
    before = proxy.received
    for _ in range(10):
        assert answer(cluster.fleet.broadcast("other")).status == "ok"
    assert proxy.received - before < 100_000  # one reading of the inbox takes a megabyte


def test_a_long_backlog_keeps_its_order_and_follows_late_commits_and_cancels(cluster):
    fleet, store = cluster.fleet, cluster.fleet.store.sql
    handlers = {
        "first": gated(),
        "filler": appends("filler", coalesce=True, **OPEN),
        "late": appends("late", lane="other", **OPEN),
        "last": appends("last"),
    }
    node = catch_up(cluster.node(handlers=handlers, instance={"heartbeat": 60}))
    fleet.broadcast("first")
    node.wait_at_gate()
    flood(node, "filler", 1100)
    cancelled, last = fleet.broadcast("last"), fleet.broadcast("last")
    assert answer(fleet.broadcast("clearCache")).status == "ok"
    fleet.cancel(cancelled.id)
    # As a transaction does that began long ago: an old key, and an old time of writing.
    real_now, store.now = store.now, lambda: 1
    flood(node, "late", 1, prefix="00")
    store.now = real_now
    wait_for(lambda: node.lines() == ["late"])
    node.open_gate()
    succeed(last)
    assert [it for it in node.lines() if it != "filler"] == ["late", "last"]
    assert node.lines()[-1] == "last"
    wait_for(lambda: store.count(topics.inbox(node.id)) == 0)


def test_a_queued_result_says_what_it_waits_behind_and_doctor_notices(sqlite_cluster):
    cluster, fleet = sqlite_cluster, sqlite_cluster.fleet
    handlers = {"deploy": gated(), "aside": gated("aside", lane="aside"), "work": appends(**OPEN)}
    node = catch_up(cluster.node(handlers=handlers))
    fleet.broadcast("aside")
    deploy = fleet.broadcast("deploy")
    node.wait_at_gate()
    node.wait_at_gate("aside")
    assert result(fleet.broadcast("work")).error == f"waits behind deploy ({deploy.id})"
    assert result(fleet.broadcast("work", delay="1h")).error == "waits for its delay to end"
    flood(node, "work", 150)
    done = cluster.cli("broadcast", "work", "--wait", "0.1")
    assert f"waits behind deploy ({deploy.id}) and 151 earlier commands" in done.stdout
    _, examination = cluster.json("doctor")
    (finding,) = [it for it in examination["findings"] if it["check"] == "backlog"]
    assert finding["level"] == "problem"
    assert finding["message"].startswith("on web-1: 152 commands waiting")


def test_a_queued_task_says_what_it_waits_behind(sqlite_cluster):
    node = worker(sqlite_cluster, job=gated())
    submit(sqlite_cluster)
    node.wait_at_gate()
    submit(sqlite_cluster)
    last = submit(sqlite_cluster)
    assert result(last).error == "waits behind 2 tasks in its queue"
    node.open_gate()
    assert outcome(last) == (node.id, "ok")
