"""Sees each statement of Django's connections, as it is after any execute wrappers."""

from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

from django.conf import settings
from django.db.backends.utils import CursorWrapper

from distrib.cache.snapshots.django_requests import current_request
from distrib.cache.snapshots.statements import may_write
from distrib.django import waiting
from distrib.django.register import fleet_of_database
from distrib.fleet.watch.broadcast import Broadcast
from distrib.tracking.queries.reading import current_reading
from distrib.tracking.queries.source import AppConnection
from distrib.tracking.queries.writes import note_write

_notes = WeakKeyDictionary[Any, dict[str, Any]]()
_execute, _executemany = CursorWrapper._execute, CursorWrapper._executemany


@wraps(_execute)
def _execute_tracked(cursor: Any, sql: Any, params: Any, *rest: Any) -> Any:
    database = cursor.db
    if reading := current_reading():
        if database.vendor != "postgresql":
            reading.doubt(f"it read the database {database.alias!r}, which is not PostgreSQL")
        elif (driver := database.connection) is not None:
            notes = _notes.setdefault(driver, {})
            connection = AppConnection(notes, driver.cursor, not database.autocommit)
            reading.note(connection, sql, params, None if params is None else "percent")
    result = _execute(cursor, sql, params, *rest)
    if may_write(sql):
        _note_write(database, sql)
    return result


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
    return fleet.purge("distrib:written") if fleet else None


CursorWrapper._execute, CursorWrapper._executemany = _execute_tracked, _executemany_tracked
for _name in "callproc", "copy", "copy_from", "copy_to", "copy_expert", "stream":
    _original = vars(CursorWrapper).get(_name)
    setattr(CursorWrapper, _name, property(partial(_pass_on, _name, _original)))
