"""What a helper can be asked, whether it is the agent's own thread, a child or a user's unit.

A request is a `verb` and the arguments of the function of that name. On a connection, requests
and replies are lines of JSON, and strictly take turns.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from distrib.handlers.kinds.nginx.index import Index

#: Each verb's module, and whether a user's unit serves it. The unit lends its user's rights to
#: the agent, so these verbs take no descriptor and make no trash.
VERBS = {
    "clear": ("folders.clearing", True),
    "set_aside": ("folders.clearing", False),
    "sweep": ("folders.sweeping", False),
    "check_program": ("runtime.checks", True),
    "check_writes": ("runtime.checks", True),
    "index_pages": ("kinds.nginx.purging", True),
    "check_pages": ("kinds.nginx.purging", True),
    "purge_pages": ("kinds.nginx.purging", True),
}

Request = Mapping[str, Any]


class HelperReply(NamedTuple):
    """A verb's function may return just the first fields."""

    problems: list[str]
    removed: int = 0
    notes: Collection[str] = ()
    #: The folders that now hold trash.
    littered: Collection[str] = ()


class Session:
    """Each verb's first argument. It lasts as long as the connection."""

    def __init__(self, stopped: Callable[[], bool]) -> None:
        self.stopped = stopped
        self.index: Index | None = None


@cache
def load(verb: str) -> Any:
    """Imports only that verb's module, so that a child starts quickly."""
    return getattr(import_module(f"distrib.handlers.{VERBS[verb][0]}"), verb)


def perform(session: Session, verb: str, **arguments: Any) -> Any:
    return load(verb)(session, **arguments)
