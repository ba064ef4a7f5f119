"""The rows that say which purges `[purges] after` has yet to get."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from distrib.common import limits
from distrib.fleet.model.commands import CLEAR_CACHE, Command
from distrib.fleet.model.instances import Cursor
from distrib.fleet.model.scopes import Scope
from distrib.fleet.store import topics
from distrib.fleet.store.section import Section, decode
from distrib.registry.store import Draft, Message

FORMAT = 1
_KEY = "state"
#: Room for the most nodes, with the longest ids.
_STATE_BYTES = 32 * limits.BODY_BYTES


class Missed(Struct, frozen=True):
    """What was forwarded before one node had applied it."""

    scope: Scope
    #: When that was first noticed, and the id of the newest of them that went to its inbox.
    since: int
    command_id: str = ""


class Forwarded(Struct):
    v: int
    #: The log has been forwarded up to here.
    cursor: Cursor
    #: By node.
    missed: dict[str, Missed] = {}


class ForwardingStore(Section):
    """A command that goes to inboxes has no number to follow, so its sender leaves a mark."""

    def marks_for(self, command: Command) -> list[Draft]:
        """None in a fleet that forwards nothing, where nobody would remove them."""
        if command.handler != CLEAR_CACHE or command.kind != "broadcast":
            return []
        if not self._sql.get(topics.FORWARDED, _KEY, most_bytes=0):
            return []
        mark = [topics.UNFORWARDED], command.id, b"null"
        return [Draft(*mark, ready_at=command.not_before, expires_at=command.keep_until)]

    def due_marks(self, limit: int) -> list[Message]:
        """Without any that could never be removed, and so would be forwarded for ever."""
        return [it for it in self._sql.read(topics.UNFORWARDED, limit=limit) if it.is_addressable]

    def state(self) -> tuple[Message | None, Forwarded | None]:
        row = self._sql.get(topics.FORWARDED, _KEY, _STATE_BYTES)
        return row, decode(row, Forwarded)

    def save(
        self, seen: Message | None, state: Forwarded, until: int, done: Sequence[Message] = ()
    ) -> None:
        """Does nothing if another agent has saved since `seen` was read."""
        drafts = [Draft([topics.FORWARDED], _KEY, msgspec.json.encode(state), expires_at=until)]
        if seen:
            self._sql.put_if_unchanged(seen, drafts, removed=done)
        else:
            self._sql.put_new(drafts)
