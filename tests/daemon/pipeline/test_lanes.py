import signal

from distrib.fleet.store import topics
from support.cluster import appends, gated
from support.waiting import wait_for


def status(broadcast):
    (result,) = broadcast.report().results.values()
    return result.status


def test_a_lane_runs_one_command_at_a_time_while_others_go_on(cluster):
    handlers = {"slow": gated(), "behind": appends("behind"), "aside": appends("aside", lane="b")}
    node = cluster.node(handlers=handlers)
    slow, behind = cluster.fleet.broadcast("slow"), cluster.fleet.broadcast("behind")
    node.wait_at_gate()
    assert cluster.fleet.broadcast("ping").wait().ok
    assert cluster.fleet.broadcast("aside").wait().ok
    assert (status(slow), status(behind)) == ("running", "queued")
    node.open_gate()
    assert behind.wait().ok
    assert node.lines() == ["aside", "behind"]


def test_equal_neighbours_share_a_run_that_began_after_they_were_sent(sqlite_cluster):
    fleet = sqlite_cluster.fleet
    handlers = {"flush": gated(coalesce=True, repeatable=True), "other": appends()}
    node = sqlite_cluster.node(handlers=handlers)
    first = fleet.broadcast("flush")
    node.wait_at_gate()
    wait_for(lambda: status(first) == "running")
    node.freeze()
    rest = [fleet.broadcast(name) for name in ("flush", "flush", "flush", "other", "flush")]
    node.signal(signal.SIGCONT)
    node.open_gate()
    assert all(wait_for(lambda it=it: it.report().ok) for it in (first, *rest))
    assert len(node.lines("gate")) == 3


def test_a_stop_lets_the_running_command_finish_and_keeps_the_heartbeat(sqlite_cluster):
    fleet = sqlite_cluster.fleet
    node = sqlite_cluster.node(handlers={"slow": gated(), "behind": appends()})
    slow, behind = fleet.broadcast("slow"), fleet.broadcast("behind")
    node.wait_at_gate()
    node.signal(signal.SIGTERM)
    wait_for(lambda: node.events("stopping"))
    before = fleet.nodes()[0].last_seen
    wait_for(lambda: fleet.nodes()[0].last_seen > before)
    node.open_gate()
    assert node.process.wait(30) == 0
    assert (status(slow), status(behind), fleet.nodes()[0].state) == ("ok", "queued", "late")


def test_a_command_that_outlasts_the_drain_is_interrupted_or_repeated(sqlite_cluster):
    handlers = {"once": gated("a"), "again": gated("b", repeatable=True, lane="b")}
    node = sqlite_cluster.node(handlers=handlers, instance={"drain": 0.2})
    once, again = (sqlite_cluster.fleet.broadcast(name) for name in handlers)
    node.wait_at_gate("a")
    node.wait_at_gate("b")
    assert node.stop() == 0
    node.open_gate("b")
    node.start()
    assert again.wait().ok
    assert (status(once), len(node.lines("a")), len(node.lines("b"))) == ("interrupted", 1, 2)


def test_a_backlog_is_run_in_the_order_sent(cluster):
    node = cluster.node(handlers={"say": appends("{n}", args={"n": {"type": "int"}})})
    for number in range(100):
        last = cluster.fleet.broadcast("say", {"n": number})
    assert last.wait().ok
    assert node.lines() == [str(number) for number in range(100)]
    wait_for(lambda: not cluster.fleet.store.sql.count(topics.inbox(node.id)))
