import shutil

import pytest

from support.cluster import appends, gated
from support.nodes import (
    DEPLOY,
    EPHEMERAL,
    QUICK,
    VERSION,
    catch_up,
    deploy,
    problems,
    reload,
    statuses,
    succeed,
    waiting_for,
)
from support.waiting import wait_for


def test_a_new_node_runs_only_the_newest_that_matches_it(sqlite_cluster):
    cluster = sqlite_cluster
    first = cluster.node(handlers=DEPLOY, instance={"labels": {"role": "web", "zone": "a"}})
    assert cluster.cli("broadcast", "deploy", "version=v1", "--retain").returncode == 0
    succeed(deploy(cluster, "v2"))
    succeed(deploy(cluster, "v3", where={"role": "web"}))
    succeed(deploy(cluster, "v4", where={"zone": "a"}))
    web = cluster.node("web-2", DEPLOY, instance={"labels": {"role": "web"}})
    other = cluster.node("db-1", DEPLOY)
    assert catch_up(web).lines() == ["v3"]
    assert catch_up(other).lines() == ["v2"]
    assert first.lines() == ["v1", "v2", "v3", "v4"]


def test_a_node_never_goes_back_to_one_older_than_a_command_that_it_ran(sqlite_cluster):
    cluster = sqlite_cluster
    cluster.node(handlers=DEPLOY, instance={"labels": {"role": "web"}})
    succeed(deploy(cluster, "v1", where={"role": "web"}))
    node = cluster.node("web-2", DEPLOY)
    succeed(cluster.fleet.broadcast("deploy", {"version": "v2"}))
    node.stop()
    node.configure(instance={"labels": {"role": "web"}})
    assert catch_up(node.start()).lines() == ["v2"]


def test_a_newer_one_cancels_the_targets_that_have_not_started(sqlite_cluster):
    cluster = sqlite_cluster
    present, away = cluster.nodes(2, DEPLOY, instance=EPHEMERAL)
    away.stop()
    succeed(old := deploy(cluster, "v1"))
    succeed(new := deploy(cluster, "v2"))
    assert statuses(old) == {"web-1": "ok", "web-2": "cancelled"}
    assert catch_up(away.start()).lines() == ["v2"]
    wait_for(lambda: statuses(new) == {"web-1": "ok", "web-2": "ok"})
    assert present.lines() == ["v1", "v2"]


def test_a_node_is_not_ready_while_it_runs_one_or_after_that_has_failed(sqlite_cluster):
    cluster = sqlite_cluster
    cluster.node(handlers=DEPLOY)
    succeed(deploy(cluster, "v1"))
    steps = [gated(), {"run": ["test", "{version}", "=", "v2"]}]
    node = cluster.node("web-2", {"deploy": {"steps": steps, "args": VERSION}}, instance=QUICK)
    node.wait_at_gate()
    assert "retained deploy: not done yet" in waiting_for(node)
    node.open_gate()
    (problem,) = wait_for(lambda: problems(node))
    assert problem.startswith("retained deploy: ")
    assert waiting_for(node)
    succeed(deploy(cluster, "v2"))
    assert len(catch_up(node).lines("gate")) == 2
    wait_for(lambda: not problems(node))


def test_one_that_a_node_does_not_trust_runs_once_it_has_the_key(sqlite_cluster):
    cluster = sqlite_cluster
    cluster.node(handlers=DEPLOY)
    succeed(deploy(cluster, "v1"))
    node = cluster.node("web-2", DEPLOY, instance=QUICK, security={"trusted_keys": []})
    (problem,) = wait_for(lambda: problems(node))
    assert "is rejected" in problem
    assert problem in waiting_for(node)
    assert node.lines() == []
    node.configure(security={"trusted_keys": [cluster.public_key]})
    reload(node)
    assert catch_up(node).lines() == ["v1"]
    wait_for(lambda: not problems(node))


def test_a_state_folder_wiped_before_the_first_heartbeat_repeats_none(sqlite_cluster):
    node = sqlite_cluster.node(handlers=DEPLOY, instance={"heartbeat": 60})
    succeed(deploy(sqlite_cluster, "v1"))
    reload(node)
    node.stop()
    catch_up(node.start())
    for _ in range(2):
        node.kill()
        shutil.rmtree(node.state_dir)
        assert catch_up(node.start()).lines() == ["v1"]


