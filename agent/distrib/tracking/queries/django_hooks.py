"""Sees each statement of Django's connections, as it is after any execute wrappers."""

from contextlib import suppress
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorDebugWrapper, CursorWrapper
from django.db.utils import DatabaseErrorWrapper

from distrib.cache.snapshots.django_requests import current_request
from distrib.cache.snapshots.libraries import before
from distrib.cache.snapshots.statements import may_write
from distrib.django import waiting
from distrib.django.apart import in_thread, on_another_connection
from distrib.django.register import database_alias, fleet_of_database
from distrib.fleet.watch.broadcast import Broadcast
from distrib.tracking.explaining import NotUnderstoodError
from distrib.tracking.queries.reading import current_reading, unseen
from distrib.tracking.queries.source import AppConnection, sources
from distrib.tracking.queries.writes import note_write

_notes = WeakKeyDictionary[Any, dict[str, Any]]()
_execute, _executemany = CursorWrapper._execute, CursorWrapper._executemany


@wraps(_execute)
def _execute_tracked(cursor: Any, sql: Any, params: Any, *rest: Any) -> Any:
    database = cursor.db
    text = sql if isinstance(sql, str) else _text_of(sql, database)
    if reading := current_reading():
        if database.vendor != "postgresql":
            reading.doubt(f"it read the database {database.alias!r}, which is not PostgreSQL")
        elif database.connection is not None:
            reading.note(_described(database), text, params, None if params is None else "percent")
    result = _execute(cursor, sql, params, *rest)
    if may_write(text):
        _note_write(database, text)
    return result


def _text_of(sql: Any, database: Any) -> object:
    """Of bytes, or of a statement that was put together with psycopg's `sql`."""
    try:
        return sql.decode() if isinstance(sql, bytes) else sql.as_string(database.connection)
    except Exception:  # then it is not understood
        return sql


def _described(database: Any) -> AppConnection:
    driver = database.connection
    return AppConnection(_notes.setdefault(driver, {}), driver.cursor, not database.autocommit)


@wraps(_executemany)
def _executemany_tracked(cursor: Any, sql: Any, *rest: Any) -> Any:
    _doubt("executemany")
    result = _executemany(cursor, sql, *rest)
    _note_write(cursor.db, sql)
    return result


def _doubt(method: str) -> None:
    if reading := current_reading():
        reading.doubt(f"it used a cursor's {method}()")


def _pass_on(name: str, original: Any, cursor: Any) -> Any:
    """For the methods that run a statement without `execute`."""
    _doubt(name)
    if name != "stream":
        _note_write(cursor.db, None)
    return original.__get__(cursor) if original else getattr(cursor.cursor, name)


def _note_copy(cursor: Any, *_: object, **options: object) -> None:
    """With DEBUG, PostgreSQL's cursor has methods of its own for COPY. Only they give no option."""
    if not options:
        _doubt("copy")
        _note_write(cursor.db, None)


def _note_error(_: object, kind: type | None, *__: object) -> None:
    """The computation may catch it and return a fallback, which no purge would end."""
    if kind and issubclass(kind, Exception) and (reading := current_reading()):
        reading.doubt(f"the database failed: {kind.__name__}")


def _note_write(database: Any, sql: object) -> None:
    if database.vendor != "postgresql":
        return
    if not (request := current_request()):
        note_write(sql)
    elif note_write(sql, request.is_open):  # its response waits for the purge instead
        waiting.note(_purge_after_writes)


def _purge_after_writes() -> Broadcast | None:
    """Nodes apply purges in order, so one that has applied this has applied the triggers' too."""
    fleet = getattr(settings, "DISTRIB_FLEET", None) or fleet_of_database()
    purge = fleet.purge("distrib:written") if fleet else None
    # Until a process knows the watched tables, any write counts. It may never make a tracked value.
    if not all(it.known() for it in list(sources.values())):
        in_thread(partial(on_another_connection, connections[database_alias()], _learn_tables))
    return purge


def _learn_tables(database: Any) -> None:
    for source in list(sources.values()):
        with suppress(NotUnderstoodError):
            origin = source.origin()
            database.ensure_connection()
            source.meet(_described(database), origin)


CursorWrapper._execute, CursorWrapper._executemany = _execute_tracked, _executemany_tracked
# What sets a new connection up, such as the look for hstore's type, is the same for all values.
BaseDatabaseWrapper.connect = unseen()(BaseDatabaseWrapper.connect)
before(DatabaseErrorWrapper, "__exit__", _note_error)
before(CursorDebugWrapper, "debug_sql", _note_copy)
for _name in "callproc", "copy", "copy_from", "copy_to", "copy_expert", "stream":
    _original = vars(CursorWrapper).get(_name)
    setattr(CursorWrapper, _name, property(partial(_pass_on, _name, _original)))
