"""Takes back what nodes have not started."""

from distrib.fleet import topics
from distrib.fleet.facts import find_messages
from distrib.fleet.records import Record
from distrib.fleet.results import Result, Status, settle_for
from distrib.registry.sql.store import SqlStore
from distrib.registry.store import Message


def withdraw(store: SqlStore, record: Record, status: Status, reason: str) -> list[Message]:
    """Returns the messages of those who have started."""
    answered = {it.key for it in store.scan(topics.results(record.command.id), most_bytes=0)}
    targets = [target for target in record.addressees if target not in answered]
    while True:
        messages = find_messages(store, record, targets)
        answers = [
            (message, Result(target, status, error=reason))
            for target, message in messages.items()
            if not message.owner
        ]
        if settle_for(store, answers, record.command.keep_until) == len(answers):
            return [message for message in messages.values() if message.owner]
        targets = list(messages)
