"""Repeats purges a little later, for the responses that were in flight during them."""

import threading
import time
from collections import deque
from collections.abc import Callable

from distrib.fleet.model.scopes import Scope, merge
from distrib.handlers import Host

#: A repeat may be this late, so that one serves many purges.
_SLACK = 0.2


class Repeater:
    """Neither a reload nor the agent's exit cancels a repeat. `purge` must not raise."""

    def __init__(self, purge: Callable[[Scope], None], delay: float) -> None:
        self._purge = purge
        self._delay = delay
        self._lock = threading.Lock()
        self._waiting = deque[tuple[float, Scope]]()
        self._is_working = False

    def add(self, scope: Scope, host: Host) -> None:
        with self._lock:
            self._waiting.append((time.monotonic() + self._delay, scope))
            if not self._is_working:
                host.finish_later(self._work)
                self._is_working = True

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._is_working = False
                    return
            time.sleep(max(0, self._waiting[0][0] + _SLACK - time.monotonic()))
            due = []
            while self._waiting and self._waiting[0][0] <= time.monotonic():
                due.append(self._waiting.popleft()[1])
            self._purge(merge(due))
