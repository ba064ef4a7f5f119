"""What has been sent and run, newest first."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from distrib.errors import UsageError
from distrib.fleet import topics
from distrib.fleet.facts import gather_facts
from distrib.fleet.instances import moment
from distrib.fleet.records import RECORD_BYTES, Record, as_record
from distrib.fleet.reports import build_report
from distrib.fleet.results import Result
from distrib.registry.sql.store import SqlStore

#: Larger records are fetched one by one, so that a page stays small.
_PAGED_BYTES = 64 * 1024


class Entry(Struct):
    id: str
    command: str
    #: Empty if they are too large for the record.
    args: dict[str, Any]
    #: A user, or `on_join`, `schedule` or `retained ID` for what a node ran on its own.
    sender: str
    sent: datetime
    queue: str | None
    #: How many results have each status.
    statuses: dict[str, int]
    #: That of the node that was asked for, or of the only target.
    result: Result | None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"result": self.result and self.result.as_dict()}


def read_history(store: SqlStore, node: str | None, name: str | None, limit: int) -> list[Entry]:
    if not isinstance(limit, int) or not 0 < limit < 2**31:
        raise UsageError("limit must be a whole number from 1 up")
    return list(islice(_entries(store, node, name), limit))


def _entries(store: SqlStore, node: str | None, name: str | None) -> Iterator[Entry]:
    for record in _records(store):
        command = record.command
        if name not in (None, command.handler) or (node and not _may_involve(store, record, node)):
            continue
        results = build_report(gather_facts(store, record)).results
        if node and node not in results:
            continue
        only = next(iter(results.values())) if len(results) == 1 else None
        yield Entry(
            command.id,
            command.handler,
            command.args,
            command.sender,
            moment(command.sent),
            command.queue or None,
            dict(Counter(result.status for result in results.values())),
            results.get(node) if node else only,
        )


def _records(store: SqlStore) -> Iterator[Record]:
    for message in store.walk(topics.BROADCASTS, most_bytes=_PAGED_BYTES, newest=True, page=200):
        whole = message if message.body else store.get(message.topic, message.key, RECORD_BYTES)
        if whole and (record := as_record(whole)):
            yield record


def _may_involve(store: SqlStore, record: Record, node: str) -> bool:
    """Cheaper than a report."""
    command = record.command
    if not command.queue:
        return node in record.targets
    places = (topics.queue(command.queue), command.id), (topics.results(command.id), node)
    return any(store.get_each(places, most_bytes=0))
