"""Takes tasks from this node's work queues, and keeps the leases of those that it runs."""

import math
import random
import time
from collections.abc import Callable, Iterator
from itertools import islice

from distrib.daemon.admission import Admission
from distrib.daemon.connection import LONGEST_BACKOFF
from distrib.daemon.delivery import Delivery
from distrib.daemon.lanes import Lanes
from distrib.daemon.membership import Membership
from distrib.fleet import topics
from distrib.fleet.commands import TASK_HINT
from distrib.fleet.instances import owner_name
from distrib.registry.sql.store import SqlStore
from distrib.registry.store import Message

#: After losing a race, a worker picks among this many, so that workers fall out of step.
_SPREAD = 16
#: Claimed tasks are at the head of their queue.
_HEAD = 2000


class Queues:
    def __init__(
        self,
        store: SqlStore,
        membership: Membership,
        admission: Admission,
        lanes: Lanes,
        done: Callable[[Delivery], None],
    ) -> None:
        self._store = store
        self._me = membership
        self._admission = admission
        self._lanes = lanes
        self._done = done
        self._held: dict[str, Delivery] = {}
        self._lost_a_race = self._has_recalled = self._kills_due = False
        self._was_away = False
        #: The versions of the messages whose claim has failed since the last heartbeat.
        self._refused: set[int | None] = set()
        self._turns = 0
        self._take_at = self._resting_until = 0.0
        self._patient_until = time.monotonic() + membership.lease

    @property
    def topics(self) -> list[str]:
        return [topics.queue(name) for name in self._me.policy.config.instance.queues]

    @property
    def _room(self) -> int:
        return self._me.policy.config.instance.concurrency - len(self._held)

    @property
    def take_at(self) -> float:
        """When to look for tasks next, by the monotonic clock."""
        return max(self._take_at, self._resting_until) if self._room > 0 else math.inf

    def expect_tasks(self) -> None:
        self._take_at = 0

    def expect_kill(self) -> None:
        self._kills_due = True

    def after_outage(self) -> None:
        """No worker could renew its leases meanwhile, so give all the time to come back."""
        self._was_away = True

    def _end_killed(self) -> None:
        for delivery in self._claimed():
            if message := self._store.get(delivery.message.topic, delivery.id, most_bytes=0):
                delivery.message.kill |= message.kill
        self._lanes.end_killed()
        self._kills_due = False

    def take(self) -> None:
        if self._kills_due:
            self._end_killed()
        if self.take_at > time.monotonic():
            return
        queues, take_at = self.topics, math.inf
        if not self._has_recalled:
            self._recall(queues)
        self._turns += 1  # so that a long queue starves no other
        for number in range(len(queues)):
            topic = queues[(self._turns + number) % len(queues)]
            began = self._store.now()  # a task may become ready between the two reads
            self._take_from(topic)
            if self._room <= 0:
                return
            if (ready_at := self._store.next_ready(topic, began)) is not None:
                take_at = min(take_at, time.monotonic() + (ready_at - self._store.now()) / 1e6)
        self._take_at = take_at

    def _take_from(self, topic: str) -> None:
        wanted = self._room + _SPREAD * self._lost_a_race
        found = list(islice(self._ready(topic, wanted), wanted))
        if self._lost_a_race:
            random.shuffle(found)
        self._lost_a_race = False
        for message in found[: self._room]:
            delivery = self._delivery(message)
            self._admission.admit(delivery, "queue")
            if not delivery.result and (ready_at := delivery.ready_at) > self._store.now():
                # Its row has been changed to come early.
                self._store.release(message, ready_at, TASK_HINT)
            else:
                self._accept(delivery)

    def _ready(self, topic: str, wanted: int) -> Iterator[Message]:
        size, after = wanted + len(self._held) + 1, ""
        while page := self._store.read(topic, after=after, limit=size):
            for message in page:
                may_take = not message.owner or time.monotonic() > self._patient_until
                if (
                    may_take
                    and message.is_addressable
                    and message.key not in self._held
                    and message.version not in self._refused
                ):
                    yield message
            if len(page) < size:
                return
            if not page[-1].is_addressable:  # the next page may begin before it
                size *= 2
            after = page[-1].key

    def _recall(self, queues: list[str]) -> None:
        """Tell what became of the last agent's tasks, before another worker has to guess."""
        me = self._me
        for topic in queues:
            for message in self._store.scan(topic, limit=_HEAD, most_bytes=0):
                if message.owner and owner_name(message.owner) == owner_name(me.incarnation):
                    delivery = self._delivery(message)
                    if message.key not in self._held and self._admission.recall(delivery):
                        self._accept(delivery)
        self._has_recalled = True

    def _delivery(self, message: Message) -> Delivery:
        queue = topics.last_part(message.topic)
        return Delivery(message, self._me.id, time.monotonic(), queue=queue)

    def _accept(self, delivery: Delivery) -> None:
        self._held[delivery.id] = delivery
        self._done(delivery) if delivery.result else self._lanes.add(delivery)

    def _claimed(self) -> list[Delivery]:
        return [it for it in self._held.values() if it.message.owner == self._me.incarnation]

    def renew(self) -> None:
        """On each heartbeat, also while the agent drains."""
        if self._was_away:  # counted from the register's return, not from the last failure
            self._patient_until = time.monotonic() + self._me.lease + LONGEST_BACKOFF
            self._was_away = False
        for delivery in self._claimed():
            if not self._lanes.claim(delivery, fenced=False) and delivery.handler:
                # Another worker has it now. One that is not repeatable is best left to finish.
                delivery.overtaken = True
                delivery.message.kill |= delivery.handler.repeatable
        self._end_killed()
        self._refused.clear()
        self._take_at = 0

    def forget(self, delivery: Delivery) -> None:
        self._held.pop(delivery.id, None)
        if not delivery.result:
            self._lost_a_race = True
            # An agent that has lost its id fails every claim, and would try it again at once.
            self._refused.add(delivery.message.version)
        elif delivery.retry_in is not None and not delivery.result.started:
            # It cannot write its journal, and would fail the whole queue in no time.
            self._resting_until = time.monotonic() + self._me.lease
        self._take_at = 0

    def drop_waiting(self) -> None:
        for delivery in list(self._held.values()):
            if self._lanes.withdraw(delivery):
                del self._held[delivery.id]
        self._take_at = 0
