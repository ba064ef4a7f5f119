"""The fleet's work queues and schedules."""

from collections import Counter, defaultdict
from datetime import datetime

from msgspec import Struct

from distrib.fleet.model.instances import Catalog, Instance, ScheduleFacts, moment
from distrib.fleet.model.totals import Series, Total
from distrib.fleet.store import FleetStore


class Queue(Struct):
    name: str
    #: The live nodes that serve it.
    workers: int
    #: Its tasks that are ready, claimed, and delayed or between two attempts.
    waiting: int
    running: int
    delayed: int
    #: Since when the one that has waited longest is ready.
    oldest: datetime | None


class Scheduled(Struct):
    schedule: ScheduleFacts
    #: The live nodes that have it.
    nodes: int
    total: Total | None


def read_queues(store: FleetStore, instances: list[Instance]) -> list[Queue]:
    served = {name for it in instances if not it.is_gone for name in it.registration.queues}
    live = Counter(
        name for it in instances if it.state == "live" for name in it.registration.queues
    )
    counts, waiting = store.messages.counts(tasks=True), store.messages.waiting(tasks=True)
    running = Counter(name for name, _ in store.messages.claimed(tasks=True))
    queues = []
    for name in sorted({*served, *counts}):
        ready, since = waiting.get(name, (0, 0))
        delayed = max(counts.get(name, 0) - ready - running[name], 0)
        oldest = moment(since) if ready else None
        queues.append(Queue(name, live[name], ready, running[name], delayed, oldest))
    return queues


def read_catalogs(store: FleetStore, instances: list[Instance]) -> list[tuple[Catalog, int]]:
    """Each with how many live nodes have it, the most common first."""
    digests = Counter(it.registration.config for it in instances if it.state == "live")
    found = store.audit.catalogs(list(digests))
    return [(found[digest], count) for digest, count in digests.most_common() if digest in found]


def read_schedules(store: FleetStore, instances: list[Instance]) -> list[Scheduled]:
    nodes = defaultdict[ScheduleFacts, int](int)
    for catalog, count in read_catalogs(store, instances):
        for schedule in catalog.schedules:
            nodes[schedule] += count
    totals = store.ledger.totals().by_series
    return [
        Scheduled(it, nodes[it], totals.get(Series(it.command, "schedule", it.cron)))
        for it in sorted(nodes, key=lambda it: (it.command, it.cron))
    ]
