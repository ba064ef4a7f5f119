"""Lets a few threads work at a time, in the order in which they came."""

import threading
import time
from collections import deque


class Turns:
    """Unlike a semaphore, it does not let a busy thread overtake those that wait."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        #: A lock for each thread. The first `size` threads work, and the others wait on theirs.
        self._queue: deque[threading.Lock] = deque()
        self.succeeded_at = 0.0

    def wait(self, ticket: threading.Lock, patience: float) -> bool:
        """False once no thread has succeeded for `patience` seconds. Always call `leave` after."""
        with self._lock:
            self._queue.append(ticket)
            if len(self._queue) <= self._size:
                return True
            ticket.acquire()
        left = patience
        while not ticket.acquire(timeout=left):
            if (left := self.succeeded_at + patience - time.monotonic()) <= 0:
                return False
        return True

    def leave(self, ticket: threading.Lock) -> None:
        with self._lock:
            if ticket in self._queue:  # not if an interrupt came before `wait` had added it
                frees_a_turn = len(self._queue) > self._size > self._queue.index(ticket)
                self._queue.remove(ticket)
                if frees_a_turn:
                    self._queue[self._size - 1].release()
