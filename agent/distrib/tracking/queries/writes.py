"""Lets a caller read its own writes, whose purges take a moment to come back to this node."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from distrib.cache import snapshots
from distrib.cache.basis import NEVER, UNKNOWN
from distrib.cache.layout import now
from distrib.cache.snapshots.statements import verb
from distrib.tracking.explaining import NotUnderstoodError
from distrib.tracking.queries.source import DatabaseSource, KnownTables, sources
from distrib.tracking.tags import WATCHED, bulk_tag

_WORD = re.compile(r'"([^"]+)"|(\w+)')
_ALL = frozenset([WATCHED])
_LONGEST_READ = 16_000


class Write(snapshots.Snapshot):
    """Until its purge has come back, its caller gets no hit that has one of its tags."""

    def __init__(
        self, source: DatabaseSource, tags: frozenset[str], lasts: Callable[[], bool]
    ) -> None:
        self.source, self.tags, self.lasts = source, tags, lasts
        self._ended_at = now()
        #: The newest start of a lease that it has seen. It spares later hits a look at the file.
        self._back_until = NEVER
        self._transactions: list[snapshots.TransactionSnapshot] = []

    def stamp(self) -> None:
        self._ended_at = now()
        snapshots.claim(self)

    def follow(self, transaction: snapshots.TransactionSnapshot) -> None:
        """No purge is sent before it commits, however long that takes."""
        if transaction not in self._transactions:
            self._transactions = [it for it in self._transactions if it.is_open()] + [transaction]
            transaction.at_end.append(self.stamp)

    def is_open(self) -> bool:
        for it in self._transactions:
            if it.is_open():
                return True
        if self._back_until <= self._ended_at:
            if not self.lasts():
                return False
            self._back_until = self.source.lease_start() or NEVER
        return self._back_until <= self._ended_at

    def basis(self) -> None:
        return None


def always() -> bool:
    return True


def note_write(sql: object, lasts: Callable[[], bool] = always) -> bool:
    """Call it after the statement. Returns whether that may have changed a watched table."""
    is_watched = False
    for source in list(sources.values()):
        with suppress(NotUnderstoodError):  # then nothing is cached either
            if not (known := source.known()):
                source.origin()
            if tags := _changed(sql, known):
                is_watched = True
                _remember(source, tags, lasts)
    return is_watched


def _remember(source: DatabaseSource, tags: frozenset[str], lasts: Callable[[], bool]) -> None:
    held, kind = snapshots.claimed(), (source, tags, lasts)
    same = (it for it in held if isinstance(it, Write) and (it.source, it.tags, it.lasts) == kind)
    write = next(same, None) or Write(source, tags, lasts)
    write.stamp()
    for it in held:
        if isinstance(it, snapshots.TransactionSnapshot) and it.has_written:
            write.follow(it)


def _changed(sql: object, known: KnownTables | None) -> frozenset[str]:
    """Each value that it may have made stale has one of these tags."""
    if known and isinstance(sql, str) and len(sql) < _LONGEST_READ:
        return _changed_by_text(sql, known)
    return _ALL


@lru_cache(256)
def _changed_by_text(sql: str, known: KnownTables) -> frozenset[str]:
    names = {name for it in _WORD.findall(sql) for name in (it[0], it[1].lower())}
    if verb(sql) not in ("insert", "update", "delete") or ";" in sql.rstrip("; \n"):
        return _ALL
    if names & known.catalog.spreading or names & known.catalog.user_functions:
        return _ALL
    return frozenset(tag for it in names & known.watched for tag in (it, bulk_tag(it)))


def written_tags() -> set[str]:
    """The caller may get no tracked value that has one of these."""
    tags: set[str] = set()
    for it in snapshots.claimed():
        if isinstance(it, Write):
            tags |= it.tags
        elif not it.has_connection and it.basis() is UNKNOWN:  # a query would flush its changes
            tags |= _ALL
    return tags
