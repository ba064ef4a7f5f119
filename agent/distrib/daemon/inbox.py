"""Reads this node's inbox, and keeps track of each message until it is answered."""

import math
import time
from collections import Counter
from collections.abc import Callable

from distrib.daemon.admission import Admission
from distrib.daemon.delivery import Delivery
from distrib.daemon.lanes import Lanes
from distrib.daemon.membership import Membership
from distrib.errors import UsageError
from distrib.fleet import commands
from distrib.fleet.bursts import BURST_HINT, WINDOW
from distrib.registry.sql.store import SqlStore
from distrib.registry.store import Message

_MOST_HELD = 10_000
#: The loop gets a turn after this long: admitting a backlog takes time.
_TURN = 0.5
#: A lane that holds this much of large commands leaves its later ones in the register.
#: Decoded, they can take twenty times as much.
_LANE_BYTES = 1024 * 1024


class Inbox:
    def __init__(
        self,
        store: SqlStore,
        membership: Membership,
        admission: Admission,
        lanes: Lanes,
        done: Callable[[Delivery], None],
    ) -> None:
        self._store = store
        self._membership = membership
        self._admission = admission
        self._lanes = lanes
        self._done = done
        self._held: dict[str, Delivery] = {}
        #: The lanes of the messages that were left for later, by key and version.
        self._postponed: dict[tuple[str, int | None], str] = {}
        self._rested_at = self._burst_ends = 0.0
        #: When to read next, by the monotonic clock.
        self.read_at = 0.0
        #: Whether the last read took in all that is due.
        self.is_complete = False

    def expect_mail(self) -> None:
        self.read_at = min(self.read_at, self._rested_at if self._held else 0)

    def read(self) -> None:
        """All of it, each time: ids commit out of order, so a cursor would skip some."""
        began = time.monotonic()
        messages = self._store.scan(
            self._membership.inbox, limit=_MOST_HELD, most_bytes=commands.INLINE_BYTES
        )
        seen = time.monotonic()
        # Reading a long backlog again for each new command would leave no time to run it.
        self._rested_at = seen + min(len(messages) * 0.0001, 1)
        present = {message.key: message for message in messages}
        self._end_killed(present)
        self._drop_changed(present, began)
        read_at = seen + 1 if len(messages) == _MOST_HELD else math.inf
        bulk: Counter[str | None] = Counter()
        for held in self._held.values():
            bulk[_lane_of(held)] += held.bulk
        known, self._postponed = self._postponed, {}
        for message in messages:
            if message.key in self._held or not message.is_addressable:
                continue
            lane = known.get(place := (message.key, message.version))
            if lane is not None and bulk[lane] >= _LANE_BYTES:
                self._postponed[place] = lane
                continue
            if time.monotonic() - seen > _TURN or bulk[None] >= _LANE_BYTES:
                read_at = 0
                break
            delivery = Delivery(message, self._membership.id, began)
            if (early := self._early_by(delivery)) <= 0:
                self._admission.admit(delivery, "broadcast")
                early = 0 if delivery.result else self._early_by(delivery)
            if early > 0:
                read_at = min(read_at, time.monotonic() + early)
            elif (lane := _lane_of(delivery)) is not None and bulk[lane] >= _LANE_BYTES:
                self._postponed[place] = lane
            else:
                bulk[lane] += delivery.bulk
                self.accept(delivery)
        self.read_at = min(read_at, self._burst_ends) if began < self._burst_ends else read_at
        self.is_complete = read_at > 0 and len(messages) < _MOST_HELD and not self._postponed

    def look_for_kills(self) -> None:
        """For an agent that drains, and so reads nothing new."""
        messages = self._store.scan(self._membership.inbox, limit=_MOST_HELD, most_bytes=0)
        self._end_killed({message.key: message for message in messages})

    def _end_killed(self, present: dict[str, Message]) -> None:
        for delivery in self._lanes.running():
            if self.has(delivery) and delivery.id in present:
                delivery.message.kill = present[delivery.id].kill
        self._lanes.end_killed()

    def _early_by(self, delivery: Delivery) -> float:
        return (delivery.ready_at - self._store.now()) / 1e6

    def _drop_changed(self, present: dict[str, Message], seen: float) -> None:
        """A message that waits in a lane may since have been cancelled, or sent anew."""
        for delivery in list(self._lanes.waiting()):
            message = present.get(delivery.id)
            if message and message.version == delivery.message.version:
                delivery.seen = seen
            elif message and self.has(delivery) and message.owner == self._membership.incarnation:
                # Its claim went through unheard. Read anew, it would lose its place in the lane.
                delivery.message = message
            elif self.has(delivery):
                self._lanes.withdraw(delivery)
                self.forget(delivery)

    def take_hint(self, hint: bytes) -> None:
        """A ping rides in its wake-up. It is answered only if the inbox really holds it."""
        if hint == BURST_HINT:
            self._burst_ends = time.monotonic() + WINDOW
            self.read_at = min(self.read_at, max(self._burst_ends, self._rested_at))
        elif (delivery := self._ping_in(hint)) is None:
            self.expect_mail()
        elif delivery.id not in self._held:
            self.accept(delivery)

    def _ping_in(self, hint: bytes) -> Delivery | None:
        ping = self._membership.policy.handlers["ping"]
        if not hint or ping.signed or not ping.repeatable or ping.lane != "ping":
            return None
        try:
            envelope = commands.unseal(hint)
            if isinstance(envelope, str):
                return None
            command = commands.read_command(envelope)
            me = self._membership
            if command.handler != "ping" or command.args or not command.selector.selects(me.id, me):
                return None
        except UsageError:
            return None
        message = Message(me.inbox, command.id, hint)
        return Delivery(message, me.id, time.monotonic(), "ping", command, ping)

    def accept(self, delivery: Delivery) -> None:
        self._held[delivery.id] = delivery
        if delivery.result:
            self._done(delivery)
        else:
            self._lanes.add(delivery)

    def forget(self, delivery: Delivery) -> None:
        if self.has(delivery):
            del self._held[delivery.id]
            if delivery.bulk and self._postponed:
                self.read_at = min(self.read_at, self._rested_at)

    def holds(self, handler: str) -> bool:
        """Whether a command for this handler waits, runs, or has a result that is not stored."""
        return any(delivery.name == handler for delivery in self._held.values())

    def has(self, delivery: Delivery) -> bool:
        return self._held.get(delivery.id) is delivery

    def drop_waiting(self) -> None:
        """So that they are read, and admitted, again."""
        for delivery in list(self._lanes.waiting()):
            if self.has(delivery):
                self._lanes.withdraw(delivery)
                self.forget(delivery)
        self.read_at, self.is_complete, self._postponed = 0, False, {}


def _lane_of(delivery: Delivery) -> str | None:
    """None for one that is answered, and only waits for its result to be stored."""
    return None if delivery.result or not delivery.handler else delivery.handler.lane or ""
