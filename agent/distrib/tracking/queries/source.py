"""What a process knows of the database whose writes reach one memory file."""

from collections.abc import Callable, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from distrib.cache import Cache
from distrib.cache.basis import Basis
from distrib.cache.layout import LEASE_START, default_path
from distrib.cache.locking import lock
from distrib.cache.process import process
from distrib.cache.snapshots.libraries import import_after
from distrib.cache.trails import pass_on
from distrib.tracking.explaining import NotUnderstoodError
from distrib.tracking.origin import DATABASE, DatabaseOrigin, read_origin
from distrib.tracking.tables import catalog
from distrib.tracking.tables.definitions import Destination, KeyKind
from distrib.tracking.tags import WATCHED

_PROBE = f"SELECT {DATABASE}, pg_catalog.pg_is_in_recovery()"
_HAS_WRITTEN = "SELECT pg_catalog.txid_current_if_assigned() IS NOT NULL"


class AppConnection(NamedTuple):
    """The application's, in the middle of one of its statements."""

    #: Lasts as long as the driver's connection.
    notes: MutableMapping[str, Any]
    #: Makes a cursor of the driver, whose statements no hook sees.
    cursor: Callable[[], Any]
    is_in_transaction: bool

    def ask(self, query: str) -> Sequence[Any]:
        try:
            cursor = self.cursor()
            cursor.execute(query)
            row = cursor.fetchone() if cursor.description else ()
            cursor.close()
        except Exception as error:
            kind = type(error).__name__
            raise NotUnderstoodError(f"distrib's look at the database failed: {kind}") from None
        return list(row.values()) if isinstance(row, dict) else list(row)

    def ask_safely(self, query: str) -> Sequence[Any]:
        """For one that a missing grant or a timeout may fail, which would abort the transaction."""
        if not self.is_in_transaction:
            return self.ask(query)
        self.ask("SAVEPOINT distrib")
        try:
            row = self.ask(query)
        except NotUnderstoodError:
            with suppress(NotUnderstoodError):
                self.ask("ROLLBACK TO distrib")
                self.ask("RELEASE distrib")
            raise
        self.ask("RELEASE distrib")
        return row


class KnownTables:
    def __init__(self, origin: DatabaseOrigin, described: str) -> None:
        self.origin = origin
        self.catalog = msgspec.json.decode(described, type=catalog.DatabaseCatalog)
        ours = Destination(origin.schema, origin.register)
        self._doubts = {it.name: it.ambiguity or it.fault(ours) for it in self.catalog.tables}
        self._keys = {it.name: it.keys(ours) for it in self.catalog.tables}
        self.watched = frozenset(it.name for it in self.catalog.tables if it.triggers_for(ours))

    def keys_of(self, table: str) -> dict[str, KeyKind]:
        if doubt := self._doubts.get(table, "is not a watched table"):
            raise NotUnderstoodError(f"it read {table}, which {doubt}")
        return self._keys[table]


class DatabaseSource:
    def __init__(self, path: str | None) -> None:
        self._path = path
        #: The catalog is a cached value like any other, and ends with a purge of `WATCHED`.
        self._cache = Cache("distrib.tracking", path=path)

    def lease_start(self) -> float | None:
        """Purges from before this time have come back. None if there is no valid lease."""
        with lock:
            trust = None if process.stand_ins else self._cache._table.read_lease()
            return trust.words[LEASE_START] / 1e6 if trust else None

    def known(self) -> KnownTables | None:
        """Without a query."""
        with lock:
            entry = self._cache._table.find(KnownTables)
            return entry.value if entry else None

    def origin(self) -> DatabaseOrigin:
        path = self._path or default_path()
        if self.lease_start() is None:
            raise NotUnderstoodError(f"no agent vouches for {path}")
        if not (origin := known.origin if (known := self.known()) else read_origin(path)):
            raise NotUnderstoodError(
                f"no table is watched, or {path}.database cannot be read. See `distrib watch`"
            )
        return origin

    def meet(self, connection: AppConnection, origin: DatabaseOrigin) -> tuple[KnownTables, bool]:
        """For a computation's first query on it. Also returns whether it leads to the primary."""
        if _PROBE not in connection.notes:
            connection.notes[_PROBE] = connection.ask_safely(_PROBE)
        database, is_replica = connection.notes[_PROBE]
        if database != origin.database:
            raise NotUnderstoodError("it read another database than that of this node's agent")
        # A function may have written, in a statement that looks like a read.
        if connection.is_in_transaction and not is_replica and connection.ask(_HAS_WRITTEN)[0]:
            raise NotUnderstoodError("its transaction has written")

        def describe() -> KnownTables:
            pass_on(Basis(frozenset([WATCHED]), is_from_primary=not is_replica))
            return KnownTables(origin, connection.ask_safely(catalog.QUERY)[0])

        # Alone, since waiting for another thread could block an event loop.
        known = self._cache.get(KnownTables) or self._cache._fill(KnownTables, describe, (), True)
        return known, not is_replica


#: By the path that caches were given.
sources: dict[str | None, DatabaseSource] = {}


def source_for(cache: Cache) -> DatabaseSource:
    if not sources:
        import_after("django.db.backends.base.base", f"{__package__}.django_hooks")
        import_after("sqlalchemy", f"{__package__}.sqlalchemy_hooks")
        import_after("sqlalchemy.orm", f"{__package__}.session_hooks")
    return sources.get(cache._path) or sources.setdefault(cache._path, DatabaseSource(cache._path))
