"""The agent's hold on the register: its wake-ups, and when to try again after a failure."""

import random
import time
from collections.abc import Sequence
from contextlib import suppress

from distrib.errors import RegisterError
from distrib.logs import Logger
from distrib.registry.sql.store import SqlStore
from distrib.registry.store import Listener

LONGEST_BACKOFF = 8


class Connection:
    def __init__(self, store: SqlStore, log: Logger) -> None:
        self._store = store
        self._log = log
        self._listener: Listener | None = None
        self._topics: Sequence[str] = ()
        self._failures = 0
        self.retry_at = 0.0
        #: Why the register is away, while it is.
        self.problem: str | None = None

    @property
    def wakes(self) -> bool:
        return self._listener is not None

    def fileno(self) -> int | None:
        return self._listener.fileno() if self._listener else None

    def listen(self, topics: Sequence[str]) -> bool:
        """Returns whether it has begun anew, and so may have missed wake-ups."""
        if topics == self._topics:
            return False
        self.close()
        self._listener = self._store.listen(topics, shared=True)
        self._topics = topics
        return True

    def drain(self) -> list[bytes]:
        return self._listener.drain() if self._listener else []

    def succeeded(self) -> None:
        if self.problem:
            self._log.info("register is back")
        self._failures, self.problem = 0, None

    def failed(self, error: Exception) -> None:
        """Jitter keeps a fleet from returning all at once to a server that has just come up."""
        self.close()
        pause = random.uniform(0, min(0.1 * 2**self._failures, LONGEST_BACKOFF))
        self._failures = min(self._failures + 1, 10)
        self.retry_at = time.monotonic() + pause
        if str(error) != self.problem:
            self.problem = str(error)
            self._log.warning("register is away", error=self.problem)

    def close(self) -> None:
        if self._listener:
            with suppress(RegisterError, OSError):
                self._listener.close()
        self._listener, self._topics = None, ()
        self._store.close()
