"""Kills the running handlers' processes when the agent dies, however it dies."""

import os
import subprocess
import threading
from collections.abc import Iterable
from itertools import count
from typing import IO

from distrib.handlers.runtime.family import start_helper

# Only the agent holds the other end of stdin, so `read` returns when the agent is gone. The list
# of groups and marks comes as descriptor 1 because some shells cannot name one above 9. A marked
# process may fork while the others are killed, hence the passes.
_SCRIPT = """trap '' HUP INT TERM; read -r _
while read -r group mark; do
    [ -n "$group" ] || continue
    kill -s KILL -- "-$group"
    for pass in 1 2 3; do
        for file in $(grep -lF " $mark " /proc/[0-9]*/limits); do
            pid=${file#/proc/}; kill -s KILL "${pid%/limits}"
        done
    done
done <&1"""
_LINE = 32


def anonymous_file(content: bytes = b"") -> IO[bytes]:
    """A file without a name, which on Linux needs no room on any disk."""
    file: IO[bytes]
    if hasattr(os, "memfd_create"):
        file = os.fdopen(os.memfd_create("distrib"), "w+b")
    else:
        import tempfile

        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


class Guard:
    """A shell that sleeps until the agent is gone, then reads the groups to kill from a file."""

    def __init__(self, lock_fd: int | None) -> None:
        self._inherited = () if lock_fd is None else (lock_fd,)
        self._lock = threading.RLock()
        self._shell: subprocess.Popen[bytes] | None = None
        self._list: IO[bytes] | None = None
        self._lines: dict[int, list[int]] = {}

    def start(self) -> None:
        with self._lock:
            if self._shell and self._shell.poll() is None:
                return
            if self._shell:
                self._shell.communicate()
            self._list = self._list or anonymous_file()
            argv = ["/bin/sh", "-c", _SCRIPT, "distrib-guard"]
            self._shell = start_helper(argv, stdout=self._list, pass_fds=self._inherited)

    def watch(self, group: int, marks: Iterable[int]) -> None:
        """Replaces the marks of a group that is already watched."""
        with self._lock:
            if self._shell is None:  # it has been put to rest since the child was started
                self.start()
            taken = {line for lines in self._lines.values() for line in lines}
            free = (line for line in count() if line not in taken)
            lines = dict(zip(free, marks, strict=False))
            for line, mark in lines.items():
                self._write(line, f"{group} {mark}")
            self.forget(group)
            self._lines[group] = list(lines)

    def forget(self, group: int) -> None:
        with self._lock:
            for line in self._lines.pop(group, ()):
                self._write(line, "")

    def rest(self) -> None:
        """Ends the shell if it has nothing to watch."""
        with self._lock:
            if not self._lines:
                self.close()

    def close(self) -> None:
        with self._lock:
            if self._shell and self._list:
                self._shell.communicate()
                self._list.close()
            self._shell = self._list = None

    def _write(self, line: int, text: str) -> None:
        if self._list:
            os.pwrite(self._list.fileno(), f"{text:{_LINE - 1}}\n".encode(), line * _LINE)
