"""Runs one of distrib's PHP scripts in PHP-FPM, whose shared memory holds OPcache and APCu."""

import os
import re
import time
from pathlib import Path
from typing import TypeVar

import msgspec

from distrib.common.text import printable
from distrib.handlers import Job
from distrib.handlers.kinds.caches import fastcgi

_HOST_AND_PORT = re.compile(r"\[?([\w.:-]+?)\]?:(\d{1,5})")
_REPORT = re.compile(rb"\ndistrib:(\{.*\})\n")
_LONGEST_WAIT = 24 * 3600


class FpmError(Exception):
    """With the fix."""


class ScriptReport(msgspec.Struct):
    """What a script prints."""

    problem: str | None


_Report = TypeVar("_Report", bound=ScriptReport)


class FpmScript:
    """The script of a kind, which FPM finds at `path`."""

    def __init__(self, kind: str, listener: str, path: Path) -> None:
        socket, tcp = listener.removeprefix("unix:"), _HOST_AND_PORT.fullmatch(listener)
        if not (socket.startswith("/") or (tcp and 0 < int(tcp[2]) < 65536)):
            raise ValueError(
                f'{kind} must be where FPM listens: "/run/php/php-fpm.sock" or "127.0.0.1:9000"'
            )
        self._address: fastcgi.Address = (tcp[1], int(tcp[2])) if tcp else socket
        self._kind, self._listener, self._path = kind, listener, path

    def ask(self, verb: str, job: Job, shape: type[_Report]) -> _Report:
        response = self._request(verb, job)
        if not response.stdout:
            raise FpmError(
                f"PHP at {self._listener} gave an empty answer: see FPM's log. A worker exits "
                "while another user's request outlasts opcache.force_restart_timeout"
            )
        if not (printed := _REPORT.search(response.stdout)):
            said = (response.stderr or response.stdout).decode(errors="replace").strip()
            raise FpmError(
                f"PHP at {self._listener} did not run {self._path} ({printable(said[:300])}): "
                f"copy {Path(__file__).with_name(f'{self._kind}.php')} to where FPM can read it, "
                "and set script to that path"
            )
        report = msgspec.json.decode(printed[1], type=shape)
        if report.problem:
            raise FpmError(f"PHP at {self._listener}: {report.problem}")
        return report

    def _request(self, verb: str, job: Job) -> fastcgi.Response:
        params = {
            "REQUEST_METHOD": b"GET",
            "SCRIPT_FILENAME": os.fsencode(self._path),
            "SCRIPT_NAME": f"/distrib-{self._kind}.php".encode(),
            f"DISTRIB_{self._kind.upper()}": verb.encode(),
        }
        left = min(max(job.deadline.stop_at - time.monotonic(), 0.001), _LONGEST_WAIT)
        try:
            return fastcgi.request(self._address, params, left)
        except OSError as error:
            fix = f"start PHP-FPM, or correct {self._kind}"
            if isinstance(error, PermissionError):
                fix = "give the agent's user a pool of its own, as opcache-pool.conf does"
            raise FpmError(
                f"cannot reach {self._listener} ({error.strerror or error}): {fix}"
            ) from None
