"""The output of commands that still run. A node stores it only while somebody asks for it.

A follower asks by changing the version of the claimed message. The node reads that row anyway, so
it learns of the request with no query of its own, and an agent that cannot follow ignores it.
"""

import time
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from distrib.common.durations import micros
from distrib.fleet.model.commands import KILL_HINT
from distrib.fleet.model.records import Record
from distrib.fleet.store import topics
from distrib.fleet.store.messages import MessageStore
from distrib.fleet.store.section import Section, decode
from distrib.registry.sql.store import SqlStore
from distrib.registry.sql.wakeups import Wake
from distrib.registry.store import Draft

#: A follower asks this often, and a node goes on for this long after it was last asked.
_ASK_EVERY, FOLLOWED_FOR = 2, 5
_KEPT_FOR = 3600


class Tail(Struct):
    """The newest part of one run's output."""

    started: int
    #: How many bytes the run has written, up to the end of `data`.
    end: int
    data: bytes
    #: Whether the run has ended.
    is_last: bool = False

    @property
    def start(self) -> int:
        return self.end - len(self.data)


class OutputStore(Section):
    def __init__(self, sql: SqlStore) -> None:
        super().__init__(sql)
        #: By command id and addressee, when this process last asked.
        self._asked_at: dict[tuple[str, str], float] = {}

    def ask(self, record: Record, addressees: Sequence[str]) -> None:
        now, command_id = time.monotonic(), record.command.id
        recent = {key: at for key, at in self._asked_at.items() if now - at < _ASK_EVERY}
        if due := [it for it in addressees if (command_id, it) not in recent]:
            claimed = [it for it in MessageStore(self._sql).of(record, due).values() if it.owner]
            self._sql.change_versions(claimed)
            self._sql.wake([it.topic for it in claimed], KILL_HINT)
            self._asked_at = recent | {(command_id, it): now for it in due}

    def put(self, name: str, tails: Mapping[str, Tail]) -> None:
        """A node's, by command id."""
        until = self._sql.now() + micros(_KEPT_FOR)
        drafts = [
            Draft([topics.output(command_id)], name, msgspec.json.encode(tail), expires_at=until)
            for command_id, tail in tails.items()
        ]
        self._sql.put(drafts, Wake(()))

    def versions(self, command_id: str, names: Sequence[str]) -> dict[str, int | None]:
        found = self._sql.get_all([topics.output(command_id)], names, most_bytes=0)
        return {it.key: it.version for it in found}

    def find(self, command_id: str, names: Sequence[str]) -> dict[str, Tail]:
        found = self._sql.get_all([topics.output(command_id)], names, most_bytes=64 * 1024)
        return {it.key: tail for it in found if (tail := decode(it, Tail))}
