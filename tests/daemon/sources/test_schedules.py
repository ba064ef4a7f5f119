"""Agents under libfaketime, whose wall clock is a file. PostgreSQL keeps the true time."""

import signal

import pytest

from support.clocks import WallClock
from support.cluster import appends, gated
from support.faults import sized
from support.waiting import wait_for

MINUTELY = {"cron": "* * * * *", "command": "job"}


@pytest.fixture
def clock(tmp_path):
    return WallClock(tmp_path / "clock")


@pytest.fixture
def cluster(postgres_cluster):
    return postgres_cluster


def runs(cluster):
    """Once every node has looked at its clock: the second ping is read in a later turn."""
    for _ in range(2):
        assert cluster.fleet.broadcast("ping").wait(timeout=30).ok
    return [it for it in cluster.fleet.history(limit=200) if it.sender == "schedule"]


def wait_for_runs(cluster, count):
    wait_for(lambda: sum(it.statuses == {"ok": 1} for it in runs(cluster)) >= count)
    found = runs(cluster)
    assert len(found) == count
    return found


def reload(node, **sections):
    before = len(node.events("reloaded"))
    node.configure(**sections)
    node.signal(signal.SIGHUP)
    wait_for(lambda: len(node.events("reloaded")) > before)


def test_many_agents_fire_one_entry_once_per_tick(cluster, clock):
    entry = {"cron": "0 3-5 * * *", "command": "job", "on": "one"}
    handlers = {"job": appends("x"), "clearCache": None}
    nodes = cluster.nodes(sized(6, 20), handlers, **clock.options, schedule=[entry])
    for count, hour in enumerate(("02", "03", "04"), start=1):
        clock.set(f"{hour}:59:58")
        runs(cluster)  # each has seen the step, so their timers fire together
        wait_for(lambda count=count: sum(len(node.lines()) for node in nodes) >= count)
        wait_for_runs(cluster, count)
        assert sum(len(node.lines()) for node in nodes) == count


def test_each_node_runs_it_in_its_zone_with_its_arguments(cluster, clock):
    job = {"run": ["echo", "{size}"], "args": {"size": {"type": "int"}}}
    entry = {"cron": "0 12 * * 7", "command": "job", "timezone": "Asia/Tokyo", "args": {"size": 3}}
    cluster.nodes(2, {"job": job}, **clock.options, schedule=[entry])
    clock.set("02:59:59")
    found = {
        it.result.instance: (it.args, it.result.output.strip()) for it in wait_for_runs(cluster, 2)
    }
    assert found == dict.fromkeys(["web-1", "web-2"], ({"size": 3}, "3"))


def test_clock_steps_and_reloads_repeat_no_tick(cluster, clock):
    node = cluster.node(handlers={"job": appends("x")}, **clock.options, schedule=[MINUTELY])
    clock.set("03:00:01")  # sixty ticks have passed, and the newest fires
    wait_for_runs(cluster, 1)
    reload(node)
    clock.set("02:59:30")
    wait_for_runs(cluster, 1)
    reload(node)
    clock.set("03:00:01")
    wait_for_runs(cluster, 1)
    clock.set("01:00:58")  # a tick that has not come before
    wait_for_runs(cluster, 2)
    assert len(node.lines()) == 2


def test_a_waiting_run_outlives_a_reload_and_holds_back_the_next_tick(cluster, clock):
    handlers = {"job": appends("x"), "slow": gated()}
    node = cluster.node(handlers=handlers, **clock.options, schedule=[MINUTELY])
    cluster.fleet.broadcast("slow")
    node.wait_at_gate()
    clock.set("02:01:01")
    wait_for(lambda: runs(cluster))
    reload(node)
    clock.set("02:02:01")
    wait_for(lambda: node.events("tick skipped"))
    node.open_gate()
    wait_for_runs(cluster, 1)


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_run_that_still_waits_is_cancelled_by(cluster, clock, how):
    node = cluster.node(
        handlers={"job": appends(), "slow": gated()}, **clock.options, schedule=[MINUTELY]
    )
    cluster.fleet.broadcast("slow")
    node.wait_at_gate()
    clock.set("02:01:01")
    (waiting,) = wait_for(lambda: runs(cluster))
    cluster.fleet.cancel(waiting.id, kill=True) if how == "kill" else node.signal(signal.SIGTERM)
    wait_for(lambda: cluster.fleet.status(waiting.id).results[node.id].status == "cancelled")
    assert node.lines() == []


