"""Runs a child in a session of its own, and reads its output until it exits."""

import fcntl
import os
import select
import signal
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Literal

from distrib.handlers.outcome import Outcome, Output
from distrib.handlers.runtime import units
from distrib.handlers.runtime.context import Context
from distrib.handlers.runtime.deadline import Deadline
from distrib.handlers.runtime.process_tree import Marking, ProcessTree, start_helper
from distrib.handlers.runtime.remote import RemoteProcess

_CHUNK = 64 * 1024
#: Seconds between looks at the deadline, which a cancel may move, and with no pidfd at the child.
_TICK, _TICK_WITHOUT_PIDFD = 0.1, 0.01


class CannotStart(Exception):
    """Why a child could not be started."""


class Child:
    """If the agent dies before `close`, the guard or its user's unit kills it and its children."""

    def __init__(
        self,
        context: Context,
        mark: int,
        argv: Sequence[str],
        env: Mapping[str, str],
        stdin: IO[bytes] | None,
        pass_fds: Sequence[int],
    ) -> None:
        """Raises CannotStart."""
        self._guard, self._mark = context.host.guard, mark
        self.process: subprocess.Popen[bytes] | RemoteProcess
        self._pidfd: int | None
        #: Its pid, if it is the agent's own child.
        self._leader: int | None = None
        self._remote: set[RemoteProcess] = set()
        if unit := context.account and context.account.unit:
            try:
                self.process = RemoteProcess(unit, argv, context.cwd, env, stdin, pass_fds)
            except OSError as error:
                raise CannotStart(units.explain(unit, error)) from None
            self._pidfd, self._remote = self.process.exit_fd, {self.process}
        else:
            self._guard.watch(mark)
            try:
                with Marking(mark):
                    self.process = _spawn(context, argv, env, stdin, pass_fds)
            except BaseException:
                self._guard.forget(mark)
                raise
            self._leader = self.process.pid
            self._guard.watch(-self._leader)
            self._pidfd = _open_pidfd(self._leader)
        assert self.process.stdout
        self._stdout, self._pipe = self.process.stdout, self.process.stdout.fileno()

    def kill(self, tree: ProcessTree) -> None:
        """It and all of `tree`."""
        tree.remote.update(self._remote)
        tree.kill(self._leader)

    def close(self) -> None:
        if self._leader:
            self._guard.forget(self._mark, -self._leader)
        self._stdout.close()
        if self._pidfd is not None:
            os.close(self._pidfd)

    def drain(self, output: Output) -> None:
        """Reads only what is there now: a grandchild may hold the pipe, and write for ever."""
        answer = fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4))
        if waiting := int.from_bytes(answer, sys.byteorder):
            output.write(os.read(self._pipe, waiting))

    def supervise(
        self, tree: ProcessTree, deadline: Deadline, output: Output, bell: int | None = None
    ) -> Outcome | None:
        """Waits for its end. None if instead it sends a byte on `bell`, and lives on."""
        end = "stopped"
        tree.remote.update(self._remote)
        try:
            if (end := self._follow(tree, deadline, output, bell)) == "stopped":
                tree.wait(lambda: deadline.kill_at)
        finally:
            if end == "stopped":
                self.kill(tree)
        if end == "rang":
            tree.remote.difference_update(self._remote)
            return None
        if end == "exited":
            tree.exists = True
            if isinstance(self.process, RemoteProcess) and self.process.problem:
                return Outcome("failed", error=self.process.problem)
            return _ended(self.process.wait())
        self.drain(output)
        with suppress(subprocess.TimeoutExpired):  # stuck in the kernel, as on a dead NFS mount
            self.process.wait(1)
        return deadline.verdict()

    def _follow(
        self, tree: ProcessTree, deadline: Deadline, output: Output, bell: int | None
    ) -> Literal["exited", "stopped", "rang"]:
        """Copies its output until its run ends."""
        pipe, pidfd, poller = self._pipe, self._pidfd, select.poll()
        for descriptor in (pipe, pidfd, bell):
            if descriptor is not None:
                poller.register(descriptor, select.POLLIN)
        tick = _TICK_WITHOUT_PIDFD if pidfd is None else _TICK
        exited = closed = stopping = False
        while stopping or not exited:
            if not stopping and deadline.has_passed():
                stopping = True
                tree.terminate(self._leader)
            left = (deadline.kill_at if stopping else deadline.stop_at) - time.monotonic()
            # While the pipe is open, other members of the group may be tidying up.
            if stopping and ((exited and closed) or left <= 0):
                return "stopped"
            for descriptor, _ in poller.poll(max(0, min(left, tick)) * 1000):
                if descriptor == pipe and (chunk := os.read(pipe, _CHUNK)):
                    output.write(chunk)
                elif descriptor == bell and not stopping and _has_rung(bell):
                    self.drain(output)
                    return "rang"
                else:
                    poller.unregister(descriptor)
                    closed, exited = closed or descriptor == pipe, exited or descriptor == pidfd
            if pidfd is None:
                exited = self.process.poll() is not None
        if not closed:
            self.drain(output)
            _discard_later_output(pipe)
        return "exited"


def _spawn(
    context: Context,
    argv: Sequence[str],
    env: Mapping[str, str],
    stdin: IO[bytes] | None,
    pass_fds: Sequence[int],
) -> subprocess.Popen[bytes]:
    cwd, account = context.cwd, context.account
    try:
        return subprocess.Popen(
            argv,
            bufsize=0,
            stdin=stdin or subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env=env,
            pass_fds=pass_fds,
            start_new_session=True,
            user=account.uid if account else None,
            group=account.gid if account else None,
            extra_groups=account.groups if account else None,
        )
    except OSError as error:
        raise CannotStart(cannot_run(argv[0], str(cwd), error)) from None


def cannot_run(program: str, cwd: str, error: OSError | ValueError) -> str:
    if not isinstance(error, OSError):
        return f"cannot run {program}: {error}"
    place = f" in {cwd}" if str(error.filename) == cwd else ""
    return f"cannot run {program}{place}: {error.strerror}"


def _has_rung(bell: int) -> bool:
    try:
        return bool(os.read(bell, 1))
    except ConnectionError:
        return False


def _open_pidfd(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):  # not Linux 5.3, or forbidden by a sandbox
        return None


def _discard_later_output(pipe: int) -> None:
    """Without a reader, a process left in the background would die of SIGPIPE when it prints.

    The reader is a process, because it must outlive the agent. It ends with the last writer.
    """
    poller = select.poll()
    poller.register(pipe, select.POLLHUP)
    if not poller.poll(0):
        env = {"PATH": os.environ.get("PATH", os.defpath)}
        reader = start_helper(["cat"], stdin=pipe, env=env)
        threading.Thread(target=reader.wait, name="distrib-reaper", daemon=True).start()


def _ended(code: int) -> Outcome:
    if code < 0:
        return Outcome("failed", error=f"killed by signal {-code} ({signal.strsignal(-code)})")
    if code:
        return Outcome("failed", error=f"exit code {code}", exit_code=code)
    return Outcome(exit_code=0)
