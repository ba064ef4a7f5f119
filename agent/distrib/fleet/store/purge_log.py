"""The rows of the purge log. A row's key is its number, so only one writer can take the next."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from distrib.common.durations import micros
from distrib.fleet.model import purge_log
from distrib.fleet.model.commands import ENVELOPE_BYTES, INLINE_BYTES
from distrib.fleet.model.instances import Cursor, Instance
from distrib.fleet.model.purge_log import START, Lag, LogEntry, Readers
from distrib.fleet.model.records import Record
from distrib.fleet.model.results import Result
from distrib.fleet.store import topics
from distrib.fleet.store.instances import InstanceStore
from distrib.fleet.store.ledger import opening_draft
from distrib.fleet.store.results import answer_draft
from distrib.fleet.store.section import Section, decode
from distrib.registry.sql.purges import ReadRows
from distrib.registry.sql.store import SMALL_BYTES
from distrib.registry.sql.wakeups import Wake
from distrib.registry.store import Draft, Message

_KEY = re.compile("0[0-9]{15}")
#: Sorts after every key that is a number.
END = "1"
#: More results than any purge has, so that it is counted by a report and not by its rows.
_UNKNOWN = 2**31
#: Each try that fails means that another writer has succeeded.
TRIES = 200
_JUST_NOW = 0.005


class StoredEntry(Struct, omit_defaults=True):
    """Only `entry` is in the digest, and in the wake-up."""

    entry: Raw = Raw(b"")
    #: By the ticket of each sender's purge that it has taken from the table, how many rows.
    tickets: Mapping[str, int] = {}
    #: Its idempotency key.
    key: str | None = None


class Head(NamedTuple):
    cursor: Cursor
    #: For how many more seconds purges that nobody waits for should gather in the table.
    pause: float
    #: Whether that time has only just ended, so that the next entry's rows have waited for it.
    in_stream: bool = False


class Logged(NamedTuple):
    cursor: Cursor
    #: None if the row is malformed.
    entry: LogEntry | None
    stored: StoredEntry


def _key(number: int) -> str:
    return f"{number:016}"


def _cursor(row: Message) -> Cursor:
    """The digest is in the column of the owner, so it is read without the body."""
    return Cursor(int(row.key), row.owner or "")


def _numbered(rows: Iterable[Message]) -> list[Message]:
    return [it for it in rows if _KEY.fullmatch(it.key)]


def cursor_at(newest: Sequence[Message]) -> Cursor | None:
    """Of the last row before `END`, if there is any. None if that is no entry."""
    return next(map(_cursor, _numbered(newest)), None) if newest else START


class LogStore(Section):
    def head(self) -> Head:
        before = END
        while rows := self._sql.scan(topics.LOG, after=before, limit=1, most_bytes=0, newest=True):
            if _numbered(rows):
                pause = (rows[0].ready_at - self._sql.now()) / 1e6
                # A longer one was set before the clock stepped back.
                left = pause if 0 < pause <= purge_log.LONGEST_PAUSE else 0
                return Head(_cursor(rows[0]), left, -_JUST_NOW < pause <= 0)
            before = rows[0].key if rows[0].is_addressable else rows[0].key.partition("\ufffd")[0]
        return Head(START, 0)

    def append(
        self,
        head: Head,
        entry: LogEntry,
        fleet_size: int,
        stored: StoredEntry | None = None,
        along: Callable[[Cursor], Sequence[Draft]] = lambda _: (),
        taken: ReadRows | None = None,
    ) -> Cursor | None:
        """Stores it after `head`, with the new rows that `along` gives, and deletes `taken`.

        None, with nothing done, if another writer was first or one of those rows exists.
        """
        entry = replace(entry, number=head.cursor.number + 1, previous=head.cursor.digest)
        data = msgspec.json.encode(entry)
        cursor = Cursor(entry.number, purge_log.digest_of(data))
        body = msgspec.json.encode(replace(stored or StoredEntry(), entry=Raw(data)))
        next_at = self._sql.now() + micros(purge_log.pause_after_entry(fleet_size, head.in_stream))
        row = Draft([topics.LOG], _key(entry.number), body, next_at, owner=cursor.digest)
        rides = len(purge_log.HINT) + len(data) <= INLINE_BYTES
        wake = Wake([topics.LOG, *map(topics.inbox, entry.inboxes)], purge_log.HINT + data * rides)
        is_stored = self._sql.put_new([row, *along(cursor)], (), wake, taken=taken)
        return cursor if is_stored else None

    def announce(self) -> None:
        """Has every node read the log."""
        self._sql.wake([topics.LOG], purge_log.HINT)

    def ask(self, record: Record, expected: int) -> None:
        """Has the nodes store their results of a purge, which their cursors would tell later."""

        def opening(_: Cursor) -> list[Draft]:
            is_open = self._sql.get(topics.OPEN_BULK, record.command.id, most_bytes=0)
            return [] if is_open else [opening_draft(record, expected)]

        self._ask(record.command.id, expected, opening)

    def ask_for_cursors(self, fleet_size: int) -> None:
        """A node that is asked about a purge which it does not know sends a heartbeat."""
        self._ask("cursors", fleet_size, lambda _: ())

    def _ask(self, about: str, fleet_size: int, along: Callable[[Cursor], Sequence[Draft]]) -> None:
        now = self._sql.now()
        entry = LogEntry(purge_log.FORMAT, self._sql.new_key(now), now, asks=about)
        for _ in range(TRIES):
            if self.append(self.head(), entry, fleet_size, along=along):
                return

    def answer(self, record: Record, result: Result, is_news: bool) -> bool:
        """A node's result. With `is_news` the purge is counted, and may raise or end an alert.

        False if the node has one stored already.
        """
        opening = [opening_draft(record, _UNKNOWN)] if is_news else []
        draft = answer_draft(record, result)
        return self._sql.put_new([draft], opening, durable=result.status != "ok")

    def read_on(self, cursor: Cursor, limit: int) -> Iterator[tuple[Cursor, LogEntry] | None]:
        """The entries after a cursor. It ends in None if the log does not lead on from there."""
        rows = self._sql.scan(
            topics.LOG,
            after=_key(max(cursor.number - 1, 0)),
            limit=limit + 1,
            most_bytes=SMALL_BYTES,
        )
        if not (rows := _numbered(rows)) and cursor != START:
            yield None
        for row in rows[1:] if rows and _cursor(rows[0]) == cursor else rows:
            found, entry, _ = self._open(row)
            if not entry or found.number != cursor.number + 1 or entry.previous != cursor.digest:
                yield None
                return
            yield (cursor := found), entry

    def _open(self, row: Message) -> Logged:
        whole = row if row.body is not None else self._sql.get(topics.LOG, row.key, ENVELOPE_BYTES)
        stored = decode(whole, StoredEntry) or StoredEntry()
        return Logged(_cursor(whole or row), purge_log.read_entry(stored.entry), stored)

    def _containing(self, part: str) -> Logged | None:
        """The newest."""
        rows = self._sql.scan_containing(topics.LOG, part.encode(), "", END, 1, SMALL_BYTES)
        return next(map(self._open, _numbered(rows)), None)

    def with_ticket(self, ticket: str) -> Logged | None:
        return self._containing(f'"{ticket}":')

    def newest_widened(self) -> LogEntry | None:
        return found.entry if (found := self._containing('"widened":')) else None

    def find(self, command_id: str) -> Record | None:
        found = self._containing(f'"id":{msgspec.json.encode(command_id).decode()}')
        return self._record(found) if found else None

    def newest_first(self) -> Iterator[Record]:
        rows = self._sql.walk(topics.LOG, most_bytes=SMALL_BYTES, newest=True, after=END)
        found = (self._record(self._open(it)) for it in rows if _KEY.fullmatch(it.key))
        return filter(None, found)

    def count_purges(self) -> int:
        """Those whose only record is their entry."""
        purges, others = (
            set(self._sql.keys_containing(topics.LOG, it)) for it in (b'"scope":', b'"inboxes":')
        )
        return len(purges - others)

    def _record(self, found: Logged) -> Record | None:
        """One that also went to inboxes has a record of its own."""
        cursor, entry, _ = found
        is_purge = entry and entry.scope is not None and not entry.inboxes
        return entry.record(self._sql.name, cursor) if entry and is_purge else None

    def readers(self, instances: Sequence[Instance] | None = None) -> Readers:
        instances = InstanceStore(self._sql).all() if instances is None else instances
        rows = self._rows(cursor.number for it in instances if (cursor := it.registration.cursor))
        return Readers(instances, dict([(0, ""), *((n, it.owner or "") for n, it in rows.items())]))

    def _rows(self, numbers: Iterable[int]) -> dict[int, Message]:
        keys = [_key(it) for it in set(numbers) if it > 0]
        return {int(it.key): it for it in self._sql.get_all([topics.LOG], keys, most_bytes=0)}

    def lags(self, instances: Sequence[Instance]) -> dict[str, Lag]:
        """A node whose cursor is not in the log is behind by all that the log holds."""
        applied, head = self.readers(instances).applied, self.head().cursor.number
        oldest = _numbered(self._sql.scan(topics.LOG, limit=1, most_bytes=0))
        first = int(oldest[0].key) if oldest else 1
        due = {name: max((number or 0) + 1, first) for name, number in applied.items()}
        rows, now = self._rows(due.values()), self._sql.now()
        return {
            name: Lag(head + 1 - number, max(now - rows[number].touched_at, 0) / 1e6)
            if number in rows and number <= head
            else Lag(0, 0)
            for name, number in due.items()
        }

    def prune(self, kept: int, spare_since: int, end_before: int, limit: int) -> int:
        """Removes the oldest entries, with their results and keys. Returns how many.

        It leaves the newest `kept` unless they are from before `end_before`, and all since
        `spare_since`. The head always stays, so that its number is not used again.
        """
        head, due = self.head().cursor.number, []
        for row in _numbered(self._sql.scan(topics.LOG, limit=limit, most_bytes=0)):
            number, is_recent = int(row.key), spare_since < row.touched_at <= self._sql.now()
            if (
                number >= head
                or is_recent
                or (number > head - kept and row.touched_at > end_before)
            ):
                break
            due.append(row)
        if not due:
            return 0
        rows = self._sql.get_all([topics.LOG], [it.key for it in due], SMALL_BYTES)
        own = [
            (it.entry, it.stored)
            for it in map(self._open, rows)
            if it.entry and not it.entry.inboxes
        ]
        self._sql.remove([*due, *(Message(topics.KEYS, it.key, None) for _, it in own if it.key)])
        self._sql.remove_topics(self._sql.topics_in_use([topics.results(it.id) for it, _ in own]))
        return len(due)
