"""One tracked computation. The hooks tell it of each statement, before that runs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from distrib.cache.basis import UNKNOWN, Basis
from distrib.cache.layout import now
from distrib.cache.snapshots.statements import verb
from distrib.cache.trails import pass_on
from distrib.tracking.explaining import NotUnderstoodError
from distrib.tracking.queries.reads import parse, tags_of
from distrib.tracking.queries.source import AppConnection, DatabaseSource, KnownTables
from distrib.tracking.tags import WATCHED, bulk_tag

#: In seconds. A value may depend on the time, which no purge tells of.
USUAL_TTL = 600
#: Past this many tags of one table, its own tag stands for the further ones.
_MOST_ROW_TAGS = 1000
_QUERIES, _NO_READS = {"select", "with", "values"}, {"savepoint", "release", "rollback"}

_current: ContextVar["TrackedRun | None"] = ContextVar("distrib_reading", default=None)


def current_reading() -> "TrackedRun | None":
    """None too once it is in doubt, since nothing more needs to be known of it."""
    reading = _current.get()
    return reading if reading and reading.is_open and not reading.why else None


@contextmanager
def unseen() -> Iterator[None]:
    """The statements inside are no part of the computation."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


class TrackedRun:
    def __init__(self, source: DatabaseSource, has_ttl: bool) -> None:
        self._source, self._has_ttl = source, has_ttl
        self.is_open = False
        #: Why its value must not be cached.
        self.why: str | None = None
        self.tags = {WATCHED}
        self._counts = Counter[str]()
        self._met: dict[int, tuple[AppConnection, KnownTables, bool]] = {}
        #: By session, the keys of the objects that it held before this computation used it.
        self.earlier_objects: dict[object, set[object]] = {}
        #: Tables of which a session holds objects that lead to rows that no query here has read.
        self.preloaded: set[str] = set()

    def __enter__(self) -> Self:
        self._outer, self.is_open = _current.get(), True
        _current.set(self)
        try:
            self._origin = self._source.origin()
        except NotUnderstoodError as error:
            self.doubt(str(error))
        first = Basis(frozenset([WATCHED]), is_from_primary=True)
        first.expires = first.expires if self._has_ttl else now() + USUAL_TTL
        pass_on(first)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for table in sorted(self.preloaded):
            if table in self.tags or bulk_tag(table) in self.tags:
                self.doubt(f"its session had loaded rows of {table} and their relationships before")
        self.is_open, self._met, self.earlier_objects = False, {}, {}
        if _current.get() is not self:  # the garbage collector has ended an abandoned coroutine
            return
        _current.set(self._outer)
        if self.why:
            pass_on(UNKNOWN)
            if outer := current_reading():
                outer.doubt(self.why)

    def doubt(self, why: str) -> None:
        self.why = self.why or why

    def note(self, connection: AppConnection, sql: object, params: Any, style: str | None) -> None:
        try:
            if (first := verb(sql)) not in _NO_READS or ";" in str(sql):
                if not (isinstance(sql, str) and first in _QUERIES):
                    raise NotUnderstoodError(
                        f"it ran a statement that is no query: {first.upper()}"
                    )
                self._note_query(connection, sql, params, style)
        except NotUnderstoodError as error:
            self.doubt(str(error))

    def _note_query(
        self, connection: AppConnection, sql: str, params: Any, style: str | None
    ) -> None:
        query = parse(sql, style)
        if (name := id(connection.notes)) not in self._met:
            self._met[name] = connection, *self._source.meet(connection, self._origin)
        _, known, is_primary = self._met[name]
        tags = {WATCHED}
        for table, found in tags_of(query, params, known):
            self._counts[table] += len(set(found) - self.tags)
            tags.update(found if self._counts[table] <= _MOST_ROW_TAGS else [table])
        self.tags |= tags
        pass_on(Basis(frozenset(tags), is_from_primary=is_primary))
