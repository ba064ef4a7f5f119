"""Storing a command with its record, and reading records back."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from distrib.common import limits
from distrib.errors import NotFoundError, UsageError
from distrib.fleet.model import commands, plans, purge_log
from distrib.fleet.model.instances import Cursor
from distrib.fleet.model.prepared import Prepared
from distrib.fleet.model.purge_log import LogEntry
from distrib.fleet.model.records import Record
from distrib.fleet.model.scopes import EVERYTHING, Scope
from distrib.fleet.store import topics
from distrib.fleet.store.bursts import Bursts
from distrib.fleet.store.forwarding import ForwardingStore
from distrib.fleet.store.ledger import opening_draft
from distrib.fleet.store.purge_log import TRIES, Head, LogStore, StoredEntry
from distrib.fleet.store.retained import held_key, slot_drafts
from distrib.fleet.store.rollouts import progress_draft
from distrib.fleet.store.section import Section, decode
from distrib.registry.messages.keys import first_key_at
from distrib.registry.sql.purges import ReadRows
from distrib.registry.sql.store import SqlStore
from distrib.registry.sql.wakeups import Wake
from distrib.registry.store import Draft, Message

#: Room for the most targets, with the longest ids.
_RECORD_BYTES = 32 * limits.BODY_BYTES
#: Larger records are fetched one by one, so that a page stays small.
_PAGED_BYTES = 64 * 1024
_SHOWN, _SHOWN_CHARACTERS = 10, 200
#: A search looks at so many records in one query. Its pages grow to the second size.
_WINDOW, _LARGEST_PAGE = 20_000, 400


class Receipt(Struct):
    """What was sent under an idempotency key."""

    id: str
    digest: str


class RecordPage(NamedTuple):
    records: Iterable[Record]
    #: The id down to which all records have been looked at.
    reached: str


class _SignedRecord(Struct):
    command: msgspec.Raw


class Tick(NamedTuple):
    """A time at which a schedule fires. Only one node can store it."""

    key: str
    keep_until: int


class BroadcastStore(Section):
    def __init__(self, sql: SqlStore) -> None:
        super().__init__(sql)
        self.bursts = Bursts(sql)
        self._log = LogStore(sql)
        self._forwarding = ForwardingStore(sql)

    def commit(self, batch: Sequence[Prepared], within: Any = None) -> bool:
        """One command, or many tasks for one queue, in one transaction.

        False if a key is taken, or if the retained command that it replaces has changed.
        """
        if batch[0].for_log:
            return self._append_in_turn(batch[0])
        new, replacing, wake = _drafts(batch[0])
        new += [draft for prepared in batch[1:] for draft in _drafts(prepared)[0]]
        new += self._forwarding.marks_for(batch[0].record.command)
        if within is not None:
            self._sql.put_within(within, new)
            return True
        chosen, began = self.bursts.choose(wake), time.monotonic()
        if stored := self._sql.put_new(new, replacing, chosen, batch[0].replaced):
            self.bursts.sent(wake, chosen, began)
        return stored

    def _append_in_turn(self, prepared: Prepared) -> bool:
        for _ in range(TRIES):
            if self.append(prepared, self._log.head()):
                return True
            if self.receipt(prepared.key):
                break
        return False

    def append(self, prepared: Prepared, head: Head, taken: ReadRows | None = None) -> bool:
        """Writes a purge into the log, and into the inboxes of the nodes that do not read that.

        Its record then has its entry and its readers. False if `head` is no longer the head.
        """
        record, command, it = prepared.record, prepared.record.command, prepared.for_log
        assert it
        entry = LogEntry(purge_log.FORMAT, command.id, command.sent, sender=command.sender)
        entry.scope, entry.inboxes, entry.widened = command.scope, record.targets, record.widened
        entry.asks = command.id if record.is_asked else ""

        def along(cursor: Cursor) -> list[Draft]:
            if record.targets:
                new = _drafts(replace(prepared, record=replace(record, entry=cursor)))[0]
                return new + self._forwarding.marks_for(command)
            opening = [opening_draft(record, it.live)] if record.is_asked else []
            return [*opening, _receipt_draft(prepared)] if record.key else opening

        stored = StoredEntry(tickets=it.tickets, key=record.key)
        if cursor := self._log.append(head, entry, it.fleet_size, stored, along, taken):
            record.entry, record.readers = cursor, it.readers
            record.targets = sorted([*record.targets, *it.readers])
        return cursor is not None

    def commit_local(self, record: Record, incarnation: str, tick: Tick | None) -> Message | None:
        """Stores a run that a node gives itself, already claimed. None if its tick is taken."""
        command, (name,) = record.command, record.targets
        inbox, body = (
            topics.inbox(name),
            commands.seal(replace(command, args={}, scope=command.scope and EVERYTHING), None),
        )
        message = Draft([inbox], command.id, body, expires_at=command.keep_until, owner=incarnation)
        is_large = len(msgspec.json.encode(command)) > commands.INLINE_BYTES
        drafts = [record_draft(record, brief=is_large), message, opening_draft(record)]
        if tick:
            taker = msgspec.json.encode(name)
            drafts.insert(0, Draft([topics.TICKS], tick.key, taker, expires_at=tick.keep_until))
        return self._sql.get(inbox, command.id) if self._sql.put_new(drafts) else None

    def revision(self, record: Record) -> list[Draft]:
        """What stores a rollout's record again, with other waves or more targets."""
        is_uncounted = self._sql.get_all([topics.OPEN, topics.OPEN_BULK], [record.command.id], 0)
        return [record_draft(record), *([opening_draft(record)] if is_uncounted else [])]

    def taker(self, tick: Tick) -> str | None:
        return decode(self._sql.get(topics.TICKS, tick.key), str)

    def receipt(self, key: str) -> Receipt | None:
        message = self._sql.get(topics.KEYS, limits.check_name("key", key, limits.KEY_BYTES))
        if (receipt := decode(message, Receipt)) is None and message:
            raise UsageError(f"the key {key!r} is taken: choose another")
        return receipt

    def last_sent_since(self, now: int) -> int:
        """When the newest command was sent, among those whose ids lie ahead of `now`; else 0."""
        return self._sql.last_touched(topics.BROADCASTS, after=first_key_at(now))

    def find(self, command_id: str) -> Record | None:
        row = self._row(command_id)
        record = _usable(decode(row, Record)) if row else self._log.find(command_id)
        return self._log.readers().addressing(record) if record and record.entry else record

    def _row(self, command_id: str) -> Message | None:
        places = topics.BROADCASTS, topics.PURGES
        return next(
            filter(None, (self._sql.get(it, command_id, _RECORD_BYTES) for it in places)), None
        )

    def get(self, command_id: str) -> Record:
        """By an id as a user has typed it."""
        command_id = command_id.strip().upper()
        if not (limits.is_id(command_id) and (record := self.find(command_id))):
            raise NotFoundError(
                f"no broadcast has the id {command_id!r:.60}: it is mistyped, or past its retention"
            )
        return record

    def handler_of(self, message: Message) -> str:
        if record := self.find(message.key):
            return record.command.handler
        return (message.body or b"?").decode(errors="replace").strip('"')[:128]  # a bare name

    def newest_first(self) -> Iterator[Record]:
        return (it for page in self.search(None, purges=False) for it in page.records)

    def among(self, ids: Sequence[str]) -> Iterator[Record]:
        """In that order. It leaves out the records of purges."""
        rows = {it.key: it for it in self._sql.get_all([topics.BROADCASTS], ids, _PAGED_BYTES)}
        return self._whole(rows[it] for it in ids if it in rows)

    def _whole(self, rows: Iterable[Message]) -> Iterator[Record]:
        found = (_usable(decode(it, Record)) if it.body else self.find(it.key) for it in rows)
        return filter(None, found)

    def count_purges(self) -> int:
        return self._sql.count(topics.PURGES) + self._log.count_purges()

    def search(
        self, before: str | None, purges: bool, handler: str | None = None, sender: str = ""
    ) -> Iterator[RecordPage]:
        """Newest first: at least the records of that handler whose sender contains `sender`."""
        topic, size = topics.PURGES if purges else topics.BROADCASTS, 25
        wanted = sender or (handler and {"handler": handler})
        part = msgspec.json.encode(wanted)[1:-1] if wanted else b""
        while before != "":
            if part:
                floor = self._sql.key_before(topic, before, _WINDOW)
                rows = self._sql.scan_containing(topic, part, floor, before, size, _PAGED_BYTES)
            else:
                floor = ""
                rows = self._sql.scan(
                    topic, after=before, limit=size, most_bytes=_PAGED_BYTES, newest=True
                )
            before = rows[-1].key if len(rows) == size else floor
            yield RecordPage(self._whole(rows), before)
            size = min(2 * size, _LARGEST_PAGE)

    def logged(self, before: str | None) -> Iterator[RecordPage]:
        """Newest first, the purges whose only record is their entry. They have no targets yet."""
        for it in self._log.newest_first():
            if not before or it.command.id < before:
                is_large = len(msgspec.json.encode(it.command)) > commands.INLINE_BYTES
                yield RecordPage([abridged(it) if is_large else it], it.command.id)

    def envelope(self, record: Record) -> commands.Envelope:
        """The whole command, as it was signed."""
        command_id = record.command.id
        payload = self._sql.get(topics.PAYLOADS, command_id, commands.ENVELOPE_BYTES)
        if payload and isinstance(whole := commands.unseal(payload.body), commands.Envelope):
            return whole
        stored = decode(self._row(command_id), _SignedRecord)
        if record.entry and not stored:  # the entry has the whole scope, and no signature
            return commands.sign(record.command, None)
        data = stored.command if stored else msgspec.Raw(b"")
        return commands.Envelope(commands.FORMAT, data, record.signed_by, record.signature)

    def ids(self, after: str, limit: int) -> list[str]:
        rows = self._sql.scan(topics.BROADCASTS, after=after, limit=limit, most_bytes=0)
        return [row.key for row in rows]

    def remove(self, keys: Mapping[str, str | None], purges: bool = False) -> None:
        """By command id, with each one's idempotency key if it has one."""
        # The records go first, so that no report is made of half the results.
        places = (
            [topics.PURGES, topics.OPEN_BULK] if purges else [topics.BROADCASTS, topics.FAILURES]
        )
        places += [topics.PAYLOADS, topics.STOPPED, topics.SUMMARIES]
        rows = [Message(topic, it, None) for topic in places for it in keys]
        self._sql.remove(
            [*rows, *(Message(topics.KEYS, key or it, None) for it, key in keys.items())]
        )
        self._sql.remove_topics([topics.results(it) for it in keys])


