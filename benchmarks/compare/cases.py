"""What is measured. A case runs one round on a fleet, checks it, and returns its figure."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.compare import footprint
from benchmarks.compare.systems import output_of
from support.configs import fill_cache
from support.waiting import wait_for

BURST = 1000
# Between rounds, so that one round's tail is not timed as part of the next.
_REST = 0.05
# Once these are used up, only a case's fewest rounds are made up.
_WARM_UP_SECONDS = 0.5
_TIMED_SECONDS = 2.5


class Case(NamedTuple):
    title: str
    round: Callable
    needs: str | None
    """The key of `RunningFleet.forms` whose actions `round` is given."""

    unit: str = "ms"
    warm_up: bool = True
    fewest: int = 3
    most: int = 51
    every_size: bool = True

    def forms(self, fleet):
        return fleet.forms.get(self.needs, {}) if self.needs else {"": None}


def measure(case, fleet, action, rounds=None):
    def repeat(fewest, most, seconds):
        samples, deadline = [], time.monotonic() + seconds
        while len(samples) < fewest or (len(samples) < most and time.monotonic() < deadline):
            samples.append(case.round(fleet, action))
        return samples

    if case.warm_up:
        repeat(1, 10, _WARM_UP_SECONDS)
    samples = repeat(rounds or case.fewest, rounds or case.most, _TIMED_SECONDS)
    spread = {"least": min(samples), "most": max(samples), "rounds": len(samples)}
    return {"median": statistics.median(samples), **spread}


def timed(action):
    """Its milliseconds, and what it returned."""
    time.sleep(_REST)
    started = time.perf_counter()
    returned = action()
    return (time.perf_counter() - started) * 1000, returned


def check_answers(succeeded, expected):
    if sorted(succeeded) != sorted(expected):
        raise RuntimeError(f"of {len(expected)} nodes, these succeeded: {succeeded}")


def all_answer(fleet, action):
    elapsed, succeeded = timed(action)
    check_answers(succeeded, fleet.caches)
    return elapsed


def burst(fleet, action):
    def send_and_check():
        for succeeded in action(BURST):
            check_answers(succeeded, fleet.caches)

    return timed(send_and_check)[0]


def clear(caches, action, files, folders, flushed=False):
    for cache in caches.values():
        fill_cache(cache, files, folders)
    if flushed:
        os.sync()
    elapsed, succeeded = timed(action)
    check_answers(succeeded, caches)
    if uncleared := [node for node, cache in caches.items() if os.listdir(cache)]:
        raise RuntimeError(f"clearCache left files on {uncleared}")
    # distrib deletes after it has answered, which must not run into the next round.
    for cache in caches.values():
        wait_for(partial(holds_no_pages, cache.parent), 300, "the old files to be deleted")
    return elapsed


def holds_no_pages(home):
    return not any(name.startswith("part-") for _, names, _ in os.walk(home) for name in names)


def clear_all(fleet, action, flushed=False):
    return clear(fleet.caches, action, files=992, folders=16, flushed=flushed)


def clear_large(fleet, action):
    node, cache = next(iter(fleet.caches.items()))
    return clear({node: cache}, partial(action, node), files=200_000, folders=256)


def show_help(fleet, program):
    # Serf's help goes to stderr.
    elapsed, output = timed(partial(output_of, [*program, "--help"], stderr=subprocess.STDOUT))
    if "usage:" not in output.lower():
        raise RuntimeError(f"--help printed {output!r}")
    return elapsed


def memory(fleet, _):
    return statistics.median(map(footprint.resident_mib, fleet.pids))


def idle_cpu(fleet, _):
    return footprint.idle_percent(fleet.pids)


_LONG = {"warm_up": False, "fewest": 1}
CASES = {
    "ping": Case("ping", all_answer, "ping"),
    "true": Case("/bin/true", all_answer, "true"),
    "clearCache": Case("clearCache, 992 files a node", clear_all, "clearCache"),
    "cli": Case("the whole CLI process, ping", all_answer, "cli"),
    "help": Case("--help", show_help, "help", most=11, every_size=False),
    "rss": Case("an agent's RSS", memory, None, "MiB", most=1, **_LONG),
    "idle": Case("an agent's idle CPU", idle_cpu, None, "% of a core", every_size=False, **_LONG),
    "call": Case("a no-op Python function", all_answer, "call"),
    "burst": Case(f"a burst of {BURST:,} pings", burst, "burst", **_LONG),
    "clearCache-large": Case(
        "clearCache, 200,000 files on one node", clear_large, "clearOne", every_size=False, **_LONG
    ),
    # Files that have reached the disk, as an old cache's have, take much longer to remove.
    "clearCache-flushed": Case(
        "clearCache, 992 flushed files a node", partial(clear_all, flushed=True), "clearCache"
    ),
}
DEFAULT_CASES = [name for name in CASES if name != "clearCache-flushed"]
