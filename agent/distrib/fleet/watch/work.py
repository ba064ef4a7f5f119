"""The fleet's work queues and schedules."""

from collections import Counter, defaultdict
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from distrib.common.text import grouped
from distrib.fleet.model.instances import Catalog, Instance, ScheduledRun, ScheduleFacts, moment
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
    #: The nodes that have it, and those of them that are not live.
    nodes: list[str]
    down: list[str]
    #: By node, its newest run of this entry.
    runs: dict[str, ScheduledRun]


class Task(Struct):
    id: str
    command: str
    args: dict[str, Any]
    state: Literal["waiting", "running", "delayed"]
    worker: str
    attempts: int
    #: When it became ready, or will.
    due: datetime


def present_instances(store: FleetStore) -> list[Instance]:
    return [it for it in store.instances.all() if not it.is_gone]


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
    """One for each entry, also if all its nodes are down."""
    by_config = grouped((it.registration.config, it) for it in instances if it.state != "left")
    nodes = defaultdict[ScheduleFacts, list[Instance]](list)
    for digest, catalog in store.audit.catalogs(list(by_config)).items():
        for entry in catalog.schedules:
            nodes[entry] += by_config[digest]
    for own in nodes.values():
        own.sort(key=lambda it: it.id)
    return [
        Scheduled(
            entry,
            [it.id for it in own],
            [it.id for it in own if it.state != "live"],
            {it.id: run for it in own if (run := it.registration.scheduled.get(entry.key))},
        )
        for entry, own in sorted(nodes.items(), key=lambda it: (it[0].command, repr(it[0])))
    ]


def read_tasks(store: FleetStore, queue: str, after: str, limit: int) -> list[Task]:
    """Those that are not settled, oldest first."""
    tasks, now = [], store.now()
    for message in store.messages.tasks(queue, after, limit):
        record, ready_at = store.broadcasts.find(message.key), message.ready_at
        is_running = message.owner is not None
        tasks.append(
            Task(
                message.key,
                record.command.handler if record else store.broadcasts.handler_of(message),
                record.command.args if record else {},
                "running" if is_running else "delayed" if ready_at > now else "waiting",
                store.instances.name_of(message.owner or ""),
                message.attempts,
                moment(message.touched_at if is_running else max(ready_at, message.touched_at)),
            )
        )
    return tasks
