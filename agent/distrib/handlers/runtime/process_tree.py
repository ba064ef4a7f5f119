"""Finds and ends every process that a run started, in any process group or session.

A daemon leaves its group and its parent, and may overwrite its environment, but it keeps its
resource limits. Linux does not enforce RLIMIT_LOCKS, so each run's children get a random value
there as their mark. Unlike a cgroup, this needs no privilege. `su` and `sudo` reset the limits, so
the session and the descendants of a marked process count too.

The guard runs this file as a script, with the marks to kill, so it imports none of distrib.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import Any, NamedTuple, Protocol

_RLIMIT_LOCKS = 10
_TICK = 0.05
_LONGEST_TURN = 1.0
_turns = threading.Condition(_lock := threading.Lock())
_turn_ends = 0.0
_own_limit = resource.getrlimit(_RLIMIT_LOCKS) if sys.platform == "linux" else None


class Marking:
    """A child that is started in this block inherits the mark. With None, it inherits no mark.

    The limit is set on the agent, because setting it on a running child would miss that child's
    first children. All threads share the limit, so they take turns.
    """

    def __init__(self, mark: int | None) -> None:
        self._mark = mark

    def __enter__(self) -> None:
        global _turn_ends
        with _lock:
            # A thread that overruns its turn has already forked, and its child hangs before exec,
            # as on a dead NFS mount. It no longer needs the limit.
            while (left := _turn_ends - time.monotonic()) > 0:
                _turns.wait(left)
            self._ends = _turn_ends = time.monotonic() + _LONGEST_TURN
            _set_mark(self._mark)

    def __exit__(self, *_: object) -> None:
        global _turn_ends
        with _lock:
            if _turn_ends == self._ends:
                _turn_ends = 0
                _set_mark(None)
                _turns.notify()


def start_helper(argv: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Starts a process that belongs to the agent, so that ending a run does not end it."""
    streams = {"stdin": PIPE, "stdout": DEVNULL, "stderr": DEVNULL}
    options = {**streams, "cwd": "/", "env": {}, "start_new_session": True, **options}
    with Marking(None):
        return subprocess.Popen(argv, **options)


def _set_mark(mark: int | None) -> None:
    if _own_limit:
        with suppress(ValueError):  # somebody has lowered the hard limit
            resource.setrlimit(_RLIMIT_LOCKS, (mark or _own_limit[0], _own_limit[1]))


class _Process(NamedTuple):
    pid: int
    started: int  # tells it from a later process with the same pid
    parent: int
    group: int
    session: int


class Remote(Protocol):
    """Processes in another user's unit, which we can neither see nor signal ourselves."""

    def is_alive(self) -> bool: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


class ProcessTree:
    """The processes of one run, over all its steps."""

    def __init__(self) -> None:
        self.mark = 1 << 62 | int.from_bytes(os.urandom(7))
        #: Also that of a worker while it serves the run, since it was started with its own.
        self.marks = {self.mark}
        #: True from the start of the first child until `kill`.
        self.exists = False
        self.remote: set[Remote] = set()
        self._seen: set[tuple[int, int]] = set()

    def terminate(self, leader: int | None = None) -> None:
        """Sends TERM to all. `leader` is the running child, which leads a session."""
        for remote in self.remote:
            remote.terminate()
        others = [it.pid for it in self._members(leader) if it.group != leader]
        for target in others if leader is None else [-leader, *others]:
            _send(target, signal.SIGTERM)
            _send(target, signal.SIGCONT)

    def wait(self, until: Callable[[], float]) -> None:
        """Blocks until all have ended, or until that monotonic time, which a cancel may move."""
        while (left := until() - time.monotonic()) > 0 and (
            any(it.is_alive() for it in self.remote) or self._members(None)
        ):
            time.sleep(min(left, _TICK))

    def end(self, kill_at: Callable[[], float]) -> None:
        """Ends what a run that was stopped has left in the background."""
        if self.exists:
            self.terminate()
            self.wait(kill_at)
            self.kill()

    def kill(self, leader: int | None = None) -> None:
        self.exists = False
        while self.remote:
            self.remote.pop().kill()
        members, tried = self._members(leader), set[int]()
        if leader is not None:
            _send(-leader, signal.SIGKILL)
        while fresh := {it.pid for it in members} - tried:
            tried |= fresh
            if not sum(_send(pid, signal.SIGKILL) for pid in fresh):
                break
            members = self._members(leader)  # one may have forked meanwhile

    def _members(self, leader: int | None) -> list[_Process]:
        members, children = [], dict[int, list[_Process]]()
        for it in _processes():
            is_known = it.session == leader or (it.pid, it.started) in self._seen
            if is_known or self._is_marked(it.pid):
                members.append(it)
            else:
                children.setdefault(it.parent, []).append(it)
        for member in members:  # also visits those that it appends
            members += children.pop(member.pid, ())
        self._seen.update((it.pid, it.started) for it in members)
        return members

    def _is_marked(self, pid: int) -> bool:
        limits = _read(pid, "limits")
        return any(b" %d " % mark in limits for mark in self.marks)


def _processes() -> Iterator[_Process]:
    """All but this one and the zombies."""
    names = []
    with suppress(OSError):  # without /proc, only the process group is signalled
        names = os.listdir("/proc")
    for name in names:
        if name.isdecimal() and (pid := int(name)) != os.getpid():
            fields = _read(pid, "stat").rpartition(b")")[2].split()
            if fields and (fields[0] != b"Z" or int(fields[17]) > 1):  # a zombie's threads may live
                yield _Process(pid, int(fields[19]), *map(int, fields[1:4]))


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""


def _send(target: int, number: int) -> bool:
    """False if we have no permission to signal it."""
    try:
        with suppress(ProcessLookupError):
            os.kill(target, number)
    except PermissionError:
        return False
    return True


if __name__ == "__main__":
    orphans = ProcessTree()
    orphans.marks = set(map(int, sys.argv[1:]))
    orphans.kill()