def refusing(version):
    steps = [{"run": ["test", "{version}", "!=", version]}, appends("{version}")]
    return {"deploy": {"steps": steps, "args": VERSION}}


@pytest.mark.parametrize("waits", [True, False])
def test_the_last_good_one_stays_when_newer_ones_fail_everywhere(sqlite_cluster, waits):
    cluster = sqlite_cluster
    nodes = cluster.nodes(2, refusing("v2"), instance=QUICK)
    succeed(good := deploy(cluster, "v1"))
    if waits:
        done = cluster.cli("broadcast", "deploy", "version=v2", "--retain")
        assert (done.returncode, "It is not retained" in done.stdout) == (1, True)
    else:
        deploy(cluster, "v2")
        deploy(cluster, "v2")
    wait_for(lambda: good.report().retained)
    assert catch_up(cluster.node("new", DEPLOY)).lines() == ["v1"]
    assert [it.lines() for it in nodes] == [["v1"], ["v1"]]
    # A node learns of the withdrawal at its next heartbeat, and is not ready before or after it.
    wait_for(lambda: all("ended failed" in waiting_for(it)[0] for it in nodes))


def test_one_that_succeeds_somewhere_stays_and_is_not_retained_anew_for_a_few(sqlite_cluster):
    cluster = sqlite_cluster
    cluster.node(handlers=DEPLOY)
    failing = cluster.node("web-2", refusing("v2"))
    succeed(deploy(cluster, "v1"))
    report = deploy(cluster, "v2").wait(30)
    assert (report.exit_code, report.as_dict().get("retained", True)) == (1, True)
    failing.configure(handlers=DEPLOY)
    reload(failing)

    again = "broadcast", "deploy", "version=v2", "--to", "web-2"
    done = cluster.cli(*again, "--retain")
    assert (done.returncode, "leave out --retain" in done.stderr) == (2, True)
    assert cluster.cli(*again).returncode == 0
    assert catch_up(failing).lines() == ["v1", "v2"]
    assert catch_up(cluster.node("new", DEPLOY)).lines() == ["v2"]


def test_a_rollout_that_stopped_is_not_retained_for_a_few_either(sqlite_cluster):
    cluster = sqlite_cluster
    cluster.nodes(2, refusing("v2"))
    assert deploy(cluster, "v2", to="web-*", batch=1).wait(30).exit_code == 1
    done = cluster.cli("broadcast", "deploy", "version=v2", "--to", "web-1", "--retain")
    assert (done.returncode, "--retain --to 'web-*'" in done.stderr) == (2, True)


@pytest.mark.parametrize("options", [[], ["--batch", "1"]])
def test_it_is_retained_for_a_group_that_is_scaled_to_zero(sqlite_cluster, options):
    done = sqlite_cluster.cli("broadcast", "deploy", "version=v1", "--retain", *options)
    assert (done.returncode, "It is retained" in done.stdout) == (3, True)
    assert catch_up(sqlite_cluster.node(handlers=DEPLOY)).lines() == ["v1"]


def test_a_new_node_runs_the_newest_of_each_handler_in_the_order_sent(sqlite_cluster):
    deploy(sqlite_cluster, "v1")
    sqlite_cluster.fleet.broadcast("migrate", retain=True)
    deploy(sqlite_cluster, "v2", to="web-*")
    node = catch_up(sqlite_cluster.node(handlers=DEPLOY | {"migrate": appends("migrate")}))
    assert node.lines() == ["migrate", "v2"]


def test_a_new_node_does_not_start_what_was_cancelled_while_it_waited(sqlite_cluster):
    fleet = sqlite_cluster.fleet
    fleet.broadcast("slow", retain=True)
    release = deploy(sqlite_cluster, "v2")
    node = sqlite_cluster.node(handlers=DEPLOY | {"slow": gated()}, instance={"heartbeat": 60})
    node.wait_at_gate()
    wait_for(lambda: len(fleet.history(command="deploy")) == 2)
    fleet.cancel(release.id)
    node.open_gate()
    assert catch_up(node).lines() == []