def _usable(record: Record | None) -> Record | None:
    """Anybody may have stored it, and PostgreSQL fails every query that holds a NUL."""
    names = (record.command.id, record.command.queue, *record.targets) if record else ()
    return None if "\0" in "".join(names) else record


def _drafts(prepared: Prepared) -> tuple[list[Draft], list[Draft], Wake]:
    """The rows that must be new, those that may replace others, and the wake-up."""
    record, command = prepared.record, prepared.record.command
    until = command.keep_until

    def kept(topic: str, key: str, body: bytes) -> Draft:
        return Draft([topic], key, body, expires_at=until)

    is_large = len(prepared.sealed) > commands.INLINE_BYTES
    body = commands.REFERENCE if is_large else prepared.sealed
    first, wake = _route(prepared, body)
    new = [
        _receipt_draft(prepared),
        Draft(first, command.id, body, command.not_before, until),
        record_draft(record, brief=is_large),
        opening_draft(record),
    ]
    replacing: list[Draft] = []
    if is_large or record.plan:
        new.append(kept(topics.PAYLOADS, command.id, prepared.sealed))
    if record.plan:
        new.append(progress_draft(command, plans.Progress(plans.FORMAT)))
    if prepared.retained and record.plan:
        new.append(kept(topics.PAYLOADS, held_key(command.id), prepared.retained))
    elif prepared.retained:
        drafts = slot_drafts(command, prepared.retained, prepared.replaced)
        (replacing if prepared.replaced else new).extend(drafts)
    return new, replacing, wake


