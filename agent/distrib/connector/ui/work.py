"""The views of the queues, the schedules and the retained commands."""

from functools import partial

from distrib.common import limits
from distrib.common.text import grouped
from distrib.connector.tokens import Token
from distrib.connector.ui.troubles import Trouble, failure
from distrib.connector.ui.visit import Screen, Visit
from distrib.errors import NotFoundError
from distrib.fleet.watch.work import (
    Scheduled,
    present_instances,
    read_queues,
    read_schedules,
    read_tasks,
)

_TASKS = 50


def queues(visit: Visit) -> Screen:
    store = visit.access.fleet.store
    return Screen("queues", {"queues": read_queues(store, present_instances(store))})


def queue(visit: Visit) -> Screen:
    store, name, after = visit.access.fleet.store, visit.given["id"], visit.text("after") or ""
    if not limits.is_id(name) or (after and not limits.is_id(after)):
        raise NotFoundError(f"no queue is known as {name!r:.130}")
    found = [it for it in read_queues(store, present_instances(store)) if it.name == name]
    tasks = read_tasks(store, name, after, _TASKS + 1)
    later = tasks[_TASKS - 1].id if tasks[_TASKS:] else None
    context = {"name": name, "queues": found, "tasks": tasks[:_TASKS], "later": later}
    return Screen("queue", context | {"after": after})


def schedules(visit: Visit) -> Screen:
    token, store = visit.access.token, visit.access.fleet.store
    found = read_schedules(store, present_instances(store))
    shown = [it for it in found if token.monitor or token.sees(it.schedule.command)]
    context = {
        "schedules": shown,
        "hidden": len(found) - len(shown),
    }
    return Screen("schedules", context | {"failures": partial(_failures, token)})


def _failures(token: Token, entry: Scheduled) -> list[tuple[Trouble, list[str]]]:
    """Each cause, with the nodes whose newest run of the entry has failed for it."""
    troubles = {
        name: failure(token, it.handler, it.run)
        for name, it in entry.runs.items()
        if it.run.status != "ok"
    }
    groups = grouped((it.without_id, name) for name, it in troubles.items())
    return [(troubles[names[0]], names) for names in groups.values()]


def retained(visit: Visit) -> Screen:
    found = visit.access.fleet.retained()
    shown = [it for it in found if visit.access.token.sees(it.command)]
    return Screen("retained", {"retained": shown, "hidden": len(found) - len(shown)})
