"""How other threads and signals reach the agent's main thread."""

import os
import select
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

Event = Callable[[], object]


class EventQueue:
    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self.writer, False)
        self._poller = select.poll()
        self._watched: dict[int, Event] = {}
        self.watch(self._reader, partial(os.read, self._reader, 4096))

    def post(self, event: Event) -> None:
        """From any thread or signal handler. An event must not use the register."""
        self._events.append(event)
        with suppress(BlockingIOError):  # a full pipe wakes the reader just as well
            os.write(self.writer, b"\0")

    def watch(self, descriptor: int, event: Event) -> None:
        """From the main thread. `wait` runs the event whenever the descriptor is readable."""
        self._watched[descriptor] = event
        self._poller.register(descriptor, select.POLLIN)

    def unwatch(self, descriptor: int) -> None:
        del self._watched[descriptor]
        self._poller.unregister(descriptor)

    def wait(self, timeout: float) -> bool:
        """Until there are events, and runs them. False if it timed out."""
        ready = self._poller.poll(timeout * 1000 if timeout > 0 else 0)
        for descriptor, _ in ready:
            if event := self._watched.get(descriptor):  # an earlier one may have unwatched it
                event()
        woken = bool(ready or self._events)
        while self._events:
            self._events.popleft()()
        return woken
