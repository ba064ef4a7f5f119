"""What each operation costs in a large fleet, with and without a history.

The nodes are rows, not processes. Each figure is the median in milliseconds, and in brackets
the part of it that this process spent on the CPU.
"""

import argparse
import os
import platform
import statistics
import sys
import tempfile
import time
from collections import defaultdict

import msgspec
from msgspec.structs import replace

from benchmarks.registry import empty_store
from distrib import __version__
from distrib.common.durations import DAY, micros
from distrib.fleet.control.housekeeping import Housekeeper
from distrib.fleet.control.rollouts import Rollout
from distrib.fleet.model import instances
from distrib.fleet.model.results import Result
from distrib.fleet.store import topics
from distrib.fleet.store.broadcasts import record_draft
from distrib.fleet.store.results import ResultStore, result_draft
from distrib.registry.store import Draft
from support.cluster import Cluster

FLEETS = ["postgresql:10000", "postgresql:100000", "mysql:10000", "sqlite:10000"]
WAVE = 1000
_FILL = 10_000


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--fleets", nargs="+", default=FLEETS, metavar="STORE:NODES")
    parser.add_argument("--results", type=int, default=1_000_000, help="in the history")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def put(store, drafts):
    for start in range(0, len(drafts), _FILL):
        assert store.put_new(drafts[start : start + _FILL])


def register_nodes(store, count):
    """The last ten serve a queue, so that whoever looks for a worker has to pass the others."""
    expires, drafts = store.now() + micros(DAY), []
    for number in range(count):
        name = f"web-{number:06}"
        registration = instances.Registration(
            instances.FORMAT,
            heartbeat=3600,
            labels={"role": "web", "zone": "abc"[number % 3]},
            queues=["images"] if number >= count - 10 else [],
            handlers=["clearCache", "deploy", "ping"],
            host=f"{name}.example.org",
            version=__version__,
            config="c" * 12,
            keys=["k" * 16],
            boot="b" * 32,
        )
        body, owner = msgspec.json.encode(registration), instances.new_incarnation(name)
        drafts.append(Draft([topics.INSTANCES], name, body, expires_at=expires, owner=owner))
    put(store, drafts)


def store_results(store, command, names):
    started = instances.moment(command.sent)
    results = (Result(name, "ok", exit_code=0, started=started, duration=0.01) for name in names)
    put(store, [result_draft(command.id, result, command.keep_until) for result in results])


def answer(store, broadcast, names):
    store_results(store, broadcast.record.command, names)
    store.remove_topics([topics.inbox(name) for name in names])


def fill_history(store, record, results):
    """Copies of a broadcast to the whole fleet, all answered and counted."""
    for _ in range(results // len(record.targets)):
        copy = replace(record, command=replace(record.command, id=store.new_key(store.now())))
        put(store, [record_draft(copy)])
        store_results(store, copy.command, copy.targets)
        ResultStore(store).summarise(copy.command.id, {"ok": len(copy.targets)})


class Stopwatch:
    def __init__(self):
        self._times = defaultdict(list)

    def __call__(self, name, action, *args, **options):
        wall, cpu = time.perf_counter(), time.process_time()
        value = action(*args, **options)
        self._times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
        return value

    def figures(self):
        return {
            name: "{:,.0f} ({:,.0f})".format(
                *(1000 * statistics.median(it) for it in zip(*times, strict=True))
            )
            for name, times in self._times.items()
        }


def one_round(fleet, timed):
    """It leaves every inbox empty. Returns the record of its broadcast."""
    store, retention = fleet.store.sql, fleet.config.register.retention
    keeper = Housekeeper(fleet.store)
    sent = timed("broadcast", fleet.broadcast, "clearCache")
    names = sent.targets
    assert timed("report, no result in", sent.report).exit_code == 3
    timed("sweep that counts the results", keeper.sweep, retention)
    timed("sweep", keeper.sweep, retention)
    answer(store, sent, names)
    assert timed("report, all results in", sent.report).ok
    (entry,) = timed("history, per broadcast", fleet.history, limit=1)
    assert entry.statuses == {"ok": len(names)}
    assert len(timed("nodes", fleet.nodes)) == len(names)

    single = timed("broadcast to one node", fleet.broadcast, "clearCache", to=names[0])
    answer(store, single, single.targets)
    task = fleet.submit("deploy", queue="images")
    assert not timed("report on a waiting task", task.report).done
    fleet.cancel(task.id)

    # Three waves, since to cancel a rollout stores a result for each of its targets.
    rollout = fleet.broadcast("deploy", to="web-00[012]*", batch=WAVE)
    answer(store, rollout, rollout.targets[:WAVE])
    wave = timed(f"wave of {WAVE:,}: judge, release", Rollout(fleet.store, rollout.record).advance)
    assert wave.released == 2
    fleet.cancel(rollout.id)
    return sent.record


def measure(kind, nodes, results, rounds):
    with (
        empty_store(kind) as url,
        tempfile.TemporaryDirectory(prefix="distrib-bench-") as folder,
        Cluster(folder, url) as cluster,
    ):
        store = cluster.fleet.store.sql
        register_nodes(store, nodes)
        for stored in sorted({0, results}):
            timed = Stopwatch()
            for _ in range(rounds):
                record = one_round(cluster.fleet, timed)
                if not stored:
                    store.remove_topics([topics.BROADCASTS, *store.count_below(topics.RESULTS)])
            yield f"{kind}, {nodes:,} nodes, {stored:,} results", timed.figures()
            fill_history(store, record, results - stored)


def print_table(columns):
    rows = [["", *columns], ["---"] * (len(columns) + 1)]
    for name in next(iter(columns.values())):
        rows.append([name, *(figures[name] for figures in columns.values())])
    for row in rows:
        print(f"| {' | '.join(row)} |")
    machine = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    print(f"{machine}, load {os.getloadavg()[1]:.1f}", file=sys.stderr)


def main():
    options, columns = parse_options(), {}
    for fleet in options.fleets:
        kind, _, nodes = fleet.partition(":")
        columns.update(measure(kind, int(nodes), options.results, options.rounds))
    print_table(columns)


if __name__ == "__main__":
    main()
