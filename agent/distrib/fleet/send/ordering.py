"""When a command counts as sent: after every earlier one, even if the clock has been set back."""

import math
import time

from distrib.fleet.store import FleetStore
from distrib.registry.messages.keys import next_moment

#: For tasks, a check is good for this many seconds, unless the clock moves by more than the drift.
#: A step forward counts too: it may be taken back, and leave what was sent ahead of the clock.
_TRUSTED = 1
_DRIFT = 0.01


class SendTimes:
    def __init__(self, store: FleetStore) -> None:
        self._store = store
        #: When no record lay ahead of the register's clock: by that clock, and by the monotonic.
        self._checked = 0, -math.inf

    def next(self, is_task: bool) -> int:
        """A broadcast is always checked: another sender may not have seen a step yet."""
        now, local = self._store.now(), time.monotonic()
        checked, checked_local = self._checked
        elapsed = local - checked_local
        if is_task and elapsed < _TRUSTED and abs((now - checked) / 1e6 - elapsed) < _DRIFT:
            return next_moment(self._store.clock_name, now)
        newest = self._store.broadcasts.last_sent_since(now)
        if newest < now:
            self._checked = now, local
        return next_moment(self._store.clock_name, max(now, newest + 1))
