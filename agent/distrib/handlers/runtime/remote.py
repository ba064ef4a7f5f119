"""A program that runs in another user's unit. `user_unit.py` describes the protocol."""

import json
import os
import select
import socket
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import msgspec

from distrib.handlers.runtime import units

_LONGEST_REPLY = 64 * 1024
_TICK = 0.01


class RemoteProcess:
    """Has what `Child` needs of a `Popen`. It is alive while any of its descendants is."""

    def __init__(
        self,
        address: str,
        argv: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        stdin: IO[bytes] | None,
        pass_fds: Sequence[int],
    ) -> None:
        """Raises OSError. It does not wait for the start, so that the run's timeout covers that."""
        self._address = address
        self.returncode: int | None = None
        #: Why there is no exit code.
        self.problem: str | None = None
        self._exited, self._gone = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        with ExitStack() as on_failure, ExitStack() as sent:
            self._socket = on_failure.enter_context(units.connect(address))
            ours, theirs = os.pipe()
            sent.callback(os.close, theirs)
            self.stdout = on_failure.enter_context(open(ours, "rb", buffering=0))
            os.fchmod(theirs, 0o622)  # or the other user could not open /dev/stdout
            stdin = stdin or sent.enter_context(open(os.devnull, "rb"))
            socket.send_fds(self._socket, [b" "], [stdin.fileno(), theirs, *pass_fds])
            request = {"argv": argv, "cwd": str(cwd), "env": dict(env), "numbers": pass_fds}
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            self._socket.settimeout(None)
            #: Readable once the program has exited, like a pidfd. The caller closes it.
            self.exit_fd, self._exit_writer = os.pipe()
            on_failure.callback(os.close, self.exit_fd)
            on_failure.callback(os.close, self._exit_writer)
            threading.Thread(target=self._listen, name="distrib-remote", daemon=True).start()
            on_failure.pop_all()

    def _listen(self) -> None:
        with self._socket.makefile("rb") as replies:
            try:
                if not (line := replies.readline(_LONGEST_REPLY)):
                    raise ConnectionError("no answer")
                reply = msgspec.json.decode(line, type=int | str)
                if isinstance(reply, int):
                    self.returncode = reply
                else:
                    self.problem = units.in_its_words(self._address, reply)
            except OSError as error:
                self.problem = units.explain(self._address, error)
            except ValueError:
                self.problem = units.explain(self._address, ConnectionError("a garbled answer"))
            self._exited.set()
            os.close(self._exit_writer)
            with suppress(OSError):
                replies.read(1)
        with self._lock:
            self._socket.close()
        self._gone.set()

    def poll(self) -> int | None:
        return self.wait() if self._exited.is_set() else None

    def wait(self, timeout: float | None = None) -> int:
        if not self._exited.wait(timeout):
            raise subprocess.TimeoutExpired(self._address, timeout or 0)
        return 1 if self.returncode is None else self.returncode

    def communicate(self, timeout: float) -> None:
        """Waits, and discards the output so that the program does not block on it."""
        end, poller = time.monotonic() + timeout, select.poll()
        poller.register(self.stdout, select.POLLIN)
        while not self._exited.is_set() and time.monotonic() < end:
            if poller.poll(_TICK * 1000) and not self.stdout.read(_LONGEST_REPLY):
                break
        self.wait(max(0, end - time.monotonic()))

    def is_alive(self) -> bool:
        return not self._gone.is_set()

    def terminate(self) -> None:
        with self._lock, suppress(OSError):
            self._socket.send(b"\n", socket.MSG_DONTWAIT)

    def kill(self) -> None:
        with self._lock, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._gone.wait(1)
