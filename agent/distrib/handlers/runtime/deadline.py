"""When a run must stop: at its timeout, or when it is cancelled."""

import math
import os
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from distrib.common.durations import format_duration
from distrib.handlers.outcome import Outcome

GRACE = 5.0
_NOTHING = Outcome()


class Deadline:
    """A run is asked to stop at `stop_at` and forced to at `kill_at`, both monotonic times."""

    def __init__(self, timeout: float) -> None:
        self.stop_at = self.kill_at = math.inf
        self._timeout = timeout
        self._cancelled = False
        self._lock = threading.Lock()
        #: Made for the first thread that waits. Most runs have none.
        self._changed: threading.Condition | None = None
        self._alarms: dict[int, int] = {}

    def start(self) -> None:
        with self._lock:
            self._advance(time.monotonic() + self._timeout, GRACE)

    def cancel(self, grace: float) -> None:
        with self._lock:
            self._cancelled = self._cancelled or not self.has_passed()
            self._advance(time.monotonic(), grace)

    def _advance(self, stop_at: float, grace: float) -> None:
        if stop_at + grace >= self.kill_at and stop_at >= self.stop_at:
            return
        self.kill_at = min(self.kill_at, stop_at + grace)
        self.stop_at = min(self.stop_at, stop_at)
        if self._changed:
            self._changed.notify_all()
        for alarm in self._alarms.values():
            os.write(alarm, b"!")

    def has_passed(self) -> bool:
        return time.monotonic() >= self.stop_at

    def verdict(self, so_far: Outcome = _NOTHING, remark: str = "") -> Outcome:
        """The outcome of a run that was stopped. It keeps the output and exit code of `so_far`."""
        if self._cancelled:
            return replace(
                so_far, status="cancelled", error=f"cancelled before it finished{remark}"
            )
        error = f"timed out after {format_duration(self._timeout)}{remark}"
        return replace(so_far, status="timeout", error=error)

    def wait(self, until: Callable[[], float], done: Callable[[], object] = lambda: False) -> None:
        """Blocks until the time `until()` or until `done()`; a cancel or `notify` checks both."""
        with self._lock:
            self._changed = self._changed or threading.Condition(self._lock)
            while not done() and (left := until() - time.monotonic()) > 0:
                self._changed.wait(min(left, threading.TIMEOUT_MAX))

    def notify(self) -> None:
        with self._lock:
            if self._changed:
                self._changed.notify_all()

    def open_alarm(self) -> int:
        """A descriptor that turns readable when `stop_at` or `kill_at` changes."""
        reader, writer = os.pipe()
        with self._lock:
            self._alarms[reader] = writer
        return reader

    def close_alarm(self, reader: int) -> None:
        with self._lock:
            os.close(self._alarms.pop(reader))
        os.close(reader)
