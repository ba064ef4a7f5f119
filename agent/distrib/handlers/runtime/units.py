"""Reaches the socket unit that `distrib join` sets up for a user."""

import os
import socket
from pathlib import Path

#: `distrib join` sets this in the unit of a user as whom the config runs programs.
PROGRAMS_VARIABLE = "DISTRIB_RUNS_PROGRAMS"
_SEND_TIMEOUT = 30


def connect(address: str) -> socket.socket:
    """systemd starts a process for each connection, and stops it when the connection ends."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(address)
        connected = connection.dup()
    connected.settimeout(_SEND_TIMEOUT)
    return connected


def missing(address: str) -> str | None:
    """The problem and its fix, if there is no such unit."""
    if os.path.exists(address):
        return None
    return f"there is no unit for the user {Path(address).name}: run `sudo distrib join`"


def refusal_of_programs() -> str | None:
    """For the unit's own process to ask."""
    if os.environ.get(PROGRAMS_VARIABLE):
        return None
    return "the unit only clears caches: run `sudo distrib join`"


def explain(address: str, error: OSError) -> str:
    """Why the unit gave no answer, and the fix."""
    user, cause = Path(address).name, error.strerror or error
    fix = f"run `journalctl -u 'distrib-user-{user}*'`"
    return missing(address) or f"the unit for the user {user} failed ({cause}): {fix}"


def in_its_words(address: str, problem: str) -> str:
    """A problem that the unit has reported, which knows neither its name nor that it is one."""
    user = Path(address).name
    return f"as {user}, " + problem.replace("the agent's unit", f"distrib-user-{user}@.service")
