"""Purges that wait in their table, and the records of those that have been broadcast."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from distrib.common import limits
from distrib.common.grammar import words
from distrib.common.users import this_user
from distrib.errors import SetupError
from distrib.fleet.model import commands
from distrib.fleet.model.records import Record
from distrib.fleet.model.scopes import Names, Scope, checked, flaw_of, merge
from distrib.fleet.store import topics
from distrib.fleet.store.section import Section, decode
from distrib.registry.sql.purges import PurgeRow, ReadRows
from distrib.registry.sql.wakeups import Wake
from distrib.registry.store import Draft, Message

#: The key of the one inbox message that stands for all the old purges that a node has missed.
#: It sorts after every id, so that it follows the commands that were sent before those purges.
MISSED = "missed-purges"
#: The sender of a purge from the table, unless all its rows name the same one.
TABLE_SENDER = "distrib_purges"
#: Half of a purge's limit, since a row may hold both a tag and a URL.
BATCH = limits.PURGED // 2
#: What to do when an agent is refused the table.
GRANT = "Grant SELECT and DELETE on distrib_purges"
#: A ticket, and who has sent it.
_NOTE = re.compile("([0-9a-f]{16}) ([^\0-\x1f\ud800-\udfff]{1,400})")
#: A poller rests this many times as long as a read has wasted, and so takes 3% of a core.
_REST = 30
_COUNT = "count"


class Passes(NamedTuple):
    """A pass reads the whole table of purges, and moves what it finds into the log.

    The count turns odd before a pass begins, and even once it has ended. It needs no clock.
    """

    number: int
    row: Message | None

    @property
    def is_open(self) -> bool:
        return self.number % 2 == 1

    def has_whole_pass_since(self, earlier: "Passes") -> bool:
        """If so, each purge that was committed before `earlier` was read has left the table."""
        return self.number - self.is_open >= earlier.number + earlier.is_open + 2


class Pending(NamedTuple):
    taken: ReadRows
    #: None if no row is a purge.
    scope: Scope | None
    queues: set[str]
    #: By the ticket of each purge that a `Fleet` has sent, how many of its rows are here.
    tickets: dict[str, int]
    sender: str
    #: Why the scope is everything, if it is.
    widened: str

    @property
    def is_full(self) -> bool:
        """Whether more rows may wait behind these."""
        return len(self.taken.ids) >= BATCH


def note_for(ticket: str) -> str:
    return f"{ticket} {this_user()}"


class PurgeStore(Section):
    _has_had_agents = False

    def has_table(self) -> bool:
        return self._sql.purges.exists()

    def has_had_agents(self) -> bool:
        """Until then this register may be a mistyped one, and must take no rows: those that name
        no register are meant for the database's real fleet."""
        if not self._has_had_agents:
            self._has_had_agents = bool(self._sql.scan(topics.LEASES, limit=1, most_bytes=0))
        return self._has_had_agents

    def add(self, scope: Scope, ticket: str, within: Any = None) -> None:
        """The entry that takes the rows lists their `ticket`, by which the sender finds it."""
        note = note_for(ticket)
        rows = [PurgeRow(it, None, note) for it in scope.tags]
        rows += [PurgeRow(None, it, note) for it in scope.urls]
        if not self.has_table():
            raise SetupError(
                f"{self._sql.database.address} has no table for purges: run `distrib migrate`. "
                "Nothing was sent"
            )
        if within is None:
            self._sql.purges.add(rows)
        else:
            self._sql.borrower.insert(within, "distrib_purges", self._sql.purges.params(rows))

    def at_commit(self, within: Any, action: Callable[[], None]) -> None:
        self._sql.borrower.at_commit(within, action)

    def wake_on_commit(self, queue: str, within: Any) -> None:
        """Without the table, the queue's workers find the task at their next heartbeat."""
        if self.has_table():
            rows = self._sql.purges.params([PurgeRow(queue=queue)])
            self._sql.borrower.insert(within, "distrib_purges", rows)

    def pending(self) -> Pending:
        rows, taken = self._sql.purges.read(BATCH)
        # A row with only a queue is no purge: a task was submitted in that transaction.
        wakes = {id_: it.queue for id_, it in rows.items() if it.queue and it.tag is it.url is None}
        purges = {id_: it for id_, it in rows.items() if id_ not in wakes}
        scope = merge(checked(*_names(*it)) for it in purges.items()) if purges else None
        notes = [_NOTE.fullmatch(it.queue or "") for it in purges.values()]
        senders = {it[2] if it else TABLE_SENDER for it in notes}
        return Pending(
            taken,
            scope,
            set(filter(limits.is_id, wakes.values())),
            dict(Counter(it[1] for it in notes if it)),
            senders.pop() if len(senders) == 1 else TABLE_SENDER,
            _why_everything(purges) if scope and scope.is_everything else "",
        )

    @property
    def was_slow(self) -> bool:
        """The last `pending`, as under a long snapshot."""
        return self._sql.purges.wasted[-1] > 0

    @property
    def rest(self) -> float:
        """The seconds to leave between polls. One slow read may be chance, and asks for none."""
        return _REST * min(self._sql.purges.wasted)

    def passes(self) -> Passes:
        row = self._sql.get(topics.PASSES, _COUNT, most_bytes=20)
        return Passes(decode(row, int) or 0, row)

    def begin_pass(self) -> Passes | None:
        """Call it before `pending`. A pass that somebody has left open is taken over."""
        if not (passes := self.passes()).is_open:
            self._count_on(passes)
            passes = self.passes()
        return passes if passes.is_open else None

    def end_pass(self, begun: Passes) -> None:
        self._count_on(begun)

    def _count_on(self, seen: Passes) -> None:
        """Does nothing if another agent has counted meanwhile."""
        drafts = [Draft([topics.PASSES], _COUNT, str(seen.number + 1).encode())]
        if seen.row:
            self._sql.put_if_unchanged(seen.row, drafts)
        else:
            self._sql.put_new(drafts)

    def wake_queues(self, pending: Pending) -> None:
        if pending.queues:
            self._sql.wake([topics.queue(it) for it in pending.queues], commands.TASK_HINT)

    def finish(self, pending: Pending) -> None:
        """For rows of which none is a purge."""
        if pending.taken.ids:
            self.wake_queues(pending)
            self._sql.purges.remove(pending.taken)

    def oldest(self, limit: int) -> tuple[list[str], int]:
        """The ids of the oldest records, and how many there are in all."""
        rows = self._sql.scan(topics.PURGES, limit=limit, most_bytes=0)
        return [it.key for it in rows], len(rows) if len(rows) < limit else self._sql.count(
            topics.PURGES
        )

    def fold(self, record: Record, messages: Sequence[Message]) -> None:
        """Replaces a purge's unanswered messages by one whole clear for each node."""
        body = f'"{record.command.handler}"'.encode()
        inboxes = [it.topic for it in messages]
        self._sql.put([Draft(inboxes, MISSED, body)], Wake(inboxes))
        self._sql.remove(messages)


def _names(number: int, row: PurgeRow) -> tuple[Names, Names]:
    """A watched table's trigger gives its row a negative id, and puts several tags into it."""
    return words(row.tag) if number < 0 and row.tag else row.tag, row.url


def _why_everything(rows: Mapping[int, PurgeRow]) -> str:
    for number, row in rows.items():
        if flaw := flaw_of(*_names(number, row)):
            return f"row {number} of distrib_purges is no purge: {flaw}"
    return f"{len(rows):,} rows of distrib_purges came at once, which is past a purge's limits"
