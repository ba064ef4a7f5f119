import signal

from lifecycle.nodes import BRIEF, QUICK, catch_up, states, statuses, succeed, wait_for_state
from support.waiting import wait_for


def test_neither_a_stopped_nor_a_killed_node_is_waited_for(sqlite_cluster):
    cluster = sqlite_cluster
    _, stopped = cluster.nodes(2, instance={"heartbeat": 5})
    killed = cluster.node("web-3", instance=QUICK)
    assert stopped.stop() == 0
    killed.kill()
    wait_for_state(killed, "late")
    assert states(cluster) == {"web-1": "live", "web-2": "left", "web-3": "late"}

    done = cluster.cli("broadcast", "clearCache")
    assert done.returncode == 3
    assert any("web-3" in line and "late" in line for line in done.stdout.splitlines())

    sent = cluster.fleet.broadcast("clearCache", exclude="web-3")
    assert sent.wait().ok
    assert statuses(sent) == {"web-1": "ok", "web-2": "queued"}


def test_a_lost_node_is_no_target_but_is_named_until_it_is_forgotten(sqlite_cluster):
    cluster = sqlite_cluster
    cluster.node(instance={"heartbeat": 5})
    lost = cluster.node("web-2", instance=BRIEF)
    lost.kill()
    wait_for_state(lost, "lost")
    assert [it["id"] for it in cluster.json("nodes")[1]] == ["web-1"]
    assert [it["state"] for it in cluster.json("nodes", "--all")[1]] == ["live", "lost"]
    report = cluster.fleet.broadcast("ping").wait()
    assert (report.ok, list(report.results), report.lost) == (True, ["web-1"], ["web-2"])

    assert cluster.json("forget", "web-2") == (0, {"forgotten": "web-2"})
    assert states(cluster) == {"web-1": "live"}
    assert cluster.fleet.broadcast("ping").wait().lost == []


def test_forget_answers_for_the_node_which_clears_if_it_does_return(sqlite_cluster):
    node = catch_up(sqlite_cluster.node(instance=QUICK))
    node.kill()
    node.fill_cache()
    sent = sqlite_cluster.fleet.broadcast("clearCache")
    wait_for_state(node, "late")
    sqlite_cluster.fleet.forget("web-1")
    assert statuses(sent) == {"web-1": "expired"}
    assert not sent.report().ok
    assert catch_up(node.start()).cached() == []


def test_forget_refuses_a_live_or_unknown_node(sqlite_cluster):
    sqlite_cluster.node(instance={"heartbeat": 5})
    live, unknown = (sqlite_cluster.cli("forget", name) for name in ("web-1", "web-l"))
    assert (live.returncode, unknown.returncode) == (2, 2)
    assert "web-1 is live" in live.stderr
    assert "no node is registered as 'web-l'" in unknown.stderr
    assert states(sqlite_cluster) == {"web-1": "live"}


def test_expect_sends_nothing_to_too_few_and_does_not_count_those_that_left(sqlite_cluster):
    cluster = sqlite_cluster
    staying, leaving = cluster.nodes(2)
    succeed(cluster.fleet.broadcast("ping", expect=2))
    leaving.stop()
    catch_up(staying).fill_cache()
    done = cluster.cli("broadcast", "clearCache", "--expect", "2")
    assert done.returncode == 4
    assert "expected 2 nodes, and found 1" in done.stderr
    succeed(cluster.fleet.broadcast("ping"))
    assert staying.cached()


def test_a_node_frozen_past_its_registration_joins_again_and_clears(cluster):
    node = catch_up(cluster.node(instance=BRIEF))
    node.signal(signal.SIGSTOP)
    node.fill_cache()
    frozen = cluster.fleet.store.now()
    wait_for(lambda: cluster.fleet.store.now() > frozen + 3 * BRIEF["ttl"] * 1e6)
    assert states(cluster) == {"web-1": "lost"}
    node.signal(signal.SIGCONT)
    wait_for(lambda: not node.cached())
    wait_for(lambda: states(cluster) == {"web-1": "live"})
