"""Times a Cache's hit beside cachetools, and a confirmed purge beside Redis pub/sub with acks."""

import argparse
import compileall
import logging
import multiprocessing
import os
import platform
import statistics
import tempfile
import threading
import time
import timeit
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cachetools
import redis

from benchmarks import ROOT
from benchmarks.compare.systems import TIMEOUT
from benchmarks.compare.systems.redis_server import Redis
from benchmarks.isolation import enter_loopback_namespace
from distrib import Cache
from distrib.cache.layout import now
from distrib.cache.writer import Writer
from support.cluster import Cluster
from support.servers import Postgres
from support.servers.ports import HOST
from support.waiting import wait_for

KEY = "product:42"
_WARM_UP = 20


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=["hit", "purge"], default=["hit", "purge"])
    parser.add_argument("--nodes", type=int, default=10)
    parser.add_argument("--workers", type=int, default=8, help="on each node")
    parser.add_argument("--rounds", type=int, default=200)
    return parser.parse_args()


def time_hits(folder, rounds, calls=20_000):
    writer = Writer(folder / "memory")
    writer.grant(now(), now() + 3600)
    ours = Cache("bench", ttl=300, path=writer.path)
    theirs, lock = cachetools.TTLCache(10_000, 300), threading.Lock()
    names = {"ours": ours, "theirs": theirs, "lock": lock, "key": KEY, "tags": [KEY]}
    names["memoized"] = ours.memoize(tags=lambda key: [key])(str)
    names["cached"] = cachetools.cached(cachetools.TTLCache(10_000, 300), lock=lock)(str)
    theirs[KEY] = ours.get_or_set(KEY, str, [KEY])
    for title, *pair in (
        ("get, beside [key] under a lock", "ours.get(key)", "with lock: theirs[key]"),
        ("get_or_set, likewise", "ours.get_or_set(key, str, tags)", "with lock: theirs[key]"),
        ("memoize, beside cached(lock=)", "memoized(key)", "cached(key)"),
    ):
        timers = [timeit.Timer(it, timer=time.thread_time, globals=names) for it in pair]
        times = [[it.timeit(calls) / calls * 1e9 for it in timers] for _ in range(rounds // 4 + 1)]
        report(title, "cachetools", "ns", times)
    keys, times = range(5000), []
    for key in keys:
        theirs[key] = ours.get_or_set(key, str, [KEY])
    names["keys"] = keys
    loops = "for it in keys: ours.get(it)", "for it in keys:\n with lock: theirs[it]"
    timers = [timeit.Timer(it, timer=time.thread_time, globals=names) for it in loops]
    for _ in range(rounds):
        writer.purge(["another"])
        times.append([it.timeit(1) / len(keys) * 1e9 for it in timers])
    report("an entry's first get after a purge of another tag", "cachetools", "ns", times)
    assert ours.stats().misses == 2 + len(keys)


@contextmanager
def processes(target, arguments):
    """Starts one for each argument, and gives their pipes once all are ready."""
    with ExitStack() as cleanup:
        pipes = []
        for argument in arguments:
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(
                target=target, args=(argument, theirs), daemon=True
            )
            process.start()
            cleanup.callback(process.kill)
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        yield pipes


def hold_a_cache(path, pipe):
    logging.getLogger("distrib.cache").disabled = True  # it may start before the first lease
    cache = Cache("bench", path=path)
    wait_for(lambda: cache.stats().serving)
    while True:
        was_gone = cache.get(KEY) is None
        cache.get_or_set(KEY, lambda: "price", [KEY])
        pipe.send(was_gone and cache.get(KEY) == "price")
        pipe.recv()


def subscribe(port, pipe):
    client, cache = redis.Redis(HOST, port), {}
    subscription = client.pubsub()
    subscription.subscribe("purges")
    for message in subscription.listen():
        if message["type"] == "subscribe":
            pipe.send(True)
        else:
            cache.pop(message["data"], None)
            client.publish("acks", b"")


def time_purges(folder, nodes, workers, rounds):
    """The two take turns, so that a change of load meets both. Servers have stock settings."""
    with ExitStack() as stack:
        port = stack.enter_context(Redis()).port
        url = stack.enter_context(Postgres()).create_database()
        cluster = stack.enter_context(Cluster(folder, url))
        handlers, defaults = {"clearCache": {"memory": "memory"}}, {"heartbeat": None, "poll": None}
        files = [it.folder / "memory" for it in cluster.nodes(nodes, handlers, instance=defaults)]
        caches = stack.enter_context(processes(hold_a_cache, files * workers))
        stack.enter_context(processes(subscribe, [port] * nodes * workers))
        client = redis.Redis(HOST, port)
        acks = client.pubsub()
        acks.subscribe("acks")
        assert acks.get_message(timeout=TIMEOUT)["type"] == "subscribe"

        def ours():
            assert cluster.fleet.purge(tags=[KEY]).wait(timeout=TIMEOUT).ok

        def theirs():
            assert client.publish("purges", KEY) == nodes * workers
            for _ in range(nodes * workers):
                assert acks.get_message(timeout=TIMEOUT)

        times = []
        for _ in range(_WARM_UP + rounds):
            times.append([milliseconds(ours), milliseconds(theirs)])
            for pipe in caches:  # untimed: each process has lost the entry, and fills it again
                pipe.send(None)
            assert all(pipe.recv() for pipe in caches)
        report(f"{nodes * workers} processes on {nodes} nodes", "Redis", "ms", times[_WARM_UP:])


def milliseconds(action):
    time.sleep(0.02)  # for the work that the last round has left behind
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def report(title, peer, unit, times):
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"{title}: {ours:.1f} {unit}, {peer} {theirs:.1f} {unit}, ratio {ours / theirs:.2f}")


def main():
    options = parse_options()
    enter_loopback_namespace()
    compileall.compile_dir(ROOT / "agent", quiet=1)
    machine = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    print(f"{machine}, load {os.getloadavg()[0]:.1f} at the start", flush=True)
    with tempfile.TemporaryDirectory(prefix="distrib-bench-") as folder:
        if "hit" in options.cases:
            time_hits(Path(folder), options.rounds)
        if "purge" in options.cases:
            time_purges(Path(folder), options.nodes, options.workers, options.rounds)


if __name__ == "__main__":
    main()
