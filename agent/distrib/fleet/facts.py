"""Reads what the register holds about one command."""

from collections.abc import Sequence

import msgspec

from distrib import limits
from distrib.fleet import topics
from distrib.fleet.instances import Instance, as_instance, read_instances
from distrib.fleet.plans import Progress
from distrib.fleet.records import Record
from distrib.fleet.reports import Facts
from distrib.fleet.results import Result, as_result, read_results
from distrib.registry.sql.store import SqlStore
from distrib.registry.store import Message

#: Up to this many registrations are read one by one; for more, one scan is quicker.
_FEW = 50


def gather_facts(store: SqlStore, record: Record) -> Facts:
    # The progress first: each target that it calls released then has a message or a result.
    progress = as_progress(store.get(topics.ROLLOUTS, record.command.id)) if record.plan else None
    released = record.plan.start_of(progress.released) if record.plan and progress else None
    facts = _gather(store, record, record.addressees[:released], whole=True)
    facts.progress = progress
    if record.plan and not progress:
        facts.stopped = as_progress(store.get(topics.STOPPED, record.command.id))
    return facts


def gather_some(store: SqlStore, record: Record, targets: Sequence[str]) -> Facts:
    """The cost does not grow with the number of the other targets."""
    return _gather(store, record, targets, whole=False)


def _gather(store: SqlStore, record: Record, targets: Sequence[str], whole: bool) -> Facts:
    command = record.command

    def answers() -> dict[str, Result]:
        if whole:
            return read_results(store, command.id)
        places = [(topics.results(command.id), target) for target in targets]
        return {it.key: as_result(it) for it in store.get_each(places, limits.BODY_BYTES) if it}

    results = answers()
    silent = [] if command.queue and results else [it for it in targets if it not in results]
    if not silent:
        return Facts(record, store.now(), results)
    instances = find_instances(store, None if command.queue else silent)
    now = store.now()
    messages = find_messages(store, record, silent)
    if len(messages) < len(silent):  # they answered between the two reads
        results = answers()
    return Facts(record, now, results, messages, instances)


def find_instances(store: SqlStore, names: Sequence[str] | None) -> dict[str, Instance]:
    """At least those of these names, or all."""
    if names is None or len(names) > _FEW:
        return {instance.id: instance for instance in read_instances(store)}
    found = store.get_each([(topics.INSTANCES, name) for name in names], limits.BODY_BYTES)
    now = store.now()
    return {it.key: instance for it in found if it and (instance := as_instance(it, now))}


def find_messages(store: SqlStore, record: Record, targets: Sequence[str]) -> dict[str, Message]:
    """The command's messages that are not settled, without their bodies."""
    found = store.get_each([(record.topic_of(it), record.command.id) for it in targets], 0)
    return {target: message for target, message in zip(targets, found, strict=True) if message}


def as_progress(message: Message | None) -> Progress | None:
    try:
        return msgspec.json.decode(message.body or b"", type=Progress) if message else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
