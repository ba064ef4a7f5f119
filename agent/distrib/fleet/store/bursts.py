"""Saves wake-ups while a sender sends many commands in quick succession.

A notice tells agents to read their inboxes, or a queue, once `BURST_WINDOW` has passed. It covers
all that the sender commits until then, and agents answer those commands in one batch.
"""

import time
from contextlib import suppress

from distrib.errors import RegisterError
from distrib.fleet.model.commands import BURST_HINT, BURST_WINDOW, TASK_HINT, TASKS_HINT
from distrib.fleet.store import topics
from distrib.registry.sql.store import SqlStore
from distrib.registry.sql.wakeups import Wake

#: About how long a commit takes. One that starts this close to the window's end is not covered.
_MARGIN = 0.005
_STREAK = 3
_SILENCE = Wake(())


class Bursts:
    def __init__(self, store: SqlStore) -> None:
        self._store = store
        self._streak = 0
        self._last_sent = 0.0
        #: By topic, when the window of its last notice ends.
        self._covered_until: dict[str, float] = {}

    def interrupt(self) -> None:
        """The sender waits for answers, so it is in no burst."""
        self._streak = 0

    def choose(self, wake: Wake) -> Wake:
        """What to send in the place of `wake`. Tell `sent` once it has been committed."""
        now = time.monotonic()
        self._streak = self._streak + 1 if now - self._last_sent < BURST_WINDOW else 0
        if self._streak < _STREAK:
            self._covered_until.clear()
        elif wake.hint == TASK_HINT or wake.topics == [topics.COMMANDS]:
            if now + _MARGIN < self._covered_until.get(wake.topics[0], 0):
                return _SILENCE
            return Wake(wake.topics, TASKS_HINT if wake.hint == TASK_HINT else BURST_HINT)
        return wake

    def sent(self, wake: Wake, chosen: Wake, began: float) -> None:
        """`began` is from before its transaction."""
        self._last_sent = now = time.monotonic()
        if chosen is _SILENCE:
            if now > self._covered_until.get(wake.topics[0], 0):
                with suppress(RegisterError):  # it is stored, and a poll finds it
                    self._store.wake(wake.topics, TASK_HINT if wake.hint == TASK_HINT else b"")
        elif chosen is not wake:
            self._covered_until[wake.topics[0]] = began + BURST_WINDOW
