"""What is timed. A case runs one round on a fleet, checks it, and returns its seconds."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from support.configs import fill_cache

# Between rounds, so that one round's tail is not timed as part of the next.
_REST = 0.05


class Case(NamedTuple):
    round: Callable
    warm_up: int
    rounds: int


class Timing(NamedTuple):
    """In milliseconds."""

    median: float
    fastest: float
    slowest: float


def measure(case, fleet, rounds=None):
    samples = [case.round(fleet) * 1000 for _ in range(case.warm_up + (rounds or case.rounds))]
    timed = samples[case.warm_up :]
    return Timing(statistics.median(timed), min(timed), max(timed))


def time_broadcast(fleet, command):
    """From the library call until every node's answer is in."""
    time.sleep(_REST)
    started = time.perf_counter()
    succeeded = fleet.broadcast(command)
    seconds = time.perf_counter() - started
    if sorted(succeeded) != sorted(fleet.caches):
        raise RuntimeError(f"{command}: of {len(fleet.caches)} nodes, these succeeded: {succeeded}")
    return seconds


def ping(fleet):
    return time_broadcast(fleet, "ping")


def clear_cache(fleet, flushed=False):
    for cache in fleet.caches.values():
        fill_cache(cache, files=992, folders=16)
    if flushed:
        os.sync()
    seconds = time_broadcast(fleet, "clearCache")
    if uncleared := [node for node, cache in fleet.caches.items() if os.listdir(cache)]:
        raise RuntimeError(f"clearCache left files on {uncleared}")
    return seconds


CASES = {
    "ping": Case(ping, warm_up=10, rounds=51),
    "clearCache": Case(clear_cache, warm_up=1, rounds=7),
    # Files that have reached the disk, as an old cache's have, take much longer to remove.
    "clearCache-flushed": Case(partial(clear_cache, flushed=True), warm_up=1, rounds=3),
}
