"""Results on their way to the register. They wait here, and in the journal, while it is away."""

import math

from distrib.common.durations import micros
from distrib.daemon.loop.part import Part
from distrib.daemon.node.heartbeat import Heartbeat
from distrib.daemon.node.identity import ThisNode
from distrib.daemon.node.journal import Journal, JournalEntry
from distrib.daemon.pipeline.delivery import Answered, Delivery, Discard
from distrib.fleet.model.results import Result
from distrib.fleet.store import FleetStore

_BATCH = 100


class Outbox(Part):
    is_urgent = True

    def __init__(
        self, store: FleetStore, me: ThisNode, journal: Journal, heartbeat: Heartbeat
    ) -> None:
        self._store = store
        self._me = me
        self._journal = journal
        self._heartbeat = heartbeat
        self._answers: dict[Answered, JournalEntry | None] = {}
        self._discards: list[Discard] = []
        self._unlogged: list[tuple[Delivery, Result, dict[str, object]]] = []
        self.answered = 0

    @property
    def has_unstored(self) -> bool:
        return bool(self._answers or self._discards)

    @property
    def due_at(self) -> float:
        return 0 if self._answers or self._discards else math.inf

    def add(self, answered: Answered) -> None:
        delivery, result, runnable = answered.delivery, answered.result, answered.runnable
        result.warning, entry = self._me.config_warning, None
        # One that never started is journaled too: a failover may bring its message back, and it
        # must not run then. Its due time would count as an attempt at a retained command.
        if (
            runnable
            and not answered.abandoned
            and (runnable.due or not runnable.handler.repeatable)
        ):
            due = runnable.due if result.started else 0
            entry = JournalEntry(delivery.journal_name, delivery.id, due, result)
            self._journal.record(entry)
        self._answers[answered] = entry

    def discard(self, discard: Discard) -> None:
        self._discards.append(discard)

    def log(self, delivery: Delivery, result: Result, **fields: object) -> None:
        """It is written after the turn, so that the sender does not wait for the log."""
        self._unlogged.append((delivery, result, fields))

    def run(self) -> None:
        while self._discards:
            delivery, reason = self._discards[-1].delivery, self._discards[-1].reason
            # If it is gone, it was the task itself, read just before another worker answered it.
            if removed := self._store.messages.remove(delivery.message):
                self.log(delivery, delivery.result("rejected", reason))
            self._discards.pop()
            delivery.source.forget(delivery, removed)
        if self._answers:
            self._store_batch()

    def _store_batch(self) -> None:
        def is_claimed(answered: Answered) -> bool:
            return answered.delivery.message.owner == self._me.incarnation

        # A claim was fenced when it was made, so its result needs no fence. An unclaimed one needs
        # no flush: if the result is lost, its message is back in the inbox and is answered again.
        claimed = is_claimed(next(iter(self._answers)))
        batch = [it for it in self._answers if is_claimed(it) == claimed][:_BATCH]
        durable = claimed or any(it.delivery.source.flushes_results for it in batch)
        rows = [(it.delivery.message, it.result, self._keep_until(it.delivery)) for it in batch]
        settled = self._store.messages.settle(rows, None if claimed else self._me.holder, durable)
        for answered, is_settled in zip(batch, settled, strict=True):
            self._conclude(answered, is_settled, durable)

    def _conclude(self, answered: Answered, is_settled: bool, durable: bool) -> None:
        delivery, result, command = answered.delivery, answered.result, answered.delivery.command
        if is_settled and command and answered.runnable:
            self._heartbeat.note_answer(command, result.instance if durable else None)
        elif result.started and not is_settled:
            # A repeatable command starts unclaimed, so it may have been withdrawn after it began.
            self._store.results.correct(delivery.id, result)
        if entry := self._answers.pop(answered):
            self._journal.trim(entry)
        self.answered += is_settled
        # It was cancelled, or this agent has lost its id: a heartbeat tells which.
        # After a retained command, a heartbeat publishes how far the node has come.
        self._me.heartbeat_due |= not is_settled or bool(command and command.retain)
        delivery.source.forget(delivery, is_settled)

    def _keep_until(self, delivery: Delivery) -> int:
        if delivery.command and delivery.command.keep_until:
            return delivery.command.keep_until
        return self._store.now() + micros(self._me.config.retention)

    def after_turn(self) -> None:
        log = self._me.log
        for delivery, result, fields in self._unlogged:
            (log.info if result.status == "ok" else log.warning)(
                "command",
                command=delivery.name,
                command_id=delivery.id,
                sender=delivery.command.sender[:200] if delivery.command else None,
                status=result.status,
                duration=result.duration,
                error=result.error,
                **fields,
            )
        self._unlogged.clear()
