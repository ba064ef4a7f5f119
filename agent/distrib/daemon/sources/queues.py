"""Takes tasks from this node's work queues, and keeps the leases of those that it runs."""

import math
import random
import time
from collections.abc import Iterable, Iterator
from itertools import islice

from distrib.common.backoff import backoff
from distrib.common.durations import micros
from distrib.daemon.pipeline.delivery import Answered, Delivery, Runnable, Source, Verdict
from distrib.daemon.pipeline.pipeline import Pipeline
from distrib.daemon.sources.batch import TaskBatch
from distrib.daemon.sources.busy_lanes import MOST_PASSED, BusyLanes
from distrib.fleet.control.outages import GAP
from distrib.fleet.model.commands import BURST_WINDOW, KILL_HINT, TASK_HINT, TASKS_HINT
from distrib.registry.store import Message

#: After losing a race, a worker picks among this many more, so that workers fall out of step.
_SPREAD = 16
_LONGEST_BACKOFF = 300


class QueueSource(Source):
    kind = "queue"
    keeps_order = False
    flushes_results = True

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._store, self._me = pipeline, pipeline.store, pipeline.me
        #: The tasks that are in the pipeline, and those of them that have no result yet.
        self._held: dict[str, Verdict] = {}
        self._active: dict[str, Delivery] = {}
        self._batch = TaskBatch(pipeline, self._admit)
        self._busy_lanes = BusyLanes(pipeline)
        #: The running tasks whose lease has run out, and that another worker has taken.
        self._overtaken: set[Delivery] = set()
        #: The failed attempts that go back into their queues, each for this many seconds.
        self._retries: list[tuple[Answered, float]] = []
        #: The versions of the messages whose claim has failed since the last heartbeat.
        self._refused: set[int | None] = set()
        self._lost_a_race = self._reread_due = self._was_away = self._was_rewound = False
        self._recall_due = self._is_new = True
        #: By queue, when a task was last taken from it.
        self._served_at: dict[str, float] = {}
        self._take_at = self._resting_until = self._burst_ends = 0.0
        self._distrust_leases_until = time.monotonic() + self._me.lease

    @property
    def _room(self) -> int:
        return self._me.settings.concurrency - len(self._active)

    @property
    def has_unstored(self) -> bool:
        return bool(self._retries) or self._batch.ends_at < math.inf

    @property
    def due_at(self) -> float:
        if self._retries or (self._batch.waiting and self._room > 0):
            return 0
        if self._batch.ends_at < math.inf or self._room <= 0:
            return self._batch.ends_at
        return max(0 if self._busy_lanes.has_freed_one else self._take_at, self._resting_until)

    def on_hint(self, hint: bytes) -> None:
        if hint in (TASK_HINT, KILL_HINT):
            self._take_at = 0
            self._reread_due |= hint == KILL_HINT
        elif hint == TASKS_HINT:
            # All workers get the notice at once. Without jitter they would race for the same tasks.
            self._burst_ends = time.monotonic() + BURST_WINDOW * random.uniform(1, 2)
            self._take_at = min(self._take_at, self._burst_ends)

    def on_register_poll(self) -> None:
        self.on_hint(KILL_HINT)

    def before_heartbeat(self) -> None:
        runs = self._pipeline.lanes.executions.values()
        ours = ((it.runnables[0].delivery, it.started) for it in runs)
        self._me.started = {it.id: at for it, at in ours if it.source is self}

    def on_outage(self) -> None:
        self._was_away = True

    def on_config(self) -> None:
        self._batch.end()
        for delivery in list(self._active.values()):
            if self._pipeline.lanes.withdraw(delivery):
                del self._held[delivery.id], self._active[delivery.id]
                if self._is_reserved(delivery):
                    self._batch.end(delivery.message)
        self._take_at = 0

    def on_join(self, rewound: bool) -> None:
        self.on_config()
        self._recall_due = True
        self._was_rewound |= rewound

    def on_heartbeat(self) -> None:
        if self._was_rewound:
            # Tasks that have run may be back in their queues until their workers answer again.
            self._rest(self._me.lease)
        # The register may be an older copy now, and only another worker may be able to tell.
        others_are_back = GAP * self._me.settings.heartbeat
        if self._was_away or (self._is_new and self._finds_shared_backlog()):
            self._rest(others_are_back)
        if self._was_away:
            self._distrust_leases_until = time.monotonic() + others_are_back + self._me.lease
        # Finished tasks are settled in this turn. They need a claim only if a failover has lost it.
        held = [it.delivery for it in self._held.values()]
        is_in_doubt = self._was_rewound or self._was_away
        for delivery in self._claimed(held if is_in_doubt else self._active.values()):
            self._renew(delivery)
        if self._recall_due:
            self._recall()
        self._was_away = self._was_rewound = self._recall_due = self._is_new = False
        self._refused.clear()
        self._busy_lanes.names.clear()
        self.on_register_poll()

    def _finds_shared_backlog(self) -> bool:
        """Whether tasks wait that another worker may have run just before a failover."""
        return any(
            not (it.id == self._me.id or it.lapsed or it.registration.stopped or it.state == "left")
            for queue in self._me.settings.queues
            if self._store.messages.ready_tasks(queue, "", 1)
            for it in self._store.instances.workers(queue).values()
        )

    def _rest(self, seconds: float) -> None:
        self._resting_until = max(self._resting_until, time.monotonic() + seconds)
        self.on_config()

    def _claimed(self, deliveries: Iterable[Delivery]) -> list[Delivery]:
        return [it for it in deliveries if it.message.owner == self._me.incarnation]

    def _is_reserved(self, delivery: Delivery) -> bool:
        """Whether it was claimed in a batch, and no attempt has been counted yet."""
        return delivery.message.owner == self._me.incarnation and not delivery.message.attempts

    def _renew(self, delivery: Delivery) -> None:
        if self._pipeline.claim(delivery, self._me.lease, begun=True):
            return
        # A failover may have lost the claim, even one to a copy so recent that nothing else shows.
        found = self._store.messages.reread(delivery.message)
        if found and (self._was_rewound or not found.owner):
            delivery.message.version = found.version
            if self._pipeline.claim(delivery, self._me.lease, begun=True):
                return
        self._overtaken.add(delivery)
        # One that is not repeatable is best left to finish.
        if isinstance(held := self._held[delivery.id], Runnable) and held.handler.repeatable:
            self._pipeline.lanes.kill({delivery})

    def _recall(self) -> None:
        """Answer the tasks that the journal knows to have run, before another worker takes them."""
        for queue, ids in self._pipeline.journal.tasks().items():
            for message in self._store.messages.in_queue(queue, ids):
                delivery = Delivery(self, message, self._me.id, queue).open(self._store)
                if message.key not in self._held and (
                    it := self._pipeline.admission.recall(delivery)
                ):
                    self._accept(it)

    def run(self) -> None:
        while self._retries:
            self._retry(*self._retries[-1])
            self._retries.pop()
        if self._reread_due:
            self._reread_claims()
            self._reread_due = False
        if self.draining or time.monotonic() >= self._batch.ends_at:
            self._batch.give_back()
            self._take_at = 0
        if not (self._batch.waiting or self.draining) and self.due_at <= time.monotonic():
            self._take()
        while self._batch.waiting and self._room > 0:
            self._accept(self._batch.pop())

    def _reread_claims(self) -> None:
        waiting = self._claimed(it.delivery for it in self._batch.waiting)
        running = self._claimed(self._active.values())
        rows = self._store.messages.reread_all([it.message for it in (*running, *waiting)])
        for delivery in running:
            row = rows.get(delivery.id)
            if (
                row
                and row.owner == self._me.incarnation
                and row.version != delivery.message.version
            ):
                # A follower has changed it.
                delivery.followed_at, delivery.message.version = time.monotonic(), row.version
        killed = {key for key, row in rows.items() if row.kill}
        self._pipeline.lanes.kill({it for it in running if it.id in killed})
        if any(it.id in killed for it in waiting):
            self._batch.end()

    def _take(self) -> None:
        # So that a long queue starves no other.
        queues = sorted(self._me.settings.queues, key=lambda it: self._served_at.get(it, 0))
        is_in_burst = time.monotonic() < self._burst_ends
        take_at = self._burst_ends if is_in_burst else math.inf
        self._take_at = 0  # until it has been through all queues
        self._busy_lanes.awaited.clear()
        for queue in queues:
            if self._room <= 0 or self._batch.waiting:
                return
            held = len(self._held)
            began = self._store.now()  # a task may become ready between the two reads
            is_drained = self._take_from(queue)
            if len(self._held) > held or self._batch.waiting:
                self._served_at[queue] = time.monotonic()
            if not is_drained:
                take_at = 0
            elif is_in_burst:
                continue  # it looks again in a moment
            elif (ready_at := self._store.messages.next_task_at(queue, began)) is not None:
                take_at = min(take_at, time.monotonic() + (ready_at - self._store.now()) / 1e6)
        self._take_at = take_at

    def _take_from(self, queue: str) -> bool:
        """Returns whether it has left no task that is ready."""
        size = max(self._room, self._batch.size())
        wanted = size + max(_SPREAD, size) * self._lost_a_race
        ready = list(islice(self._startable(queue, wanted), wanted))
        start = random.randint(0, max(len(ready) - size, 0))
        found = [Delivery(self, it, self._me.id, queue) for it in ready[start : start + size]]
        self._lost_a_race = False
        if len(found) > self._room and (taken := self._batch.suitable(found)):
            for lost in self._batch.fill(taken):
                self._note_loss(lost)
        else:
            taken = [it.open(self._store) for it in found[: self._room]]
            for verdict in self._admit(taken):
                delivery = verdict.delivery
                if isinstance(verdict, Runnable) and delivery.ready_at > self._store.now():
                    # Its row came early.
                    self._store.messages.release(delivery.message, delivery.ready_at)
                elif not (isinstance(verdict, Runnable) and self._busy_lanes.holds_back(delivery)):
                    self._accept(verdict)
        return len(taken) == len(ready) < wanted and not self._lost_a_race

    def _startable(self, queue: str, wanted: int) -> Iterator[Message]:
        if not self._busy_lanes.may_hold_back():
            return self._ready(queue, wanted)
        tasks = islice(self._ready(queue, most := wanted + MOST_PASSED), most)
        held_back = self._busy_lanes.holds_back
        return (it for it in tasks if not held_back(Delivery(self, it, self._me.id, queue)))

    def _ready(self, queue: str, wanted: int) -> Iterator[Message]:
        size, after = wanted + len(self._active) + 1, ""
        while page := self._store.messages.ready_tasks(queue, after, size):
            # After an outage or a step of the clock, all leases seem to have run out.
            stepped = self._store.clock_stepped_at + self._me.lease
            trusts_leases = time.monotonic() > max(self._distrust_leases_until, stepped)
            for message in page:
                is_new = message.key not in self._held and message.version not in self._refused
                if is_new and message.is_addressable and (trusts_leases or not message.owner):
                    yield message
            if len(page) < size:
                return
            if not page[-1].is_addressable:  # the next page may begin before it
                size *= 2
            after = page[-1].key

    def _admit(self, deliveries: list[Delivery]) -> list[Verdict]:
        # Another worker may have run one, which this node's journal cannot tell.
        answered = self._store.results.having_any([it.id for it in deliveries])
        return [self._judge(it, it.id in answered) for it in deliveries]

    def _judge(self, delivery: Delivery, is_answered: bool) -> Verdict:
        message = delivery.message
        # A cancel leaves the row alone while a worker has it. Each worker changes `ready_at`.
        if (message.attempts or message.ready_at) and self._store.rollouts.stopped(delivery.id):
            message.kill = True
        verdict = self._pipeline.admission.admit(delivery, is_answered)
        if isinstance(verdict, Runnable) and message.kill:
            reason = "it was cancelled" + " between two attempts" * bool(message.attempts)
            return Answered(delivery, delivery.result("cancelled", reason))
        if isinstance(verdict, Answered) and verdict.abandoned:
            # The result names the worker that had it, not the one that found it abandoned.
            result, runnable = verdict.result, verdict.runnable
            result.instance = self._store.instances.name_of(message.owner or "") or result.instance
            if runnable and runnable.handler.repeatable and not message.kill:
                result.status = "failed"
                result.error = f"its worker died in attempt {message.attempts}, the last"
        return verdict

    def _accept(self, verdict: Verdict) -> None:
        self._held[verdict.delivery.id] = verdict
        self._active[verdict.delivery.id] = verdict.delivery
        # Tasks have no order among them, so each has a lane of its own unless its handler has one.
        self._pipeline.enter(verdict, default_lane=f"task {verdict.delivery.id}")

    def claim(self, runnable: Runnable, now: int) -> bool:
        delivery = runnable.delivery
        if not delivery.message.owner:
            return self._pipeline.outbox.store_with_claim(delivery, self._me.lease)
        return self._is_reserved(delivery) or self._pipeline.claim(delivery, self._me.lease)

    def finish(self, answered: Answered) -> None:
        delivery, runnable = answered.delivery, answered.runnable
        del self._active[delivery.id]
        self._batch.note_finish()
        if self._is_reserved(delivery):
            delivery.message.attempts = 1
        if runnable and runnable.handler.repeatable and delivery in self._overtaken:
            self.forget(delivery, is_settled=False)  # the other worker answers it
            return
        if (pause := self._pause_before_retry(answered)) is None:
            # If the result of a repeatable one is lost with its worker, the task is only repeated.
            may_wait = bool(self._batch.waiting and runnable and runnable.handler.repeatable)
            self._pipeline.outbox.add(answered, may_wait)
        else:
            self._retries.append((answered, pause))
        self._pipeline.outbox.log(
            delivery, answered.result, queue=delivery.queue, retry=pause is not None
        )

    def _pause_before_retry(self, answered: Answered) -> float | None:
        """None if this result is final."""
        message, result, runnable = answered.delivery.message, answered.result, answered.runnable
        if not runnable or answered.abandoned or message.attempts >= runnable.handler.attempts:
            return None
        if result.status == "failed" and not result.started:
            # This worker cannot write its journal, and would fail the whole queue in no time.
            self._resting_until = max(self._resting_until, time.monotonic() + self._me.lease)
            self._batch.end()
            return 0
        if not runnable.handler.repeatable or result.status not in (
            "failed",
            "timeout",
            "interrupted",
        ):
            return None
        if result.status == "interrupted":
            return 0
        return backoff(message.attempts - 1, 1, _LONGEST_BACKOFF, jitter=0.5)

    def _retry(self, answered: Answered, pause: float) -> None:
        delivery = answered.delivery
        if self._store.rollouts.stopped(delivery.id):
            self._pipeline.outbox.add(answered)
        else:
            ready_at = self._store.now() + micros(pause)
            self.forget(delivery, self._store.messages.release(delivery.message, ready_at))
            self._take_at = 0

    def forget(self, delivery: Delivery, is_settled: bool) -> None:
        self._held.pop(delivery.id, None)
        self._active.pop(delivery.id, None)
        self._overtaken.discard(delivery)
        if not is_settled:
            self._note_loss(delivery.message)

    def _note_loss(self, message: Message) -> None:
        self._lost_a_race, self._take_at = True, 0
        # An agent that has lost its id fails every claim, and would try it again at once.
        self._refused.add(message.version)
