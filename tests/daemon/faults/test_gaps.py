"""The database is away for longer than a registration lasts, or its clock is stepped."""

import math
import signal
import sys
import time
from functools import partial

import pytest

from distrib import Fleet
from distrib.fleet.control.housekeeping import Housekeeper
from distrib.fleet.control.outages import close_gap
from distrib.fleet.store import topics
from support.clocks import WallClock, server_clock
from support.cluster import Cluster, appends, gated
from support.faults import answer
from support.nodes import DEPLOY, catch_up, deploy, states, succeed, wait_for_state
from support.servers import Postgres
from support.waiting import wait_for
from support.workers import let_pass, outcome, result, submit, worker

HOUR = 3600


@pytest.fixture(scope="module")
def server():
    server = Postgres(fsync="off")
    server.clock = server_clock(server)
    with server:
        yield server


@pytest.fixture
def cluster(server, tmp_path):
    server.clock.shift(0)
    with Cluster(tmp_path / "cluster", server.create_database()) as cluster:
        yield cluster


def all_run_it(cluster, nodes, **options):
    report = cluster.fleet.broadcast("work", **options).wait(30)
    assert (report.exit_code, list(report.results)) == (0, [it.id for it in nodes])
    assert [it.lines() for it in nodes] == [["ran"]] * len(nodes)


@pytest.mark.parametrize("lifetime", [{}, {"ephemeral": True}], ids=["lasting", "ephemeral"])
def test_after_an_outage_longer_than_the_ttl_every_node_runs_it(cluster, server, lifetime):
    nodes = cluster.nodes(3, {"work": appends()}, instance={"ttl": 4, **lifetime})
    server.stop()
    for node in nodes:
        wait_for(
            lambda node=node: "may have missed" in str(cluster.cli("ready", "-c", node.config))
        )
    server.start()
    all_run_it(cluster, nodes)


@pytest.mark.parametrize("options", [{}, {"batch": 1, "expect": 3}], ids=["at once", "in waves"])
def test_after_a_step_forward_every_node_runs_it(cluster, server, options):
    nodes = cluster.nodes(3, {"work": appends()}, instance={"heartbeat": 2})
    server.clock.shift(HOUR)
    all_run_it(cluster, nodes, **options)


def test_a_step_makes_no_node_gone_lost_or_live(cluster, server):
    cluster.node()
    dead = cluster.node("dead", instance={"heartbeat": 0.2, "ttl": 60})
    dead.kill()
    for offset in (48 * HOUR, -HOUR):
        server.clock.shift(offset)
        assert answer(cluster.fleet.broadcast("ping", to="web-1")).status == "ok"
        let_pass(cluster, 1)
        wait_for(lambda: states(cluster) == {"dead": "late", "web-1": "live"})
        assert cluster.fleet.broadcast("ping").wait(30).done


@pytest.mark.parametrize("step", [HOUR, 48 * HOUR])
def test_a_sweep_that_meets_a_step_forward_gives_up_on_no_node(cluster, server, step):
    node = cluster.node(handlers={"work": gated()})
    running = cluster.fleet.broadcast("work")
    node.wait_at_gate()
    node.freeze()  # so that the sweep is the first to see the step
    server.clock.shift(step)
    Housekeeper(cluster.fleet.store).sweep(retention=7 * 24 * HOUR)
    assert (running.report().results[node.id].status, states(cluster)) == (
        "running",
        {node.id: "lost"},
    )


def test_a_step_forward_ends_no_command_that_has_just_begun(cluster, server):
    # The handler steps the clock itself, before the agent gets to claim a repeatable command.
    script = f'echo +{HOUR} > "$0.new"; mv "$0.new" "$0"; sleep 1'
    work = {"run": ["sh", "-c", script, server.clock.file], "repeatable": True}
    node = cluster.node(handlers={"work": work})
    sent = cluster.fleet.broadcast("work")
    wait_for(lambda: any(it["command_id"] == sent.id for it in node.events("command")))
    assert answer(sent).status == "ok"


def test_order_survives_a_step_back(cluster, server):
    node = catch_up(cluster.node(handlers=DEPLOY))
    node.stop()
    cluster.fleet.broadcast("deploy", {"version": "v9"}, delay="1d")
    cluster.fleet.broadcast("deploy", {"version": "v1"})
    server.clock.shift(-HOUR)
    assert cluster.cli("broadcast", "deploy", "version=v2", "--no-wait").returncode == 0
    last = cluster.fleet.broadcast("deploy", {"version": "v3"})
    node.start()
    succeed(last)
    assert node.lines() == ["v1", "v2", "v3"]


def test_order_survives_a_step_forward_that_is_taken_back_at_once(cluster, server):
    cluster.node().stop()
    ids = []
    for offset in 0, HOUR, 0:
        server.clock.shift(offset)
        ids.append(cluster.fleet.broadcast("ping").id)
    assert ids == sorted(ids)


