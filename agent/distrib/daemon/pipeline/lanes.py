"""Runs admitted commands: in each lane one at a time, in the order added.

A handler that is instant runs on the loop, and any other on a thread of the host's pool.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile

from msgspec import Struct

from distrib.daemon.loop.events import EventQueue
from distrib.daemon.loop.part import Part
from distrib.daemon.node.journal import Journal
from distrib.daemon.pipeline.delivery import NO_ROLLBACK, Answered, Delivery, Runnable
from distrib.fleet.model.instances import moment
from distrib.fleet.model.results import EXPIRED, Result
from distrib.fleet.model.scopes import merge
from distrib.fleet.store import FleetStore
from distrib.handlers import Invocation, Outcome
from distrib.handlers.defaults import PING
from distrib.handlers.handler import PONG
from distrib.registry.store import FOREVER

_STARTS_PER_TURN = 100
_GATE_POLL = 0.25


class Execution(Struct):
    #: More than one when they are coalesced.
    runnables: list[Runnable]
    invocation: Invocation
    started: int
    #: Why it has been told to end: it was killed, or the agent must stop.
    killed: bool = False
    is_cut_short: bool = False

    def kill(self) -> None:
        if not self.killed:
            self.killed = True
            self.invocation.cancel()


class Lanes(Part):
    is_urgent = True

    def __init__(self, store: FleetStore, journal: Journal, events: EventQueue) -> None:
        self._store = store
        self._journal = journal
        self._events = events
        self._waiting: dict[str, OrderedDict[Delivery, Runnable]] = {}
        self.executions: dict[str, Execution] = {}
        self.started = 0
        #: Told of each run as it starts.
        self.on_start: list[Callable[[Execution], None]] = []
        #: Told of each run as it ends, before its source is.
        self.on_end: list[Callable[[Execution, Result], None]] = []
        #: A run starts only if each of these says that it may.
        self.gates: list[Callable[[Runnable], bool]] = []
        #: By lane, when the gates are next asked about a run that one of them has held back.
        self._held_until: dict[str, float] = {}

    @property
    def due_at(self) -> float:
        due_at = math.inf
        for lane, queue in self._waiting.items():
            if queue and lane not in self.executions:
                due_at = min(due_at, self._held_until.get(lane, 0))
        return due_at

    def running(self) -> Iterator[Delivery]:
        return (it.delivery for execution in self.executions.values() for it in execution.runnables)

    def add(self, runnable: Runnable, lane: str) -> None:
        self._waiting.setdefault(lane, OrderedDict())[runnable.delivery] = runnable

    def is_closed_to_tasks(self, lane: str) -> bool:
        """A busy lane takes no task. But if broadcasts queue up in it, one task may join them,
        since they could otherwise keep it out for ever."""
        execution, waiting = self.executions.get(lane), self._waiting.get(lane)
        if not (execution and waiting):
            return bool(execution or waiting)
        return any(it.delivery.queue for it in (*execution.runnables, *waiting.values()))

    def withdraw(self, delivery: Delivery) -> bool:
        """Take back one that has not started."""
        return any(queue.pop(delivery, None) for queue in self._waiting.values())

    def run(self) -> None:
        for lane, queue in [] if self.is_stopping else list(self._waiting.items()):
            for _ in range(_STARTS_PER_TURN):
                if not queue or lane in self.executions or self._is_held(lane, queue):
                    break
                self._start_next(lane, queue)
            if not queue:
                del self._waiting[lane]

    def _is_held(self, lane: str, queue: OrderedDict[Delivery, Runnable]) -> bool:
        if self._held_until and time.monotonic() < self._held_until.get(lane, 0):
            return True
        first = next(iter(queue.values()))
        for may_start in self.gates:
            if not may_start(first):
                self._held_until[lane] = time.monotonic() + _GATE_POLL
                return True
        self._held_until.pop(lane, None)
        return False

    def _start_next(self, lane: str, queue: OrderedDict[Delivery, Runnable]) -> None:
        first = next(iter(queue.values()))
        handler, group = first.handler, [first]
        if handler.coalesce:
            same = takewhile(
                lambda it: (it.handler, it.args) == (handler, first.args), queue.values()
            )
            group = list(same)
        # Every use of the register comes first: if one fails, they are all still waiting.
        deadlines = [it.delivery.deadline for it in group]
        # What cannot expire needs no reading of the clock, which may take a login.
        now = self._store.assumed_now() if min(deadlines) == FOREVER else self._store.now()
        if now >= min(deadlines):  # the clock may just have been set back
            now = self._store.fresh_now()
        ours = [
            now < deadline and it.delivery.source.claim(it, now)
            for it, deadline in zip(group, deadlines, strict=True)
        ]
        starting = []
        for runnable, deadline, is_ours in zip(group, deadlines, ours, strict=True):
            delivery = runnable.delivery
            del queue[delivery]
            if now >= deadline:
                _finish(runnable, delivery.result("expired", EXPIRED))
            elif not is_ours:
                delivery.source.forget(delivery, is_settled=False)
            elif refusal := self._record_start(runnable, now):
                _finish(runnable, refusal)
            else:
                starting.append(runnable)
        if lane == handler.name == PING:  # there is nothing to run, and no outcome to keep
            for runnable in starting:
                _finish(runnable, _result(runnable, PONG, now, 0))
        elif starting:
            scope = merge(it.scope for it in starting) if len(group) > 1 else first.scope
            is_join = first.is_join and len(group) == 1
            is_task = all(it.delivery.queue for it in starting)
            invocation = handler.invoke(
                first.args, starting[-1].delivery.id, scope, first.notice, is_join, is_task
            )
            execution = self.executions[lane] = Execution(starting, invocation, now)
            self.started += 1
            for tell in self.on_start:
                tell(execution)
            if handler.is_instant:
                self._on_end(lane, invocation.run())
            else:
                self._run_on_thread(lane, invocation)

    def _record_start(self, runnable: Runnable, now: int) -> Result | None:
        """Returns a result if it must not start."""
        delivery, repeatable = runnable.delivery, runnable.handler.repeatable
        if delivery.command and delivery.command.retain:
            attempted, succeeded = self._journal.applied(delivery.name)
            if 0 < delivery.command.release_due == succeeded == attempted:
                return Result(delivery.instance, "ok", "It had caught up, and ran nothing again.\n")
            if runnable.due < attempted:
                return delivery.result("cancelled", "this node has run a newer one")
            if runnable.due == attempted and not repeatable:
                return delivery.result("failed", "it has failed here as the node caught up")
        if (undo := runnable.undo) and (
            undo is not self._journal.state.undo.get(delivery.name) or now >= undo.expires
        ):
            return delivery.result("rejected", NO_ROLLBACK)
        entry = runnable.journal_entry()
        if not repeatable and not self._journal.record_durably(entry):
            return delivery.result("failed", f"not started: {self._journal.problem}")
        if repeatable and runnable.due:
            self._journal.record(entry)
        return None

    def _run_on_thread(self, lane: str, invocation: Invocation) -> None:
        post, end = self._events.post, partial(self._on_end, lane)
        try:
            invocation.job.context.host.threads.start(lambda: post(partial(end, invocation.run())))
        except RuntimeError as error:  # no more threads
            end(Outcome("failed", error=str(error)))

    def _on_end(self, lane: str, outcome: Outcome) -> None:
        execution = self.executions.pop(lane)
        for runnable in execution.runnables:
            result = _result(runnable, outcome, execution.started, execution.invocation.duration)
            if execution.is_cut_short and not execution.killed and outcome.status == "cancelled":
                result.status, result.error = "interrupted", "the agent was stopped while it ran"
            if runnable is execution.runnables[-1]:
                for tell in self.on_end:
                    tell(execution, result)
            _finish(runnable, result)

    def kill(self, deliveries: set[Delivery]) -> None:
        """Ends each run that serves only these."""
        for execution in self.executions.values():
            if all(it.delivery in deliveries for it in execution.runnables):
                execution.kill()

    def abandon(self) -> None:
        """Ends all runs, because the agent must stop."""
        for execution in self.executions.values():
            if not execution.is_cut_short:
                execution.is_cut_short = True
                execution.invocation.cancel(grace=2)


def _result(runnable: Runnable, outcome: Outcome, started: int, duration: float) -> Result:
    return Result(
        runnable.delivery.instance,
        outcome.status,
        outcome.output,
        outcome.truncated,
        outcome.error,
        outcome.exit_code,
        moment(started),
        duration,
    )


def _finish(runnable: Runnable, result: Result) -> None:
    runnable.delivery.source.finish(Answered(runnable.delivery, result, runnable))
