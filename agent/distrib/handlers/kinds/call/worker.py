"""A child that calls one function, once or many times.

The agent writes a dash and a request to the file `note`, and sends the request's length on the
socket `bell`. The worker overwrites the dash before it runs any of the user's code, and writes a
failure there after, as a line of JSON. Then it sends a byte back, or exits if it cannot serve
another run. A dash thus proves that the run has not begun: the worker was dead, or its code stale.

The request is not sent on the socket, where a large one would block until the worker reads it.
"""

import os
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, Literal

import msgspec
from msgspec.structs import asdict

from distrib.handlers import Context, Job, Outcome
from distrib.handlers.outcome import Output
from distrib.handlers.runtime.guard import anonymous_file
from distrib.handlers.runtime.process import Child
from distrib.handlers.runtime.process_tree import ProcessTree

# The code comes on stdin, because the child's user may be unable to read our files.
_BOOT = "import sys; exec(sys.stdin.buffer.read())"
_PATIENCE = 2.0
_NOT_BEGUN = b"-"
_OK = Outcome(exit_code=0)
_encode = msgspec.json.Encoder(enc_hook=float).encode

Mode = Literal["warm", "once", "check"]


class _Failure(msgspec.Struct):
    status: Literal["failed", "rejected"]
    error: str


class Worker:
    def __init__(
        self, python: str, target: str, mode: Mode, context: Context, env: Mapping[str, str]
    ) -> None:
        """Raises CannotStart."""
        self.env = env
        self.started = self.last_used = time.monotonic()
        self._guard = context.host.guard
        self._tree = ProcessTree()
        self._runs, self._has_scope = 0, False
        with ExitStack() as files, anonymous_file(_code()) as code:
            self._note = files.enter_context(anonymous_file())
            self._scope = files.enter_context(anonymous_file())
            self._bell, theirs = map(files.enter_context, socket.socketpair())
            passed = [theirs.fileno(), self._note.fileno()]
            argv = [python, "-B" if mode == "check" else "-u", "-c", _BOOT]
            argv += [target, python, str(context.cwd), mode, str(time.time()), *map(str, passed)]
            passed.append(self._scope.fileno())
            self._child = Child(context, self._tree.mark, argv, env, code, passed)
            files.callback(self._child.close)
            theirs.close()
            self._files = files.pop_all()

    @property
    def has_ended(self) -> bool:
        return self._bell.fileno() < 0

    def run(self, job: Job, args: Mapping[str, Any] | None, spare: list[str]) -> Outcome | None:
        """No `args` means only import. None if the run has not begun, and needs another worker."""
        self._runs += 1
        if self._runs > 1:
            self._child.drain(Output())  # what its threads printed between runs
        tree, process = job.tree, self._child.process
        # While it works for this run, it ends together with what the earlier steps have started.
        tree.marks.add(self._tree.mark)
        earlier = [tree.mark] if tree.exists else []
        if earlier:
            self._guard.watch(*earlier)
        try:
            self._send(job, args, spare)
            ended = self._child.supervise(tree, job.deadline, job.output, self._bell.fileno())
        finally:
            self._guard.forget(*earlier)
        answer = os.pread(self._note.fileno(), 64 * 1024, 0)
        if ended:
            if (process.returncode or 0) < 0:  # it crashed, or was killed
                self._child.kill(self._tree)
            self._files.close()
        else:
            tree.marks.remove(self._tree.mark)
            self.last_used = time.monotonic()
        if ended and ended.status in ("timeout", "cancelled"):
            return ended
        if answer.startswith(_NOT_BEGUN) and self._runs > 1:
            return None
        if answer.startswith(b"{"):
            failure = msgspec.json.decode(answer.partition(b"\n")[0], type=_Failure)
            return Outcome(failure.status, error=failure.error)
        return ended or _OK

    def stop(self) -> None:
        """Blocks. It gets a moment to exit by itself, so that it flushes files and runs atexit."""
        if self.has_ended:
            return
        self._bell.close()
        process = self._child.process
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_PATIENCE)
        if process.returncode is None:
            self._child.kill(self._tree)
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        self._files.close()

    def _send(self, job: Job, args: Mapping[str, Any] | None, spare: list[str]) -> None:
        env: dict[str, str | None] = {}
        if "DISTRIB_COMMAND_ID" not in self.env:
            env["DISTRIB_COMMAND_ID"] = job.command_id
        if job.scope is not None:
            env["DISTRIB_SCOPE"] = f"/dev/fd/{self._scope.fileno()}"
            _rewrite(self._scope, _encode(asdict(job.scope)))
        elif self._has_scope:
            env["DISTRIB_SCOPE"] = self.env.get("DISTRIB_SCOPE")
            _rewrite(self._scope, b"")
        self._has_scope = job.scope is not None
        request = _encode({"args": args, "spare": spare, "env": env, "is_task": job.is_task})
        os.pwrite(self._note.fileno(), _NOT_BEGUN + request, 0)
        with suppress(ConnectionError):  # it has died, which `supervise` finds
            self._bell.send(len(request).to_bytes(8, "big"))


def _rewrite(file: IO[bytes], content: bytes) -> None:
    if content:
        os.pwrite(file.fileno(), content, 0)
    os.ftruncate(file.fileno(), len(content))


@cache
def _code() -> bytes:
    here = Path(__file__).parent
    texts = {it.stem: it.read_text("utf-8") for it in (here / "child").glob("*.py")}
    return (here / "boot.py").read_bytes() + f"boot({texts!r})".encode()