def _receipt_draft(prepared: Prepared) -> Draft:
    command = prepared.record.command
    receipt = msgspec.json.encode(Receipt(command.id, prepared.digest))
    return Draft([topics.KEYS], prepared.key, receipt, expires_at=command.keep_until)


def _route(prepared: Prepared, body: bytes) -> tuple[list[str], Wake]:
    """The topics that get the command at once, and how their readers are woken."""
    record, command = prepared.record, prepared.record.command
    if command.is_task:
        queue = [topics.queue(command.queue)]
        return queue, Wake(queue, commands.TASK_HINT)
    inboxes = [topics.inbox(name) for name in record.first_wave]
    # Only a ping may ride in a wake-up: nothing is lost if it runs without being read.
    rides = command.handler == "ping" and not record.plan and not command.not_before
    return inboxes, Wake(
        [topics.COMMANDS] if prepared.wakes_all else inboxes, body if rides else b""
    )


def record_draft(record: Record, brief: bool = False) -> Draft:
    """A brief one has only the start of the arguments, and of a scope."""
    command, scope = record.command, record.command.scope
    record = abridged(record) if brief else record
    # A rollout is kept with the broadcasts: an old agent ends one whose record is elsewhere.
    topic = topics.PURGES if scope and not record.plan else topics.BROADCASTS
    body = msgspec.json.encode(record)
    return Draft([topic], command.id, body, expires_at=command.keep_until, touched_at=command.sent)


def abridged(record: Record) -> Record:
    command, scope = record.command, record.command.scope
    shown = scope and Scope(scope.tags[:_SHOWN], scope.urls[:_SHOWN])
    return replace(record, command=replace(command, args=_shortened(command.args), scope=shown))


def _shortened(args: Mapping[str, Any]) -> dict[str, Any]:
    if len(msgspec.json.encode(args)) <= commands.INLINE_BYTES:
        return dict(args)
    shown = {_cut(name): _cut(value) for name, value in islice(args.items(), _SHOWN)}
    return shown | ({"…": f"{len(args) - _SHOWN} more"} if len(args) > _SHOWN else {})


def _cut(value: Any) -> Any:
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return value if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
