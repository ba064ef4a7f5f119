"""Tables that must shrink again, snapshots that keep them from it, and writers that collide."""

import sqlite3
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec

from distrib import Fleet
from distrib.fleet.store import topics
from distrib.fleet.store.instances import InstanceStore
from distrib.registry.store import Draft
from support.cluster import appends
from support.configs import write_toml
from support.faults import FULL_SIZE, NUMBERED, answer, server_of, sized
from support.nodes import catch_up
from support.waiting import wait_for


def test_rows_return_to_their_base_after_unwatched_broadcasts_and_passing_nodes(cluster):
    # The sender's retention bounds a record whose results have been pruned before it.
    write_toml(cluster.config, {"register": {"url": cluster.url, "retention": 1}})
    count, fleet, store = sized(30, 1000), cluster.fleet, cluster.fleet.store.sql
    options = {"register": {"retention": 1}, "instance": {"heartbeat": 0.2}}
    stays = cluster.node(handlers={"clearCache": None}, **options)
    # The visitors are copies of a real registration: half stop cleanly, and half vanish.
    real = InstanceStore(store).get(stays.id).registration
    bodies = [msgspec.json.encode(msgspec.structs.replace(real, left=it)) for it in (True, False)]
    for n in range(count):
        name, lapses = f"visitor-{n}", store.now() + 1_000_000
        store.put([Draft([topics.INSTANCES], name, bodies[n % 2], expires_at=lapses, owner=name)])
        fleet.broadcast("ping", to=[stays.id, name], ttl=0.5, key=f"key-{n}" if n % 3 else None)
    sent = time.monotonic()
    base = {topics.INSTANCES: 1, topics.LEASES: 2, topics.CATALOGS: 1, topics.TOTALS: 1}

    def lasting():
        """An alert, and the mark that a lost node has raised one, have an expiry of their own.
        A busy machine adds the one row that counts passes over a slow table."""
        counts = store.count_below("/distrib/")
        return {
            it: counts[it] for it in counts.keys() - {topics.ALERTS, topics.LOST, topics.PASSES}
        }

    left = sum(store.count_below("/distrib/").values())
    assert left > 5
    try:
        wait_for(lambda: lasting() == base, 30)
    finally:
        assert lasting() == base  # shows which are left
    print(f"{left} rows after the last send, 5 rows {time.monotonic() - sent:.1f} s later")


def test_an_old_snapshot_neither_blocks_commands_nor_slows_the_poll_much(cluster, request):
    node = catch_up(cluster.node(register={"retention": 1}))
    count, held_for, store = sized(100, 5000), sized(0, 180), cluster.fleet.store.sql

    def poll_time():
        times = []
        for _ in range(21):
            began = time.perf_counter()
            store.scan(topics.inbox(node.id))
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    if cluster.url.startswith("sqlite"):
        reader, opening = sqlite3.connect(cluster.url.removeprefix("sqlite:///")), ["BEGIN"]
    else:
        reader = server_of(request, cluster.url).connect(cluster.url)
        opening = ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "BEGIN"]
        if cluster.url.startswith("postgres"):
            opening.reverse()
    with closing(reader), closing(reader.cursor()) as cursor:

        def rows_in_snapshot():
            cursor.execute("SELECT SUM(version % 1000003) FROM distrib_messages")
            return cursor.fetchall()

        for statement in opening:
            cursor.execute(statement)
        snapshot, before, began = rows_in_snapshot(), poll_time(), time.monotonic()
        for n in range(count):
            time.sleep(max(began + held_for * n / count - time.monotonic(), 0))
            cluster.fleet.broadcast("ping")
        assert answer(cluster.fleet.broadcast("clearCache")).status == "ok"
        after = poll_time()
        assert rows_in_snapshot() == snapshot
    print(f"a poll took {before * 1000:.2f} ms, and {after * 1000:.2f} ms after {count} commands")
    assert not node.events("register is away")
    if FULL_SIZE:
        assert after < 0.05


def test_agents_senders_and_the_pruner_at_once_lose_and_repeat_nothing(cluster):
    senders, each = range(4), sized(8, 50)
    handlers = {"say": appends("{n}", args=NUMBERED)}
    pace = sized({}, {"heartbeat": 5})
    nodes = cluster.nodes(sized(3, 20), handlers, instance=pace)
    # What this one sends is soon past its retention, which keeps the pruner at work.
    hasty = cluster.folder / "hasty.toml"
    write_toml(hasty, {"register": {"url": cluster.url, "retention": 1}})

    def send(sender):
        with Fleet.from_config(cluster.config) as fleet, Fleet.from_config(hasty) as chaff:
            sent = []
            for n in range(each):
                sent.append(fleet.broadcast("say", {"n": sender * each + n}))
                chaff.broadcast("ping", ttl=0.1)
            for it in sent:
                wait_for(lambda it=it: it.wait(60).ok, 300)

    began = time.monotonic()
    with ThreadPoolExecutor(len(senders)) as pool:
        list(pool.map(send, senders))
    total = len(senders) * each
    print(f"{total * len(nodes)} runs and as many pings in {time.monotonic() - began:.1f} s")
    wait_for(
        lambda: cluster.fleet.store.sql.count(topics.KEYS) == total, 60, "the pings to be pruned"
    )
    for node in nodes:
        ran = [int(line) for line in node.lines()]
        # The sort is stable, so each sender's commands must have run in its order.
        assert sorted(ran, key=lambda n: n // each) == list(range(total))
        assert node.events("register is away") == node.events("unexpected error") == []
