"""The numbered log of purges to the whole fleet, and how far each node has come in it.

An entry is written once, however many nodes there are. Each names the digest of the one before it,
so a node's cursor stands for all that the node has applied. A cursor that the log does not hold
proves nothing: a failover may have given its number to another entry, or a wake-up was forged.
"""

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from distrib.common import limits
from distrib.common.durations import DAY, micros
from distrib.fleet.model import records
from distrib.fleet.model.commands import CLEAR_CACHE, DEFAULT_TTL, Command
from distrib.fleet.model.instances import MISSED_HEARTBEATS, Cursor, Instance, moment
from distrib.fleet.model.records import Record
from distrib.fleet.model.requests import Audience
from distrib.fleet.model.results import Result
from distrib.fleet.model.scopes import Scope, flaw_of
from distrib.registry.messages.bodies import UNREADABLE
from distrib.registry.messages.keys import LAST_TIME

FORMAT = 1
#: Before the first entry.
START = Cursor(0, "")
#: Starts the wake-up for an entry. A small entry follows it.
HINT = b"purge"
UNREPORTED = "the node has not reported it yet"
#: In seconds. Each entry wakes every node, so a larger fleet gets fewer entries with more in them.
_PAUSE_PER_NODE, _SHORTEST_PAUSE, LONGEST_PAUSE = 0.002, 0.02, 0.25
#: The pause is this many times as long while purges keep coming.
_IN_A_STREAM = 2.5


class LogEntry(Struct, omit_defaults=True):
    v: int
    id: str
    sent: int
    number: int = 0
    previous: str = ""
    sender: str = ""
    #: None for an entry that only asks.
    scope: Scope | None = None
    #: The nodes that get it through their inboxes, since they do not read the log.
    inboxes: list[str] = []
    #: The id of a purge that somebody waits for: its own, or an earlier one's. Nodes answer that.
    asks: str = ""
    #: Why it clears everything, if it does.
    widened: str = ""

    def command(self, register: str) -> Command:
        command = Command(register, self.id, "broadcast", CLEAR_CACHE, self.sent, self.sent)
        command.expires += micros(DEFAULT_TTL)
        command.keep_until = command.expires + micros(DAY)
        command.sender, command.scope = self.sender, self.scope
        return command

    def record(self, register: str, cursor: Cursor) -> Record:
        """It has no targets until `Readers` has added them."""
        flaw = (
            self.scope
            and not self.scope.is_everything
            and flaw_of(self.scope.tags, self.scope.urls)
        )
        widened = f"entry {self.number} of the log is no purge: {flaw}" if flaw else self.widened
        record = Record(records.FORMAT, self.command(register), [], entry=cursor, widened=widened)
        record.is_asked = self.asks == self.id
        return record


_decoder = msgspec.json.Decoder(LogEntry)


def read_entry(data: bytes | msgspec.Raw) -> LogEntry | None:
    """None if it is malformed: anybody may have stored it, or sent it as a wake-up."""
    try:
        entry = _decoder.decode(data)
    except UNREADABLE:
        return None
    is_usable = entry.v == FORMAT and limits.is_id(entry.id) and 0 <= entry.sent < LAST_TIME
    return entry if is_usable else None


def digest_of(data: bytes) -> str:
    """It serves as the entry's random id, since the purge's id is in it."""
    return blake2b(data, digest_size=12).hexdigest()


def pause_after_entry(fleet_size: int, in_stream: bool) -> float:
    pause = max(fleet_size * _PAUSE_PER_NODE, _SHORTEST_PAUSE)
    return min(pause * _IN_A_STREAM if in_stream else pause, LONGEST_PAUSE)


class ForLog(NamedTuple):
    """What a writer knows of a purge that it is about to append."""

    readers: list[str]
    live: int
    fleet_size: int
    #: By the ticket of each sender's purge that it takes from the table, how many rows.
    tickets: Mapping[str, int] = {}


def split_audience(instances: Iterable[Instance]) -> tuple[Audience, list[str]]:
    """The nodes that need a purge in their inboxes, and the names of those that read the log."""
    nodes = [it for it in instances if CLEAR_CACHE in it.registration.handlers and not it.is_gone]
    others = [it for it in nodes if not it.registration.cursor]
    lost = [it.id for it in nodes if it.state == "lost"]
    audience = Audience(others, lost, live=sum(it.state == "live" for it in nodes))
    return audience, [it.id for it in nodes if it.registration.cursor]


class Lag(NamedTuple):
    """What a node has not reported: how many entries, and the age of the oldest in seconds."""

    entries: int
    seconds: float

    def is_overdue(self, heartbeat: float) -> bool:
        """A node reports with its heartbeat, so less than a few of those is no lag."""
        return self.seconds > MISSED_HEARTBEATS * heartbeat


class Readers:
    """The nodes that read the log, at one reading of their registrations."""

    def __init__(self, instances: Iterable[Instance], digests: Mapping[int, str]) -> None:
        """`digests` has those of the entries that their cursors name, as far as the log does."""
        self._present = {it.id: it for it in instances if not it.is_gone}
        self.nodes = {name: it for name, it in self._present.items() if it.registration.cursor}
        #: The number up to which each has applied the log. None if the log lacks its cursor.
        self.applied = {
            name: cursor.number if digests.get(cursor.number) == cursor.digest else None
            for name, it in self.nodes.items()
            if (cursor := it.registration.cursor)
        }

    def addressing(self, record: Record) -> Record:
        """Adds the targets that read a purge from the log: all but those that joined after it."""
        if not record.entry:
            return record
        number, inboxes = record.entry.number, set(record.inboxes)
        readers = [
            name
            for name, it in self.nodes.items()
            if name not in inboxes
            and (it.registration.since < number or self.applied[name] is None)
        ]
        targets = sorted([*inboxes, *readers])
        lost = [it for it in targets if it in self.nodes and self.nodes[it].state == "lost"]
        return replace(record, targets=targets, readers=readers, lost=sorted({*record.lost, *lost}))

    def result(self, name: str, entry: Cursor) -> Result:
        """For a node that has stored none. It never expires: a node that returns applies it."""
        if not (node := self.nodes.get(name)):
            # One that is still there may serve, and nothing shows that it has applied the entry.
            state = self._present[name].state if name in self._present else "left"
            return Result(name, "expired", error="the node no longer reads the log", node=state)
        if (self.applied[name] or 0) >= entry.number:
            return Result(name, "ok")
        seen = moment(node.message.touched_at)
        return Result(name, "queued", error=UNREPORTED, node=node.state, last_seen=seen)
