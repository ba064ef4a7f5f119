"""What distrib-user-NAME@.service runs, as that user. Its stdin is a connection from the agent.

A connection that begins with descriptors asks for a program: its stdin, its stdout, and those
that it inherits. A line of JSON follows. The one reply is the exit code, or why it could not start.
Each further line from the agent asks for TERM, and a hang-up for KILL. The unit hangs up once all
that the program started has ended. Any other connection speaks `folders/protocol.py`.

During an upgrade the unit, this module and the agent may be of different releases. So the module's
name is fixed, and so are the forms of requests and replies.
"""

import ctypes
import fcntl
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from distrib.handlers.folders.service import run_as_unit
from distrib.handlers.runtime import units
from distrib.handlers.runtime.process import cannot_run
from distrib.handlers.runtime.process_tree import Marking, ProcessTree

_MOST_DESCRIPTORS = 253
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    agent = socket.socket(fileno=0)
    # A peek copies the descriptors, and leaves the bytes for whichever protocol it is.
    _, ancillary, *_ = agent.recvmsg(1, socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS), socket.MSG_PEEK)
    descriptors = [it for *_, data in ancillary for it in memoryview(data).cast("i")]
    if not descriptors:
        run_as_unit()
    elif (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        _run(agent, descriptors, **json.loads(line))


def _run(
    agent: socket.socket,
    descriptors: list[int],
    argv: list[str],
    cwd: str,
    env: dict[str, str],
    numbers: list[int],
) -> None:
    if why := units.refusal_of_programs():
        _reply(agent, why)
        return
    # Orphans then become our children, so we learn when the last one has ended.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    tree = ProcessTree()
    try:
        stdin, stdout = _renumber(descriptors, numbers)
        with Marking(tree.mark):
            process = subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.STDOUT,
                cwd=cwd,
                env=env,
                pass_fds=numbers,
                start_new_session=True,
            )
    except (OSError, ValueError) as error:
        _reply(agent, cannot_run(argv[0], cwd, error))
        return
    for descriptor in (stdin, stdout, *numbers):
        os.close(descriptor)
    threading.Thread(target=_reap, args=(agent, process.pid)).start()
    with suppress(ConnectionError):
        while sys.stdin.buffer.readline():
            tree.terminate(process.pid)
    tree.kill(process.pid)


def _renumber(descriptors: list[int], numbers: list[int]) -> tuple[int, int]:
    """Gives the inherited ones the numbers that they have in the agent. Returns the first two."""
    above = max([*descriptors, *numbers]) + 1
    stdin, stdout, *others = (fcntl.fcntl(it, fcntl.F_DUPFD, above) for it in descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(others, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    return stdin, stdout


def _reap(agent: socket.socket, leader: int) -> NoReturn:
    with suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == leader:
                _reply(agent, os.waitstatus_to_exitcode(status))
    with suppress(OSError):
        agent.shutdown(socket.SHUT_WR)  # systemd has the socket too, so exiting is not enough
    os._exit(0)


def _reply(agent: socket.socket, reply: int | str) -> None:
    with suppress(ConnectionError):
        text = reply if isinstance(reply, int) else reply.encode(errors="backslashreplace").decode()
        agent.sendall(json.dumps(text).encode() + b"\n")


if __name__ == "__main__":
    main()
