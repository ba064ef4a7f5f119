"""Decides which purges are ready for a cache in front of the fleet, such as a CDN.

If that cache were purged first, it would refill from a node that is still stale. So a purge waits
for the nodes that are live and ready. Any other node may be serving too: what it has missed is
noted, and is forwarded again once it has caught up.
"""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from distrib.common.durations import micros
from distrib.errors import UsageError
from distrib.fleet.control.facts import gather_facts
from distrib.fleet.model.commands import read_command
from distrib.fleet.model.instances import Cursor, Instance
from distrib.fleet.model.purge_log import Readers
from distrib.fleet.model.records import Record
from distrib.fleet.model.reports import build_report
from distrib.fleet.model.scopes import EVERYTHING, Scope, checked, merge
from distrib.fleet.store import FleetStore
from distrib.fleet.store.forwarding import FORMAT, Forwarded, Missed
from distrib.fleet.store.purges import MISSED
from distrib.registry.store import Message

_ENTRIES, _MARKS = 1000, 200
#: The notes share one row. Past these limits a node is noted as having missed everything.
_NOTED_NODES, _NOTED_BYTES = 50, 8000


class Batch(NamedTuple):
    #: None if there is nothing to forward, and only the state has changed.
    scope: Scope | None
    seen: Message
    state: Forwarded
    marks: list[Message]


class _Entries(NamedTuple):
    """The entries between two cursors. Later ones are left out, or a stream would never end."""

    start: Cursor
    end: Cursor
    scope: Scope | None
    read_at: float


class _Ready(NamedTuple):
    scope: Scope
    #: The nodes that have not applied it.
    missing: list[str]
    command_id: str = ""


class Forwarding:
    """Nothing changes until `finish`, so a batch that fails merges into the next one."""

    def __init__(self, store: FleetStore) -> None:
        self._store = store
        self._entries: _Entries | None = None
        #: By command id, when its mark was first seen to be due.
        self._due_since: dict[str, float] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._entries or self._due_since)

    def keep_alive(self, retention: float) -> None:
        """Starts at the end of the log. The state expires once no node forwards any more."""
        store = self._store
        row, state = store.forwarding.state()
        if not (row and state) or row.expires_at < store.now() + micros(retention / 2):
            # One that is malformed leads nowhere in the log, so everything is forwarded.
            start = Cursor(-1, "") if row else store.log.head().cursor
            until = store.now() + micros(retention)
            store.forwarding.save(row, state or Forwarded(FORMAT, start), until)

    def next_batch(self, wait: float) -> Batch | None:
        """A node holds a purge back for at most `wait` seconds."""
        row, state = self._store.forwarding.state()
        if not (row and state):
            return None
        is_new = not (self._entries and self._entries.start == state.cursor)
        if is_new:
            self._entries = self._read_entries(state.cursor)
        marks, now = self._store.forwarding.due_marks(_MARKS), time.monotonic()
        still_due = self._due_since.keys() & (it.key for it in marks)
        self._due_since = {it: self._due_since[it] for it in still_due}
        if not (self._entries or marks or state.missed):
            return None
        instances = self._store.instances.all()
        nodes = {it.id: it for it in instances if not it.is_gone}
        readers = self._store.log.readers(instances)
        missed = {name: it for name, it in state.missed.items() if name in nodes}
        caught_up = list(self._caught_up(missed, nodes, _short_of(readers, state.cursor)))
        scopes = [missed.pop(it).scope for it in caught_up]
        awaited = {name for name, it in nodes.items() if _is_serving(it)} - missed.keys()

        ready: list[_Ready] = []
        cursor, done = state.cursor, []
        if entries := self._entries:
            missing = _short_of(readers, entries.end) if entries.scope else []
            if awaited.isdisjoint(missing) or now > entries.read_at + wait:
                cursor, self._entries = entries.end, None
                ready += [_Ready(entries.scope, missing)] if entries.scope else []
            elif is_new:
                self._store.log.ask_for_cursors(len(nodes))
        for mark in marks:
            if (found := self._judge(mark.key, awaited, wait)) is not None:
                ready += found
                done.append(mark)

        for it in ready:
            scopes.append(it.scope)
            self._note(missed, it, nodes)
        changed = Forwarded(FORMAT, cursor, missed)
        if not (scopes or done or changed != state):
            return None
        return Batch(_merged(scopes), row, changed, done)

    def finish(self, batch: Batch, retention: float) -> None:
        until = self._store.now() + micros(retention)
        self._store.forwarding.save(batch.seen, batch.state, until, batch.marks)

    def _read_entries(self, start: Cursor) -> _Entries | None:
        end, scopes = start, []
        for found in self._store.log.read_on(start, _ENTRIES):
            if found is None:
                end, scopes = self._store.log.head().cursor, [EVERYTHING]
                break
            end, entry = found
            if entry.scope is not None and not entry.inboxes:  # otherwise it has a mark
                scopes.append(entry.scope)
        return None if end == start else _Entries(start, end, _merged(scopes), time.monotonic())

    def _judge(self, command_id: str, awaited: set[str], wait: float) -> list[_Ready] | None:
        """None if it must wait. Empty if it was cancelled everywhere."""
        if not (record := self._store.broadcasts.find(command_id)):
            return [_Ready(EVERYTHING, [])]
        report = build_report(gather_facts(self._store, record))
        if report.is_rolling:
            return None
        results = [it for it in report.results.values() if it.status != "cancelled"]
        since = self._due_since.setdefault(command_id, now := time.monotonic())
        if now < since + wait and any(it.pending and it.instance in awaited for it in results):
            return None
        missing = [it.instance for it in results if it.status != "ok"]
        return [_Ready(self._whole_scope(record), missing, command_id)] if results else []

    def _whole_scope(self, record: Record) -> Scope:
        """A record holds only the start of a large one."""
        try:
            scope = read_command(self._store.broadcasts.envelope(record)).scope
        except UsageError:
            return EVERYTHING
        return checked(scope.tags, scope.urls) if scope else EVERYTHING

    def _caught_up(
        self, missed: Mapping[str, Missed], nodes: Mapping[str, Instance], behind: list[str]
    ) -> Iterator[str]:
        """A node that has failed a purge is not ready until it has cleared everything."""
        for name in missed.keys() - behind:
            node, note = nodes[name], missed[name]
            keys = [note.command_id, MISSED] if note.command_id else []
            if (
                _is_serving(node)
                and node.message.touched_at > note.since
                and not self._store.messages.in_inbox(name, keys, bodies=False)
            ):
                yield name

    def _note(
        self, missed: dict[str, Missed], ready: _Ready, nodes: Mapping[str, Instance]
    ) -> None:
        for name in filter(nodes.__contains__, ready.missing):
            before = missed.get(name) or Missed(ready.scope, self._store.now())
            scope = merge([before.scope, ready.scope])
            if len(missed) > _NOTED_NODES or len(msgspec.json.encode(scope)) > _NOTED_BYTES:
                scope = EVERYTHING
            missed[name] = Missed(scope, before.since, max(before.command_id, ready.command_id))


def _merged(stored: list[Scope]) -> Scope | None:
    """Any login with write access may have stored them, so each is checked."""
    return merge(checked(it.tags, it.urls) for it in stored) if stored else None


def _is_serving(node: Instance) -> bool:
    return node.state == "live" and not node.registration.unready


def _short_of(readers: Readers, cursor: Cursor) -> list[str]:
    return [name for name, it in readers.applied.items() if it is None or it < cursor.number]
