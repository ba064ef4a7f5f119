"""A message on its way through the agent, what admission makes of it, and where it came from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from distrib.daemon.loop.part import Part
from distrib.daemon.node.journal import JournalEntry, Release, Undo
from distrib.errors import UsageError
from distrib.fleet.model.commands import INLINE_BYTES, Command, Envelope, Kind
from distrib.fleet.model.results import Result, Status
from distrib.fleet.model.scopes import EVERYTHING, Scope
from distrib.fleet.store import FleetStore
from distrib.handlers import Handler
from distrib.handlers.runtime.job import Notice
from distrib.registry.store import FOREVER, Message

NO_ROLLBACK = (
    "its newest run is not one that it was allowed to roll back, or the time for that is over"
)


class Delivery(Struct, eq=False):
    source: "Source"
    message: Message
    #: The id under which it is answered.
    instance: str
    #: Together with the source's kind, where the command must say that it was sent to.
    queue: str = ""
    name: str = "?"
    #: None for a message that is only a handler's name.
    command: Command | None = None
    envelope: Envelope | None = None
    #: Why it is no command, if it is none.
    flaw: str | None = None
    #: When somebody last asked for its output, by the monotonic clock.
    followed_at: float = -math.inf
    #: Its result, once the inbox has one.
    answer: Result | None = None
    id: str = ""

    def __post_init__(self) -> None:
        self.id = self.message.key

    def open(self, store: FleetStore) -> "Delivery":
        try:
            self.name, self.command, self.envelope = store.messages.open(self.message)
        except UsageError as error:
            self.flaw = str(error)
        return self

    @property
    def journal_name(self) -> str:
        """Each queue has its own order, so the journal keeps them apart."""
        return f"{self.name} {self.queue}" if self.queue else self.name

    @property
    def bulk(self) -> int:
        """The size of its command, if that is too large to be copied into each inbox."""
        size = len(self.envelope.command) if self.envelope else 0
        return size if size > INLINE_BYTES else 0

    @property
    def ready_at(self) -> int:
        return max(self.message.ready_at, self.command.not_before if self.command else 0)

    @property
    def deadline(self) -> int:
        """When it must have started. A command that has been claimed never expires."""
        if self.message.owner or self.message.attempts:
            return FOREVER
        return min(self.message.expires_at, self.command.expires if self.command else FOREVER)

    def result(self, status: Status, error: str) -> Result:
        return Result(self.instance, status, error=error)


class Runnable(Struct, eq=False):
    delivery: Delivery
    handler: Handler
    args: dict[str, Any]
    #: When a signed or retained command became due, which the journal must know. 0 for any
    #: other, and a repeatable run is then not journaled at all.
    due: int = 0
    scope: Scope = EVERYTHING
    notice: Notice | None = None
    is_join: bool = False
    #: Asked just before it starts. If false, it ends as cancelled.
    is_wanted: Callable[[], bool] | None = None
    is_signed: bool = False
    #: What it runs, if that is not its own command: it catches up, or rolls back by `undo`.
    release: Release | None = None
    undo: Undo | None = None

    @property
    def is_release(self) -> bool:
        """Whether it matters to a rollout that the node has begun it."""
        command = self.delivery.command
        return bool(self.handler.block_traffic or self.undo or (command and command.retain))

    def journal_entry(self, result: Result | None = None) -> JournalEntry:
        delivery, command = self.delivery, self.delivery.command
        # A due time marks a retained command as attempted, so one that never started gets none.
        due = 0 if result and not result.started else self.due
        first_due = command.first_due if command and command.retain else 0
        return JournalEntry(
            delivery.journal_name, delivery.id, due, result, self.handler.repeatable, first_due
        )


class Answered(Struct, eq=False):
    delivery: Delivery
    result: Result
    #: Set if it was allowed to run.
    runnable: Runnable | None = None
    #: Whether the result speaks of a run that another agent claimed and never finished.
    abandoned: bool = False


class Discard(Struct, eq=False):
    """To be removed without a result, since one would count as the original's."""

    delivery: Delivery
    reason: str


Verdict = Runnable | Answered | Discard


class Source(Part, ABC):
    """Reads messages, has them admitted, and owns their rows until they are answered."""

    is_urgent = True
    kind: Kind
    #: Whether its commands come in order, so that a very old one must be a replay.
    keeps_order = True
    #: Whether all results are flushed. Otherwise only those of claimed messages are.
    flushes_results = False

    @abstractmethod
    def claim(self, runnable: Runnable, now: int) -> bool:
        """It is about to start. False if it is no longer ours."""

    @abstractmethod
    def finish(self, answered: Answered) -> None:
        """It has a result, which normally goes to the outbox."""

    @abstractmethod
    def forget(self, delivery: Delivery, is_settled: bool) -> None:
        """The pipeline is done with it. Unless it is settled, its message may still be there."""
