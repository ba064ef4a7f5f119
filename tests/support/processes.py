"""Child processes that do not outlive the run, even when the run is killed."""

import os
import signal
import subprocess
from contextlib import suppress

import psutil

from support.waiting import wait_for

_HOST_SETTINGS = ("DISTRIB_", "NOTIFY_SOCKET", "WATCHDOG_", "JOURNAL_STREAM", "STATE_DIRECTORY")


def host_settings():
    """The variables through which a developer's own set-up would reach distrib."""
    return [name for name in os.environ if name.startswith(_HOST_SETTINGS)]


def environment(extra=None):
    """Our environment without the host's settings. A value of None removes a variable."""
    merged = {**os.environ, **dict.fromkeys(host_settings()), **(extra or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


class Child(subprocess.Popen):
    """A process in a session of its own. Call `destroy` when done with it."""

    def __init__(self, argv, orphan_signal="KILL", **options):
        options.setdefault("stdin", subprocess.DEVNULL)
        super().__init__([str(word) for word in argv], start_new_session=True, **options)
        self._descendants = set()
        # The guard's input ends when we die, however that happens.
        self._guard = subprocess.Popen(
            ["sh", "-c", f"read -r _; kill -s {orphan_signal} -- -{self.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def send_signal(self, sig):
        # Once it is dead, nothing tells which processes were its own.
        if self.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self._descendants.update(psutil.Process(self.pid).children(recursive=True))
        super().send_signal(sig)

    def destroy(self):
        """KILL it and all that it started, stopped or not, and wait until they are gone."""
        # So that it starts nothing more. A child that was missed could hold its clients for ever.
        self.send_signal(signal.SIGSTOP)
        with suppress(psutil.NoSuchProcess):
            wait_for(lambda: self.poll() is not None or _is_stopped(self.pid))
        self.kill()
        for process in self._descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait()
        self._guard.kill()
        self._guard.communicate()
        wait_for(lambda: not any(map(is_running, self._descendants)), what="killed children to end")
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):
            with suppress(BrokenPipeError):
                pipe.close()


def _is_stopped(pid):
    return psutil.Process(pid).status() in (
        psutil.STATUS_STOPPED,
        psutil.STATUS_TRACING_STOP,
        psutil.STATUS_ZOMBIE,
    )


def is_running(process):
    """Takes a pid or a `psutil.Process`. A zombie has ended."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
