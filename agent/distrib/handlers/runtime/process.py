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
from typing import IO, TYPE_CHECKING, Literal

from distrib.handlers.outcome import Outcome, Output
from distrib.handlers.runtime.family import Marking, start_helper

if TYPE_CHECKING:
    from distrib.handlers.runtime.job import Context, Job

_CHUNK = 64 * 1024
_TICK_WITHOUT_PIDFD = 0.01
_LONGEST_POLL = 3600
#: A run that ends within this many seconds is not told of a cancel, and may need no thread.
QUICK = 0.05


class CannotStart(Exception):
    """Why a child could not be started."""


def run_child(
    job: "Job",
    argv: Sequence[str],
    env: Mapping[str, str],
    stdin: IO[bytes] | None,
    pass_fds: Sequence[int],
    output: Output,
) -> Outcome:
    guard = job.context.host.guard
    try:
        child = start_child(job.context, job.family.mark, argv, env, stdin, pass_fds)
    except CannotStart as error:
        return Outcome("failed", error=str(error))
    assert child.stdout
    with child.stdout:
        try:
            guard.watch(child.pid, job.family.marks)
            outcome = supervise(job, child, output)
        finally:
            guard.forget(child.pid)
    assert outcome
    return outcome


def start_child(
    context: "Context",
    mark: int,
    argv: Sequence[str],
    env: Mapping[str, str],
    stdin: IO[bytes] | None,
    pass_fds: Sequence[int],
) -> subprocess.Popen[bytes]:
    cwd, account = context.cwd, context.account
    context.host.guard.start()
    try:
        with Marking(mark):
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
        place = f" in {cwd}" if error.filename in (cwd, str(cwd)) else ""
        raise CannotStart(f"cannot run {argv[0]}{place}: {error.strerror}") from None


def supervise(
    job: "Job", child: subprocess.Popen[bytes], output: Output, bell: int | None = None
) -> Outcome | None:
    """Waits for the child's end. None if instead it sends a byte on `bell`, and lives on."""
    assert child.stdout
    family, pipe, end = job.family, child.stdout.fileno(), "stopped"
    try:
        if (end := _follow(job, child, pipe, output, bell)) == "stopped":
            family.wait(job.deadline)
    finally:
        if end == "stopped":
            family.kill(child.pid)
    if end == "rang":
        return None
    if end == "exited":
        family.exists = True
        return _ended(child.wait())
    drain(pipe, output)
    with suppress(subprocess.TimeoutExpired):  # stuck in the kernel, as on a dead NFS mount
        child.wait(1)
    return job.deadline.verdict()


def _follow(
    job: "Job", child: subprocess.Popen[bytes], pipe: int, output: Output, bell: int | None
) -> Literal["exited", "stopped", "rang"]:
    """Copies the child's output until its run ends."""
    deadline, poller = job.deadline, select.poll()
    alarm, pidfd, quick_until = None, _open_pidfd(child.pid), time.monotonic() + QUICK
    try:
        for descriptor in (pipe, pidfd, bell):
            if descriptor is not None:
                poller.register(descriptor, select.POLLIN)
        tick, exited, closed, stopping = QUICK, False, False, False
        while stopping or not exited:
            if alarm is None and time.monotonic() >= quick_until:
                poller.register(alarm := deadline.open_alarm(), select.POLLIN)
                tick = _TICK_WITHOUT_PIDFD if pidfd is None else _LONGEST_POLL
            if not stopping and deadline.has_passed():
                stopping = True
                job.family.terminate(child.pid)
            left = (deadline.kill_at if stopping else deadline.stop_at) - time.monotonic()
            # While the pipe is open, other members of the group may be tidying up.
            if stopping and ((exited and closed) or left <= 0):
                return "stopped"
            for descriptor, _ in poller.poll(max(0, min(left, tick)) * 1000):
                if descriptor == alarm:
                    os.read(descriptor, _CHUNK)
                elif descriptor == pipe and (chunk := os.read(pipe, _CHUNK)):
                    output.write(chunk)
                elif descriptor == bell and not stopping and has_rung(bell):
                    drain(pipe, output)
                    return "rang"
                else:
                    poller.unregister(descriptor)
                    closed, exited = closed or descriptor == pipe, exited or descriptor == pidfd
            if pidfd is None:
                exited = child.poll() is not None
    finally:
        if alarm is not None:
            deadline.close_alarm(alarm)
        if pidfd is not None:
            os.close(pidfd)
    if not closed:
        drain(pipe, output)
        _discard_later_output(pipe)
    return "exited"


def has_rung(bell: int) -> bool:
    try:
        return bool(os.read(bell, 1))
    except ConnectionError:
        return False


def _open_pidfd(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):  # not Linux 5.3, or forbidden by a sandbox
        return None


def drain(pipe: int, output: Output) -> None:
    """Reads only what is there now: a grandchild may hold the pipe, and write for ever."""
    if waiting := int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder):
        output.write(os.read(pipe, waiting))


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
