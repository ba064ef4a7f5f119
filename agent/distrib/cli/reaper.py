"""The duties of a container's first process: to pass signals on, and to reap orphans."""

import os
import signal
from contextlib import suppress
from pathlib import Path

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1}
#: A terminal's signals have this code. They reach the whole process group.
_SI_KERNEL = 0x80


def fork_under_reaper() -> None:
    """Returns in a child. This process ends with that child, and with its exit code.

    The agent cannot reap orphans itself: its `wait` would take the status of its handlers too.
    """
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    # A signal to our whole group would reach the child twice, and a second TERM ends its drain.
    # Only on a terminal does it stay in that group, which is the one in the foreground.
    shares_group = os.isatty(0)
    if not (child := os.fork()):
        if not shares_group:
            os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return
    while True:
        received = signal.sigwaitinfo(awaited)
        has_reached_child = shares_group and received.si_code == _SI_KERNEL
        if received.si_signo in _PASSED_ON and not has_reached_child:
            os.kill(child, received.si_signo)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    code = os.waitstatus_to_exitcode(ended[1])
                    os._exit(code if code >= 0 else 128 - code)


def agent_behind(pid: int) -> int:
    """The agent's own pid, if `pid` is that of its reaper."""
    with suppress(OSError, IndexError):
        oldest = Path("/proc/1/task/1/children").read_text().split()[0]
        if (
            pid == 1
            and Path("/proc/1/cmdline").read_bytes() == Path(f"/proc/{oldest}/cmdline").read_bytes()
        ):
            return int(oldest)
    return pid
