"""The agent's side of the memory file. It never shrinks one: a damaged file is replaced."""

import fcntl
import os
import secrets
import stat
import threading
from array import array
from collections.abc import Iterable
from pathlib import Path

from distrib.cache import layout
from distrib.cache.layout import (
    CLEARED,
    DATED,
    EVERYTHING,
    EVERYTHING_AT,
    FILE_ID,
    FORMAT,
    LEASE_END,
    LEASE_START,
    MAGIC,
    SEQUENCE,
    UNTOUCHED,
    Slots,
)
from distrib.cache.mapping import map_words
from distrib.common.files import publish_file
from distrib.common.grammar import Tags
from distrib.errors import ConfigError


class Writer:
    """Thread-safe. `purge` and `grant` open or repair the file, or raise ConfigError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: From then on, no process trusts a file that was at the path before this one.
        self.seen_at = 0.0
        self._lock = threading.Lock()
        self._lock_fd: int | None = None
        self._words: memoryview | None = None
        self._inode = (0, 0)
        self._sequence = 0

    def purge(self, tags: Tags = (), urls: Tags = (), is_join: bool = False) -> None:
        """With neither tags nor URLs, it purges everything."""
        slots = {EVERYTHING} if is_join else layout.purged_slots(tags, urls)
        with self._lock:
            self._advance(self._intact_words(), slots)

    def grant(self, start: float, end: float) -> None:
        with self._lock:
            words = self._intact_words()
            words[LEASE_START], words[LEASE_END] = int(start * 1e6), int(end * 1e6)

    def end_lease(self, allow_stale: bool) -> None:
        """Without `allow_stale`, not even a cache with `stale_for` goes on serving."""
        with self._lock:
            if words := self._words:
                ended = min(words[LEASE_END], int(layout.now() * 1e6))
                words[LEASE_END] = ended if allow_stale else 0
                self._advance(words, [] if allow_stale else [EVERYTHING])

    def close(self) -> None:
        with self._lock:
            self._release()

    def __del__(self) -> None:
        if self._lock_fd is not None:  # no unlocking: in a fork, that would take the parent's lock
            os.close(self._lock_fd)

    def _release(self) -> None:
        if self._lock_fd is not None:
            # Closing is not enough: a child that has not reached its exec has a copy.
            fcntl.flock(self._lock_fd, fcntl.LOCK_UN)
            os.close(self._lock_fd)
        self._words = self._lock_fd = None

    def _advance(self, words: memoryview, slots: Iterable[Slots]) -> None:
        self._sequence = max(self._sequence + 1, _nanoseconds())
        for first, second, third in slots:
            words[first] = words[second] = words[third] = self._sequence
        words[DATED] = self._sequence
        os.sched_yield()  # Python has no memory barrier; this keeps the two writes well apart
        words[SEQUENCE] = self._sequence

    def _intact_words(self) -> memoryview:
        if words := self._words:
            if self._is_at_path() and (words[FORMAT], words[SEQUENCE]) == (MAGIC, self._sequence):
                return words
            if words[FORMAT] == MAGIC:  # some process may still have it under another name
                words[LEASE_END] = 0
                self._advance(words, [EVERYTHING])
        try:
            return self._open(may_reuse=words is None)
        except OSError as error:
            self._release()
            if isinstance(error, BlockingIOError):
                problem = f"another agent is using {self.path}: give each its own memory file"
            else:
                problem = f"cannot write {self.path}: {error.strerror}"
            raise ConfigError(problem) from None

    def _is_at_path(self) -> bool:
        try:
            found = os.stat(self.path)
        except OSError:
            return False
        return (found.st_dev, found.st_ino) == self._inode and found.st_size == layout.SIZE

    def _open(self, may_reuse: bool) -> memoryview:
        self._release()
        if problem := refusal(self.path):
            raise ConfigError(problem)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Not a lock on the file itself, which any reader could take.
        self._lock_fd = os.open(f"{self.path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_intact = may_reuse and _is_reusable(self.path)
        has_lost_purges = not is_intact and (not may_reuse or self.path.exists())
        if not is_intact:
            _create(self.path)
        with open(self.path, "r+b", buffering=0) as file:
            found, words = os.fstat(file.fileno()), map_words(file.fileno(), writable=True)
        self._words, self._inode = words, (found.st_dev, found.st_ino)
        self._sequence, self.seen_at = words[SEQUENCE], layout.now() + layout.RECHECK
        # Purges may have passed while nobody wrote to it.
        self._advance(words, [EVERYTHING, CLEARED] if has_lost_purges else [EVERYTHING])
        return words


def refusal(path: Path) -> str | None:
    """Why what is at the path must not be replaced. The remains of a memory file may be."""
    try:
        found = path.lstat()
        if stat.S_ISREG(found.st_mode):
            with path.open("rb") as file:
                head = file.read(len(layout.SIGNATURE) - 1)  # of any version
            if layout.SIGNATURE.startswith(head.rstrip(b"\0")) and found.st_size <= layout.SIZE:
                return None
    except FileNotFoundError:
        return None
    except OSError as error:
        return f"cannot read {path}: {error.strerror}"
    return f"{path} is not a memory file: remove it, or name another path"


def _is_reusable(path: Path) -> bool:
    """Reuse keeps the file working for a container that has mounted it alone."""
    try:
        found, content = path.stat(), path.read_bytes()
    except FileNotFoundError:
        return False
    if (found.st_uid, len(content)) != (os.geteuid(), layout.SIZE):
        return False
    words = memoryview(content).cast("Q")
    slots = [*words[EVERYTHING_AT:], words[SEQUENCE]]
    # A number in the future is from before a reboot.
    return words[FORMAT] == MAGIC and min(slots) > 0 and max(slots) < _nanoseconds()


def _nanoseconds() -> int:
    return int(layout.now() * 1e9)


def _create(path: Path) -> None:
    words = array("Q", [UNTOUCHED]) * layout.WORDS
    words[FORMAT], words[FILE_ID], words[LEASE_END] = MAGIC, secrets.randbits(64), 0
    publish_file(path, words.tobytes())
