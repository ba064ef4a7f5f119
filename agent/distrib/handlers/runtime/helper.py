"""Takes a request of `folders/protocol.py` to whoever has the rights for it.

That is the caller's own thread, a child, or another user's unit.
"""

import json
import os
import select
import socket
import stat
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from distrib.handlers.folders.mounts import private_view, read_mounts
from distrib.handlers.folders.protocol import HelperReply, Request, Session, perform
from distrib.handlers.runtime import units
from distrib.handlers.runtime.accounts import SOCKETS_VARIABLE, Account, passwd_entry, unit_socket
from distrib.handlers.runtime.process_tree import start_helper

_TICK = 0.05
_SEND_TIMEOUT = 30

# An empty module stands in for `distrib.handlers`, whose own imports would slow the start.
_BOOT = """import sys
sys.path.append(sys.argv[1])
package = sys.modules["distrib.handlers"] = type(sys)("distrib.handlers")
package.__path__ = [sys.argv[1] + "/distrib/handlers"]
from distrib.handlers.folders.service import run_as_child
run_as_child()"""
_CHILD = (sys.executable, "-I", "-S", "-c", _BOOT, str(Path(__file__).parents[3]))


class Route(NamedTuple):
    """Whose rights a request needs. With neither field, the agent's own will do."""

    account: Account | None = None
    #: The socket of a user's unit.
    unit: str | None = None


def route_to(folder: Path, account: Account | None) -> Route:
    """Under the package, a step with no `user` works on another user's folder as its owner."""
    if account:
        return Route(unit=account.unit) if account.unit else Route(account)
    sockets = os.environ.get(SOCKETS_VARIABLE)
    return Route(unit=_owners_unit(folder, sockets) if sockets and _is_theirs(folder) else None)


def _owners_unit(folder: Path, sockets: str) -> str | None:
    """If we cannot see the folder, the nearest one above it that we can see stands in."""
    seen = next(it for it in (folder, *folder.parents) if os.path.exists(it))
    status = seen.stat()
    owners = unit_socket(status.st_uid) if status.st_uid else None
    is_owners_alone = seen == folder and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if owners and (is_owners_alone or os.path.exists(owners)):
        return owners
    # Another user may be able to clear it, as www-data can root's /var/cache/nginx.
    names = os.listdir(sockets) if os.path.isdir(sockets) else []
    names = [it for it in names if _is_in_group(it, status.st_gid)] or names
    return os.path.join(sockets, names[0]) if len(names) == 1 else None


def _is_in_group(user: str, gid: int) -> bool:
    try:
        entry = passwd_entry(user)
    except KeyError:
        return False
    return gid in os.getgrouplist(entry.pw_name, entry.pw_gid)


def _is_theirs(folder: Path) -> bool:
    """Whether the folder is another user's that we cannot write to."""
    try:
        if folder.stat().st_uid == os.geteuid():
            return False
    except PermissionError:
        pass
    except OSError:
        return False
    is_writable = os.access(folder, os.W_OK | os.X_OK, effective_ids=True)
    return not is_writable and not private_view(os.path.realpath(folder), read_mounts())


def ask_once(
    request: Request,
    route: Route,
    task: str,
    stopped: Callable[[], bool],
    pass_fds: Sequence[int] = (),
) -> HelperReply:
    """Needs no other process if the agent's own rights will do."""
    if route == Route():
        return HelperReply(*perform(Session(stopped), **request))
    with closing(Helper(task, pass_fds)) as helper:
        return helper.ask(request, route, stopped)


def check_as(account: Account | None, request: Request, stopped: Callable[[], bool]) -> list[str]:
    """Asks a verb of `checks.py` in the account's unit if it has one, and else in this process."""
    route = Route(unit=account.unit if account else None)
    return ask_once(request, route, "check it", stopped).problems


class Helper:
    """A connection to a helper process. `task` says in errors what it is for: "clear /a"."""

    def __init__(
        self, task: str, pass_fds: Sequence[int] = (), in_background: bool = False
    ) -> None:
        """With `in_background`, a child has the lowest priority."""
        self._task = task
        self._pass_fds = pass_fds
        self._in_background = in_background
        self._lock = threading.Lock()  # runs from a queue and repeats may ask at once
        self._socket: socket.socket | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._route: Route | None = None
        self._owes_reply = False

    def begin(self, request: Request, route: Route) -> None:
        """Sends a first request, whose reply does not matter. If this fails, `ask` says why."""
        with suppress(OSError):
            self._send(request, route)

    def ask(self, request: Request, route: Route, stopped: Callable[[], bool]) -> HelperReply:
        """Once `stopped`, it hangs up, which ends the helper's work."""
        try:
            _wait(lambda: self._lock.acquire(timeout=_TICK), stopped)
            try:
                reply = self._exchange(request, route, stopped)
            finally:
                self._lock.release()
        except OSError as error:
            if route.unit:
                return HelperReply([f"cannot {self._task}, as {units.explain(route.unit, error)}"])
            cause = error.strerror or error
            return HelperReply([f"cannot {self._task} through its helper process ({cause})"])
        if not route.unit:
            return reply
        return reply._replace(
            problems=[units.in_its_words(route.unit, it) for it in reply.problems]
        )

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        if self._child:
            with suppress(OSError, subprocess.TimeoutExpired):  # stuck, as on a dead NFS mount
                self._child.kill()
                self._child.wait(1)
        self._socket, self._child, self._owes_reply = None, None, False

    def _exchange(self, request: Request, route: Route, stopped: Callable[[], bool]) -> HelperReply:
        if route != self._route:  # nginx may make its folder after the agent has started
            self.close()
        is_reused = self._socket is not None
        try:
            if self._owes_reply:
                self._receive(stopped)
            self._send(request, route)
            return self._receive(stopped)
        except OSError as error:
            self.close()
            if is_reused and isinstance(error, ConnectionError):  # it may have died long ago
                return self._exchange(request, route, stopped)
            raise

    def _send(self, request: Request, route: Route) -> None:
        if self._socket is None:
            unit = route.unit
            self._socket = units.connect(unit) if unit else self._start(request["verb"], route)
            self._socket.settimeout(_SEND_TIMEOUT)
            self._route = route
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        self._owes_reply = True

    def _receive(self, stopped: Callable[[], bool]) -> HelperReply:
        assert self._socket
        poller, line = select.poll(), b""
        poller.register(self._socket, select.POLLIN)
        while not line.endswith(b"\n"):
            _wait(lambda: poller.poll(_TICK * 1000), stopped)
            if not (data := self._socket.recv(64 * 1024)):
                raise ConnectionError("no answer")
            line += data
        self._owes_reply = False
        return HelperReply(*json.loads(line))

    def _start(self, verb: str, route: Route) -> socket.socket:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._child = start_helper(
                [*_CHILD, verb, json.dumps(route.account)],
                stdin=theirs,
                pass_fds=self._pass_fds,
                env={"SYSTEMD_EXEC_PID": os.environ.get("SYSTEMD_EXEC_PID", "")},
                # The scheduler would give a session of its own its own share of the CPU.
                start_new_session=not self._in_background,
                process_group=0 if self._in_background else None,
            )
            if self._in_background:
                with suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, self._child.pid, 19)
            return ours.dup()


def _wait(attempt: Callable[[], object], stopped: Callable[[], bool]) -> None:
    while not attempt():
        if stopped():
            raise TimeoutError("no answer")
