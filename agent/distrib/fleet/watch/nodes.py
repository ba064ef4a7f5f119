"""What `nodes` shows: each registration, with what its inbox holds."""

from collections import Counter
from datetime import datetime
from typing import Any

from msgspec import Struct

from distrib.common.text import grouped
from distrib.fleet.control.behind import read_adoption
from distrib.fleet.model.commands import Command
from distrib.fleet.model.instances import Instance, State, moment
from distrib.fleet.model.releases import describe_last
from distrib.fleet.store import FleetStore


class Running(Struct):
    id: str
    command: str


class NewestRun(Struct, gc=False):
    id: str
    status: str
    #: Large ones are cut.
    args: dict[str, Any]
    started: datetime
    error: str | None
    #: The id of the command that it ran, if that was sent to be retained.
    release: str | None


class Node(Struct, gc=False):
    id: str
    state: State
    host: str
    labels: dict[str, str]
    bindings: list[str]
    queues: list[str]
    handlers: list[str]
    version: str
    #: A digest of its settings: equal on nodes that differ only in their id.
    config: str
    keys: list[str]
    last_seen: datetime
    running: list[Running]
    #: How many commands wait in its inbox.
    backlog: int
    problems: list[str]
    clone_of: str | None
    #: By handler, how its newest run has ended.
    last: dict[str, NewestRun] = {}
    #: By handler with a retained command that the node does not run, what it has done instead.
    behind: dict[str, str] = {}
    #: Whether `distrib ready` succeeds there, and whether its serving file exists if it has one.
    ready: bool = True
    serving: bool | None = None
    #: How many entries of the purge log it has not reported, and the age of the oldest in seconds.
    #: None if it does not read the log.
    purges_behind: int | None = None
    purge_lag: float | None = None


def read_nodes(store: FleetStore, gone_too: bool) -> list[Node]:
    instances = [it for it in store.instances.all() if gone_too or not it.is_gone]
    return list(map(Survey(store, instances).describe, instances))


class Survey:
    """What the register holds about some nodes, beside their registrations. All is by node."""

    def __init__(self, store: FleetStore, instances: list[Instance]) -> None:
        self.backlogs = Counter(store.messages.counts(tasks=False))
        claimed = store.messages.claimed(tasks=False)
        if claimed:
            self.backlogs -= Counter(name for name, _ in claimed)
        if tasks := store.messages.claimed(tasks=True):
            by_owner = {it.message.owner: it.id for it in instances}
            claimed += [(by_owner.get(it.owner, ""), it) for _, it in tasks]
        by_id = {message.key: message for _, message in claimed}
        handlers = {key: store.broadcasts.handler_of(message) for key, message in by_id.items()}
        self.running = grouped((name, Running(it.key, handlers[it.key])) for name, it in claimed)
        #: The retained commands that it should run and does not, by handler.
        self.behind: dict[str, dict[str, Command]] = {}
        for adoption in read_adoption(store, instances):
            command = adoption.retained.command
            for it in adoption.behind:
                self.behind.setdefault(it.id, {})[command.handler] = command
        self.lags = store.log.lags(instances)

    def describe(self, instance: Instance) -> Node:
        name = instance.id
        node = _describe(instance, self.running.get(name, []), self.backlogs[name])
        node.behind = {it: describe_last(instance, it) for it in self.behind.get(name, ())}
        node.purges_behind, node.purge_lag = self.lags.get(name, (None, None))
        return node


def _describe(instance: Instance, running: list[Running], backlog: int) -> Node:
    it = instance.registration
    return Node(
        id=instance.id,
        state=instance.state,
        host=it.host,
        labels=it.labels,
        bindings=it.bindings,
        queues=it.queues,
        handlers=it.handlers,
        version=it.version,
        config=it.config,
        keys=it.keys,
        last_seen=moment(instance.message.touched_at),
        running=running,
        backlog=backlog,
        problems=it.problems,
        clone_of=it.clone_of,
        last={
            name: NewestRun(
                run.id, run.status, run.args, moment(run.started), run.error, run.release or None
            )
            for name, run in it.last.items()
        },
        ready=not it.unready,
        serving=it.serving,
    )
