"""How long an agent that has been asked to stop goes on."""

import math
import time

from distrib.daemon.connection import Connection
from distrib.daemon.lanes import Lanes
from distrib.daemon.outbox import Outbox

#: After the drain, how long handlers get to die and their results to be stored.
_LAST_WORDS = 5


class Stopping:
    def __init__(self, lanes: Lanes, outbox: Outbox, connection: Connection) -> None:
        self._lanes = lanes
        self._outbox = outbox
        self._connection = connection
        self._kill_at = math.inf
        self.begun = False
        #: Whether it ends only to be started again.
        self.restarts = False

    def stop(self, drain: float) -> None:
        """The first lets running commands finish; the second ends them."""
        again = self.begun and not self.restarts
        self._kill_at = min(self._kill_at, time.monotonic() + (0 if again else drain))
        self.begun, self.restarts = True, False

    def restart(self) -> None:
        """Running commands get all the time they need: one of them may be the upgrade."""
        if not self.begun:
            self.begun = self.restarts = True

    def is_over(self) -> bool:
        if not self.begun:
            return False
        now = time.monotonic()
        if not self._lanes.busy:
            self._kill_at = min(self._kill_at, now + _LAST_WORDS)
        overdue = now - self._kill_at
        if overdue >= 0:
            self._lanes.abandon()
        if self._lanes.busy:
            return overdue > _LAST_WORDS
        # Results that the register will not take now are in the journal for the next agent.
        return not self._outbox.waiting or overdue > (
            0 if self._connection.problem else _LAST_WORDS
        )
