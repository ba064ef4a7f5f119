import signal

from support.nodes import (
    BRIEF,
    EPHEMERAL,
    QUICK,
    catch_up,
    states,
    statuses,
    succeed,
    wait_for_state,
    waiting_for,
)
from support.waiting import wait_for


def test_a_stopped_or_killed_node_is_not_waited_for_but_counts_unless_it_has_left(sqlite_cluster):
    cluster = sqlite_cluster
    _, stopped = cluster.nodes(2, instance={"heartbeat": 5})
    killed, left = cluster.node("web-3", instance=QUICK), cluster.node("web-4", instance=EPHEMERAL)
    assert (stopped.stop(), left.stop()) == (0, 0)
    killed.kill()
    wait_for_state(killed, "late")
    assert states(cluster) == {"web-1": "live", "web-2": "late", "web-3": "late", "web-4": "left"}

    done = cluster.cli("broadcast", "clearCache")
    assert done.returncode == 3
    assert any("web-3" in line and "late" in line for line in done.stdout.splitlines())

    sent = cluster.fleet.broadcast("clearCache", to="web-[14]")
    assert sent.wait().ok
    assert statuses(sent) == {"web-1": "ok", "web-4": "queued"}


def test_a_node_whose_agent_was_stopped_may_still_serve(sqlite_cluster):
    _, stopped = sqlite_cluster.nodes(2)
    stopped.stop()
    assert sqlite_cluster.fleet.broadcast("clearCache").wait(30).exit_code == 3
    assert waiting_for(stopped)


def test_a_lost_node_stays_a_target_until_it_is_forgotten(sqlite_cluster):
    cluster = sqlite_cluster
    cluster.node(instance={"heartbeat": 5})
    for lost in cluster.nodes(2, instance=BRIEF):
        lost.kill()
        wait_for_state(lost, "lost")
    done = cluster.cli("broadcast", "clearCache")
    assert done.returncode == 3
    assert "distrib forget web-2 web-3" in done.stdout
    assert "instance.ephemeral" in done.stdout
    assert [it["state"] for it in cluster.json("nodes")[1]] == ["live", "lost", "lost"]
    report = cluster.fleet.broadcast("ping").wait(ignore_late=True)
    assert (report.ok, len(report.results), report.lost) == (True, 3, ["web-2", "web-3"])

    assert cluster.json("forget", "web-*") == (0, {"forgotten": "web-2,web-3"})
    assert states(cluster) == {"web-1": "live"}
    assert cluster.fleet.broadcast("ping").wait().ok


def test_an_ephemeral_node_is_gone_once_it_has_expired_beside_a_live_one(sqlite_cluster):
    cluster = sqlite_cluster
    cluster.node(instance=QUICK)
    cluster.node("web-2", instance=BRIEF | EPHEMERAL).kill()
    wait_for(lambda: [it.id for it in cluster.fleet.nodes()] == ["web-1"])
    succeed(sent := cluster.fleet.broadcast("ping"))
    assert (sent.targets, sent.report().lost) == (["web-1"], [])


def test_a_node_that_is_cut_off_past_its_ttl_counts_and_is_not_ready(postgres_cluster, proxy):
    cluster = postgres_cluster
    cluster.node(instance=QUICK)
    through = {"url": proxy.url_for(cluster.url)}
    node = catch_up(cluster.node("web-2", instance=QUICK | {"ttl": 2}, register=through))
    proxy.refuse()
    proxy.cut()
    wait_for_state(node, "lost")
    node.fill_cache()
    assert cluster.fleet.broadcast("clearCache").wait(30).exit_code == 3
    assert "may have missed commands" in waiting_for(node)[0]
    proxy.refuse(False)
    assert catch_up(node).cached() == []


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
    staying, leaving = cluster.nodes(2, instance=EPHEMERAL)
    succeed(cluster.fleet.broadcast("ping", expect=2))
    leaving.stop()
    catch_up(staying).fill_cache()
    done = cluster.cli("broadcast", "clearCache", "--expect", "2")
    assert done.returncode == 4
    assert "expected 2 nodes, and found 1" in done.stderr
    succeed(cluster.fleet.broadcast("ping"))
    assert staying.cached()


def test_a_node_frozen_past_its_registration_joins_again_and_clears(cluster):
    node = catch_up(cluster.node(instance=BRIEF | {"ttl": 3}))
    node.freeze()
    node.fill_cache()
    wait_for(lambda: states(cluster) == {"web-1": "lost"})
    assert "may have missed commands" in wait_for(lambda: waiting_for(node))[0]
    node.signal(signal.SIGCONT)
    wait_for(lambda: not node.cached())
    wait_for(lambda: states(cluster) == {"web-1": "live"})
