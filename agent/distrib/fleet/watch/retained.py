"""What a new node would run, and which nodes are behind."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from distrib.fleet.model.instances import moment
from distrib.fleet.model.selector import Selector
from distrib.fleet.store import FleetStore


class RetainedCommand(Struct):
    id: str
    command: str
    args: dict[str, Any]
    selector: Selector
    sender: str
    sent: datetime
    #: The fingerprint of the key that has signed it.
    key: str | None
    #: How many nodes it is the newest for, and those of them on which it has not succeeded.
    nodes: int = 0
    behind: list[str] = []


def read_retained(store: FleetStore) -> list[RetainedCommand]:
    """By command, newest first: a node runs the first of each command that matches it."""
    instances = [it for it in store.instances.all() if not it.is_gone]
    retained = sorted(store.retained.all(), key=lambda it: (it.command.handler, -it.command.due))
    listed, served = [], set[tuple[str, str]]()
    for _, envelope, command in retained:
        handler, matches = command.handler, command.selector.matcher()
        facts = command.id, handler, command.args, command.selector, command.sender
        listed.append(entry := RetainedCommand(*facts, moment(command.sent), envelope.key))
        for it in instances:
            has_it = handler in it.registration.handlers and (handler, it.id) not in served
            if has_it and matches(it.id, it.registration):
                served.add((handler, it.id))
                entry.nodes += 1
                if it.registration.applied.get(handler, (0, 0))[1] < command.due:
                    entry.behind.append(it.id)
    return listed
