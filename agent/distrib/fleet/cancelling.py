"""Takes back what nodes have not started."""

from collections.abc import Sequence

from distrib.durations import micros
from distrib.errors import NotFoundError, UsageError
from distrib.fleet import topics
from distrib.fleet.commands import Command
from distrib.fleet.instances import read_instance, read_instances
from distrib.fleet.results import Result, Status, settle_for
from distrib.registry.sql.store import SqlStore
from distrib.text import did_you_mean


def withdraw(
    store: SqlStore, command: Command, targets: Sequence[str], status: Status, reason: str
) -> None:
    found = store.get_each([topics.inbox(it) for it in targets], command.id, most_bytes=0)
    answers = [
        (message, Result(target, status, error=reason))
        for target, message in zip(targets, found, strict=True)
        if message and not message.owner
    ]
    settle_for(store, answers, command.keep_until)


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
