"""Sends one agent many commands, and fails if its memory, threads, descriptors or journal grow."""

import argparse
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.compare.systems import PEERS
from support.cluster import Cluster
from support.servers import Postgres

BURST = 200
#: Of each burst, so many are quick tasks. A worker is killed in every so many bursts.
IN_BATCHES, KILL_EVERY = 100, 5
STAGES = 10
#: Each worker takes six descriptors, and how many there are varies.
#: By how much the peak of the last third may pass that of the middle one. The first fills the
#: journal, which keeps a handler's last 5,000 runs, and swings by half between compactions.
SLACK = {"memory MiB": 2, "threads": 2, "descriptors": 12, "journal MiB": 0.3}
HANDLERS = {
    "once": {"run": ["true"], "lane": "a"},
    "again": {"run": ["true"], "lane": "b", "repeatable": True},
    "call": {"call": "noop:noop", "cwd": PEERS, "repeatable": True},
    "callOnce": {"call": "noop:noop", "cwd": PEERS},
}


def send_burst(fleet, node):
    node.fill_cache(files=2)
    mix = ["once", "again", "once", "again", "task", "once", "again", "task", "ping", "clearCache"]
    sent = [
        fleet.submit("once", queue="work") if name == "task" else fleet.broadcast(name)
        for name in mix * ((BURST - IN_BATCHES) // len(mix))
    ]
    for name in "call", "callOnce":
        sent += fleet.submit_many(name, [{}] * (IN_BATCHES // 2), queue="work")
    for broadcast in sent:
        deadline = time.monotonic() + 120
        # On a busy machine the node may be late for a moment, and is then not waited for.
        while (report := broadcast.wait(timeout=5)).exit_code == 3 and time.monotonic() < deadline:
            time.sleep(0.1)
        if not report.ok:
            sys.exit(f"a command did not succeed: {report.as_dict()}")


def kill_workers(node):
    for child in psutil.Process(node.pid).children():
        with suppress(psutil.NoSuchProcess):
            if "noop:noop" in child.cmdline():
                child.kill()


def measure(node):
    process, (journal,) = psutil.Process(node.pid), node.state_dir.glob("*/journal")
    memory, size = process.memory_info().rss / 2**20, journal.stat().st_size / 2**20
    return memory, process.num_threads(), process.num_fds(), size


def peaks(samples):
    return [max(column) for column in zip(*samples, strict=True)]


def soak(cluster, bursts):
    node = cluster.node(handlers=HANDLERS, instance={"queues": ["work"], "concurrency": 2})
    samples, stage = [], max(bursts // STAGES, 1)
    print(*(f"{name:>12}" for name in ("commands", *SLACK)))
    for burst in range(1, bursts + 1):
        send_burst(cluster.fleet, node)
        samples.append(measure(node))
        if not burst % KILL_EVERY:
            kill_workers(node)
        if not burst % stage:
            row = (f"{peak:12.3g}" for peak in peaks(samples[-stage:]))
            print(f"{burst * BURST:12,}", *row, flush=True)
    return samples


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--commands", type=int, default=100_000)
    if (bursts := parser.parse_args().commands // BURST) < 3:
        parser.error(f"--commands must be at least {3 * BURST}")
    with (
        tempfile.TemporaryDirectory(prefix="distrib-soak-") as folder,
        Postgres(fsync="off") as server,
        Cluster(Path(folder), server.create_database()) as cluster,
    ):
        samples = soak(cluster, bursts)
    third = bursts // 3
    figures = zip(SLACK, peaks(samples[third:-third]), peaks(samples[-third:]), strict=True)
    if grown := [name for name, before, after in figures if after > before + SLACK[name]]:
        sys.exit(f"still growing: {', '.join(grown)}")
    print("flat")


if __name__ == "__main__":
    main()