def test_order_survives_a_step_that_only_another_sender_has_seen(cluster, server):
    cluster.node().stop()
    with Fleet.from_config(cluster.config) as other:
        cluster.fleet.broadcast("ping")
        server.clock.shift(HOUR)
        other.store.sql.fresh_now()
        ahead = other.broadcast("ping").id
    server.clock.shift(0)
    assert cluster.fleet.broadcast("ping").id > ahead


def test_a_clock_that_is_ahead_dates_nothing_in_another_database(cluster, server, sqlite_cluster):
    server.clock.shift(30)
    ahead = cluster.fleet.submit("job", queue="jobs")
    assert sqlite_cluster.fleet.submit("job", queue="jobs").id < ahead.id


def test_a_retained_command_after_a_step_back_is_the_newer_one(sqlite_cluster, tmp_path):
    cluster, clock = sqlite_cluster, WallClock(tmp_path / "clock").shift(HOUR)
    ahead = cluster.cli("broadcast", "deploy", "version=v1", "--retain", env=clock.env)
    node = catch_up(cluster.node(handlers=DEPLOY))
    assert (ahead.returncode, node.lines()) == (3, ["v1"])
    succeed(deploy(cluster, "v2"))
    assert catch_up(cluster.node("new", DEPLOY)).lines() == ["v2"]


def test_a_step_forward_ends_no_lease(cluster, server):
    busy = worker(cluster, job=gated(), instance={"heartbeat": 2})
    task = submit(cluster)
    busy.wait_at_gate()
    idle = worker(cluster, "web-2", job=gated(), other=appends())
    let_pass(cluster, 2)  # a new worker trusts no lease at first
    server.clock.shift(HOUR)
    let_pass(cluster, 1.1)
    assert outcome(submit(cluster, "other")) == (idle.id, "ok")
    busy.open_gate()
    assert outcome(task) == (busy.id, "ok")


def test_a_step_back_prolongs_neither_a_lease_nor_a_pause(cluster, server):
    dying = worker(cluster, job=gated(repeatable=True))
    task = submit(cluster)
    dying.wait_at_gate()
    heir = worker(cluster, "web-2", job=appends(repeatable=True))
    cluster.node("web-3")
    rollout = cluster.fleet.broadcast("ping", to="web-[23]", batch=1, pause=2)
    wait_for(lambda: rollout.wait(0.1).rollout.state == "waiting")
    dying.kill()
    server.clock.shift(-HOUR)
    assert outcome(task) == (heir.id, "ok")
    assert rollout.wait(30).ok
    wait_for_state(dying, "late")


@pytest.mark.parametrize("step", [HOUR, -HOUR])
def test_a_gap_is_closed_before_any_housekeeping_was_done(cluster, server, step):
    store, node = cluster.fleet.store, cluster.node(instance={"heartbeat": 60})
    node.kill()
    store.sql.remove_topics([topics.LEASES])
    server.clock.shift(step)
    close_gap(store, heartbeat=60, ttl=600, was_running=True)
    assert states(cluster) == {node.id: "live"}


def test_a_gap_is_closed_even_if_the_lease_is_renewed_meanwhile(cluster, server, monkeypatch):
    store, leases = cluster.fleet.store, cluster.fleet.store.leases
    node = cluster.node(instance={"heartbeat": 60})
    wait_for(lambda: leases.get("housekeeping"))
    node.kill()
    server.clock.shift(HOUR)
    stale = [leases.get("housekeeping")]
    assert leases.hold(stale[0], "leader", 0)
    get = leases.get
    monkeypatch.setattr(leases, "get", lambda name: stale.pop() if stale else get(name))
    close_gap(store, heartbeat=60, ttl=600, was_running=True)
    assert states(cluster) == {node.id: "live"}


@pytest.mark.parametrize("repeatable", [True, False], ids=["reserved", "hidden"])
def test_a_step_back_hides_no_task_that_was_set_aside(cluster, server, repeatable):
    store, gone = cluster.fleet.store, cluster.node("gone")
    holder = gone.id, store.instances.get(gone.id).message.owner
    gone.kill()
    task = submit(cluster)
    rows = store.messages.ready_tasks("jobs", "", 1)
    assert store.messages.reserve(rows, holder, store.now() + 10**6, claims=repeatable)
    server.clock.shift(-HOUR)
    heir = worker(cluster, job=appends(repeatable=repeatable))
    assert outcome(task) == (heir.id, "ok")


def test_a_step_back_starts_no_delayed_task_early(cluster, server):
    store, node = cluster.fleet.store, worker(cluster, job=appends())
    node.stop()
    delayed = submit(cluster, delay=1)
    server.clock.shift(-HOUR)
    close_gap(store, heartbeat=0.5, ttl=600, was_running=True)
    wait_for(lambda: store.messages.ready_tasks("jobs", "", 1))
    node.start()
    wait_for(lambda: not store.messages.ready_tasks("jobs", "", 1))
    assert (node.lines(), result(delayed).error) == ([], "waits for its delay to end")