def test_an_outage_keeps_only_the_newest_tick_and_for_a_day(cluster, clock, proxy):
    once = {"cron": "1 2 2 6 *", "command": "old"}
    node = cluster.node(
        handlers={"job": appends("x"), "old": appends("old")},
        register={"url": proxy.url_for(cluster.url)},
        **clock.options,
        schedule=[MINUTELY, once],
    )
    proxy.refuse()
    proxy.cut()
    for day in ("02", "03"):
        clock.set("02:01:05", f"2030-06-{day}")
        reload(node)  # which looks at the clock
    proxy.refuse(False)
    wait_for(node.lines)
    assert [it.command for it in wait_for_runs(cluster, 1)] == ["job"]
    assert [it["command"] for it in node.events("tick skipped")] == ["old"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cron": "0 0 30 2 *"}, "schedule.2.cron: it never fires"),
        ({"cron": "0 24 * * *"}, "schedule.2.cron: hour must be 0 to 23"),
        ({"command": "jobb"}, "did you mean"),
        ({"timezone": "Europe/Berln"}, "Europe/Berlin"),
        ({"args": {"size": 1}}, "schedule.2.args"),
        ({"cron": "0-59 * * * *", "on": "all"}, "schedule.2.on"),
        ({}, "repeats an earlier entry"),
    ],
)
def test_a_bad_entry_is_exit_2(sqlite_cluster, change, cause):
    entries = [MINUTELY, MINUTELY | change]
    node = sqlite_cluster.node(handlers={"job": appends("x")}, start=False, schedule=entries)
    assert node.start(wait=False).process.wait(30) == 2
    assert cause in node.log


def test_a_bad_reload_leaves_the_old_entries_in_force(cluster, clock):
    node = cluster.node(handlers={"job": appends("x")}, **clock.options, schedule=[MINUTELY])
    node.configure(schedule=[MINUTELY | {"cron": "soon"}])
    node.signal(signal.SIGHUP)
    wait_for(lambda: "needs 5 fields" in node.log)
    clock.set("02:01:01")
    wait_for_runs(cluster, 1)


def test_a_tick_whose_commit_went_through_unanswered_runs_once(cluster, clock, proxy):
    entry = {"cron": "0 3 * * *", "command": "job", "on": "one"}
    handlers, through = {"job": appends("x"), "clearCache": None}, proxy.url_for(cluster.url)
    node = cluster.node(
        handlers=handlers, **clock.options, schedule=[entry], register={"url": through}
    )
    cut = proxy.cut_after(b"/distrib/ticks/", forward=True)
    clock.set("03:00:01")
    wait_for(lambda: any(it.statuses == {"ok": 1} for it in runs(cluster)))
    assert cut.is_set()
    assert node.lines() == ["x"]


def test_a_tick_has_failed_if_it_fails_on_one_node_whichever_ends_last(cluster, clock):
    entry, fails = {"cron": "0 3 * * *", "command": "job"}, {"run": ["false"]}
    slow = cluster.node("slow", {"job": gated()}, **clock.options, schedule=[entry])
    cluster.node("quick", {"job": fails}, **clock.options, schedule=[entry])
    clock.set("02:59:58")
    runs(cluster)

    def total_with(status):
        totals = cluster.fleet.store.ledger.totals().by_series.values()
        return next((it for it in totals if it.series.schedule and status in it.statuses), None)

    wait_for(lambda: total_with("failed"))
    slow.open_gate()
    assert wait_for(lambda: total_with("ok")).is_failing
