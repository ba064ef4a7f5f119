"""Says why a tracked value was or was not cached."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Literal, NamedTuple

from distrib.common.text import printable

Outcome = Literal["hit", "stored", "uncached"]


class Explanation(NamedTuple):
    #: A function's name, a key, or a page's path.
    name: str
    outcome: Outcome
    #: For an uncached value.
    why: str | None
    #: Purging any of them ends the value.
    tags: frozenset[str]

    def __str__(self) -> str:
        return f"{self.name}: {self.outcome}: {self.why or ', '.join(sorted(self.tags))}"


class NotUnderstoodError(Exception):
    """Leaves a value uncached. It never reaches the application."""


#: For a value whose queries were all understood.
NOT_KEPT = (
    "its data was purged while it was computed, or it read a value that is not cached, "
    "or its transaction or session is older than a purge or has uncommitted changes"
)

_listeners: ContextVar[tuple[list[Explanation], ...]] = ContextVar("distrib_explain", default=())
listeners = _listeners.get


@contextmanager
def explain() -> Iterator[list[Explanation]]:
    """Lists each tracked value and page that is asked for inside, as it is returned."""
    found: list[Explanation] = []
    token = _listeners.set((*listeners(), found))
    try:
        yield found
    finally:
        _listeners.reset(token)


def tell(explanation: Explanation) -> None:
    for it in listeners():
        it.append(explanation)


@lru_cache(1024)
def warn_once(name: str, why: str) -> None:
    logging.getLogger("distrib.tracking").warning("%s is not cached: %s", name, printable(why))
