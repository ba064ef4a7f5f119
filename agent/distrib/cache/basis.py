"""What a value was made from. A computation merges those of all that it reads."""

import math
from collections.abc import Iterable

NEVER = -math.inf


class Basis:
    """Compared by identity, so that a hit can note it quickly."""

    __slots__ = ("date", "expires", "file_id", "is_from_primary", "is_private", "marks", "tags")

    def __init__(
        self,
        tags: frozenset[str] = frozenset(),
        marks: frozenset[int] = frozenset(),
        date: float = math.inf,
        expires: float = math.inf,
        is_private: bool = False,
        file_id: int | None = None,
        is_from_primary: bool = False,
    ) -> None:
        self.tags = tags
        #: Like tags, for `Cache.delete` and `Cache.clear`. They never leave the process.
        self.marks = marks
        #: Changes after this time may be missing from the value.
        self.date = date
        self.expires = expires
        #: It may show uncommitted changes, so no other caller may get it.
        self.is_private = is_private
        #: For a cached value, the memory file that vouched for it.
        self.file_id = file_id
        #: All that its tags stand for is known to have been read from the primary database.
        self.is_from_primary = is_from_primary


#: For what is not known well enough to be kept or shared.
UNKNOWN = Basis(is_private=True)


def merge(bases: Iterable[Basis], file_id: int | None) -> Basis:
    """For a value that `file_id` vouches for. Another file's agent may apply a purge later."""
    tags: set[str] = set()
    marks: set[int] = set()
    date, expires, is_private = math.inf, math.inf, False
    is_from_primary = True
    for it in bases:
        if it.tags:
            tags |= it.tags
            is_from_primary &= it.is_from_primary
        marks |= it.marks
        date, expires = min(date, it.date), min(expires, it.expires)
        is_private = is_private or it.is_private or it.file_id not in (None, file_id)
    is_from_primary &= bool(tags)
    return Basis(
        frozenset(tags), frozenset(marks), date, expires, is_private, file_id, is_from_primary
    )