def test_a_lease_keeps_its_length_if_its_holder_has_not_seen_a_step_back(cluster, server):
    store = cluster.fleet.store
    store.leases.create("duty")
    lease = store.leases.get("duty")
    until = store.fresh_now() + 10**6
    server.clock.shift(-HOUR)
    assert store.leases.hold(lease, "holder", until)
    assert store.leases.get("duty").ready_at < store.fresh_now() + 60 * 10**6


def silent_node(cluster):
    node = cluster.node("silent", instance={"ttl": 600, "ephemeral": True})
    node.kill()
    return node


def seconds_left(node):
    store = node.cluster.fleet.store
    return (store.instances.get(node.id).message.expires_at - store.fresh_now()) / 1e6


@pytest.mark.parametrize("step", [300, HOUR])
def test_a_gap_is_no_silence_if_a_new_agent_is_the_first_after_it(cluster, server, step):
    silent = silent_node(cluster)
    server.clock.shift(step)
    cluster.node()
    assert 500 < seconds_left(silent) <= 600
    assert cluster.fleet.broadcast("ping").wait(30).exit_code == 3


def test_a_node_that_was_away_for_its_ttl_clears_though_a_new_agent_has_kept_it(cluster, server):
    away = catch_up(cluster.node("away", instance={"ttl": 600}))
    away.stop()
    away.fill_cache()
    server.clock.shift(HOUR)
    cluster.node(instance={"heartbeat": 60})
    assert catch_up(away.start()).cached() == []


# The clock is stepped between the agent's look for a gap and its next write.
STEPPING = """
import os, sys
from distrib.cli import main
from distrib.daemon.node.registrar import Registrar
clock, looks, look = sys.argv[1], int(sys.argv[2]), Registrar._close_gap
def look_and_step(self):
    global looks
    as_of = look(self)
    if (looks := looks - 1) == 0:
        with open(clock + ".new", "w") as file:
            print("+300", file=file)
        os.replace(clock + ".new", clock)
    return as_of
Registrar._close_gap = look_and_step
del sys.argv[1:6]
main()
"""


@pytest.mark.parametrize("looks", [1, 2], ids=["a restart", "a late heartbeat"])
def test_a_write_that_is_held_up_hides_no_gap(cluster, server, looks):
    node = cluster.node()
    silent = silent_node(cluster)
    node.stop()
    node.start(prefix=[sys.executable, "-c", STEPPING, server.clock.file, str(looks)])
    node.freeze()
    let_pass(cluster, 1.6)
    node.signal(signal.SIGCONT)
    wait_for(lambda: server.clock.file.read_text() == "+300\n")
    wait_for(lambda: cluster.fleet.broadcast("ping", to=node.id).wait(5).ok)
    wait_for(lambda: seconds_left(silent) > 500, timeout=10)


def test_a_reply_that_is_read_late_is_no_step(cluster, server, monkeypatch):
    store = cluster.fleet.store
    store.fresh_now()
    use = store.sql.database.use

    def slowly(work):
        reply, until = use(work), time.monotonic() + 1.5
        wait_for(lambda: time.monotonic() > until)
        return reply

    with monkeypatch.context() as patch:
        patch.setattr(store.sql.database, "use", slowly)
        late = store.fresh_now()
    assert store.fresh_now() - late < 1.4e6
    assert store.clock_stepped_at == -math.inf
    server.clock.shift(3)
    store.fresh_now()
    assert store.clock_stepped_at > 0


@pytest.mark.parametrize("step", [HOUR, -HOUR])
def test_a_late_heartbeat_does_not_undo_another_agents_shift(cluster, server, step):
    store, held_up = cluster.fleet.store, cluster.node("held-up", instance={"ttl": 600})
    silent = silent_node(cluster)
    held_up.kill()
    holder = held_up.id, store.instances.get(held_up.id).message.owner
    look = partial(close_gap, store, heartbeat=60, ttl=600, was_running=True)
    as_of = look()
    server.clock.shift(step)
    look()
    store.instances.renew(*holder, None, 600 * 10**6, (0, 2**60), 90 * 10**6, as_of, False)
    assert seconds_left(held_up) > 500
    look()
    assert 500 < seconds_left(silent) < 700 and 500 < seconds_left(held_up) < 700


@pytest.mark.parametrize("was_running", [True, False])
def test_a_gap_does_not_bring_back_a_node_that_has_left(cluster, server, was_running):
    left = catch_up(cluster.node("left", instance={"ephemeral": True}))
    silent = silent_node(cluster)
    left.stop()
    server.clock.shift(HOUR)
    close_gap(cluster.fleet.store, heartbeat=60, ttl=600, was_running=was_running)
    assert seconds_left(left) < 0 < seconds_left(silent)


def test_a_gap_that_a_new_agents_write_waits_out_is_no_silence(cluster, server, monkeypatch):
    silent, instances = silent_node(cluster), cluster.fleet.store.instances
    extend = instances.extend
    monkeypatch.setattr(instances, "extend", lambda *it: (extend(*it), server.clock.shift(400)))
    server.clock.shift(100)
    close_gap(cluster.fleet.store, heartbeat=10, ttl=600, was_running=False)
    assert seconds_left(silent) > 500
