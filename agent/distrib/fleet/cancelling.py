"""Gives up on a command, or on a node."""

from msgspec import Struct

from distrib.durations import micros
from distrib.errors import NotFoundError, UsageError
from distrib.fleet import commands, topics
from distrib.fleet.instances import read_instance, read_instances
from distrib.fleet.records import read_record
from distrib.fleet.reports import Report
from distrib.fleet.results import Result, settle_for
from distrib.fleet.retained import drop_retained
from distrib.fleet.rollouts import Rollout
from distrib.fleet.watching import Broadcast
from distrib.fleet.withdrawing import withdraw
from distrib.registry.sql.store import SqlStore
from distrib.text import did_you_mean

#: A poll, and a handler's grace between TERM and KILL, with room to spare.
_DYING = 20


class Cancellation(Struct):
    id: str
    #: The nodes that had started it, and have not finished.
    running: list[str]
    #: Whether later nodes would have run it.
    was_retained: bool
    #: None for a retained command whose record is past its retention.
    report: Report | None


def cancel(store: SqlStore, command_id: str, kill: bool, sender: str) -> Cancellation:
    command_id, reason = command_id.strip().upper(), f"cancelled by {sender}"
    try:
        record = read_record(store, command_id)
    except NotFoundError:
        if drop_retained(store, command_id):
            return Cancellation(command_id, [], True, None)
        raise
    if record.plan:
        Rollout(store, record).cancel(reason)
    was_retained = record.command.retain and drop_retained(store, command_id)
    started = withdraw(store, record, "cancelled", reason)
    if kill and started:
        store.mark_kill(started)
        store.wake([message.topic for message in started], commands.KILL_HINT)
    report = Broadcast(store, record).wait(_DYING if kill and started else 0)
    running = [it.instance for it in report.results.values() if it.status == "running"]
    return Cancellation(command_id, running, was_retained, report)


def forget(store: SqlStore, name: str, retention: float) -> None:
    """The node counts as having left. If it does return, it joins anew."""
    instance = read_instance(store, name)
    if instance is None:
        hint = did_you_mean(name, (it.id for it in read_instances(store)))
        raise NotFoundError(f"no node is registered as {name!r:.130}{hint}")
    if instance.state == "live":
        raise UsageError(f"{name} is live, and would register again: stop its agent first")
    # The registration goes first: without it, a node that returns knows that it has missed some.
    store.remove([instance.message])
    answers = [
        (message, Result(name, "interrupted" if message.owner else "expired", node="left"))
        for message in store.scan(topics.inbox(name), most_bytes=0)
    ]
    for _, result in answers:
        result.error = "the node was forgotten"
    settle_for(store, answers, store.now() + micros(retention))
