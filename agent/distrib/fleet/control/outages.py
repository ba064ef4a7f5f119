"""Time during which the register was away, or that its clock skipped, is no node's silence.

Both show in the same way: no node at all has a recent heartbeat. The first agent to come back
moves every registration past the gap, before its own heartbeat hides it. Until one has, a sender
gives the agents time to return.
"""

import time
from collections.abc import Sequence

from distrib.common.durations import micros
from distrib.fleet.model.instances import MISSED_HEARTBEATS, Instance
from distrib.fleet.store import FleetStore
from distrib.fleet.store.leases import HOUSEKEEPING

#: In heartbeats: a longer pause between two of them is a gap.
GAP = 1.5
_LONGEST_DOUBT = 60
_TRIES = 10


def close_gap(store: FleetStore, heartbeat: float, ttl: float, was_running: bool) -> int:
    """Gives all nodes the time of a gap, if there is one, and returns when it last found none.

    An agent that has only just started cannot tell an outage from a fleet that was dead. So it
    only puts off the others' expiry, to at most `ttl` from now, and leaves them looking silent.
    Several that start at once may each do so.
    """
    within, extended_at = micros(GAP * heartbeat), 0
    # It looks again after each write, which may have failed, or have waited out another gap.
    for _ in range(_TRIES):
        # Read first, and changed by the shift, so that only one agent shifts.
        lease = store.leases.get(HOUSEKEEPING)
        heard, now = store.instances.last_heard(), store.now()
        gap = now - max(heard, min(extended_at, now))
        if not heard or abs(gap) <= within:
            break
        # Some of it counts, or no node would ever be late beside an agent that is always slow.
        shift = gap - micros(heartbeat / 2)
        if gap > 0 and not was_running:
            store.instances.extend(heard, shift, now + micros(ttl))
            extended_at = now
        elif lease:
            store.instances.shift(lease, shift, within)
        else:  # the gap began before the fleet's first agent had done any housekeeping
            store.leases.create(HOUSEKEEPING)
    return now


class Doubt:
    """For a sender that is about to give up on silent nodes."""

    def __init__(self, store: FleetStore) -> None:
        self._store = store
        self._heard = self._since = 0.0

    def holds(self, names: Sequence[str]) -> bool:
        """Whether one of them is live after all, or fell silent only when all nodes did."""
        if not names:
            return False
        heard = self._store.instances.last_heard()
        if heard != self._heard:
            self._heard, self._since = heard, time.monotonic()
        instances = self._store.instances.find(names).values()
        return any(it.state == "live" or self._may_return(it, heard) for it in instances)

    def _may_return(self, instance: Instance, heard: int) -> bool:
        registration = instance.registration
        heartbeat = registration.heartbeat
        return (
            not (registration.stopped or registration.left)
            and abs(self._store.now() - heard) > GAP * heartbeat * 1e6
            and heard - instance.message.touched_at <= MISSED_HEARTBEATS * heartbeat * 1e6
            # An agent tries again within a heartbeat, and then needs a moment to connect.
            and time.monotonic() - self._since < min(heartbeat + 1, _LONGEST_DOUBT)
        )
