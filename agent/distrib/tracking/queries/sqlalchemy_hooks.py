"""Sees each statement of SQLAlchemy's connections, async ones too."""

import sys
from types import MethodType
from typing import Any

from sqlalchemy import Connection, Engine, Pool, event

from distrib.cache.snapshots.libraries import after
from distrib.cache.snapshots.statements import may_write
from distrib.tracking.queries.reading import current_reading
from distrib.tracking.queries.source import AppConnection
from distrib.tracking.queries.writes import always, note_write

_STYLES = {"format": "percent", "pyformat": "percent", "numeric_dollar": "dollar"}


def _note_read(statement: str, params: Any, context: Any) -> None:
    if not ((reading := current_reading()) and context):  # without one, it is part of a write
        return
    connection, dialect = context.root_connection, context.dialect
    if not connection._allow_autobegin:  # the dialect is getting to know its server
        return
    if dialect.name != "postgresql" or dialect.paramstyle not in _STYLES:
        reading.doubt(f"it read through {dialect.name}+{dialect.driver}, which cannot be tracked")
        return
    pooled, is_in_transaction = connection.connection, not connection._is_autocommit_isolation()
    style = None if params is None else _STYLES[dialect.paramstyle]
    reading.note(
        AppConnection(pooled.info, pooled.cursor, is_in_transaction), statement, params, style
    )


# The dialect's events come after the connection's, whose listeners may rewrite a statement.
@event.listens_for(Engine, "do_execute")
def _note_execute(cursor: Any, statement: str, params: Any, context: Any) -> None:
    _note_read(statement, params, context)


@event.listens_for(Engine, "do_execute_no_params")
def _note_execute_plain(cursor: Any, statement: str, context: Any) -> None:
    _note_read(statement, None, context)


@event.listens_for(Engine, "do_executemany")
def _note_execute_many(*_: object) -> None:
    if reading := current_reading():
        reading.doubt("it used a cursor's executemany()")


@event.listens_for(Engine, "after_cursor_execute")
def _note_write(connection: Connection, cursor: Any, statement: str, *_: object) -> None:
    if connection.dialect.name == "postgresql" and may_write(statement):
        # A server's thread goes on to other visitors, who must not all miss for this one's write.
        request = _flask_request()
        note_write(statement, always if request is None else MethodType(_is_served, request))


def _flask_request() -> object:
    flask = sys.modules.get("flask")
    return flask.request._get_current_object() if flask and flask.has_request_context() else None


def _is_served(request: object) -> bool:
    return _flask_request() is request


@event.listens_for(Engine, "handle_error")
def _note_error(context: Any) -> None:
    """The computation may catch it and return a fallback, which no purge would end."""
    if (reading := current_reading()) and not context.is_pre_ping:
        reading.doubt(f"the database failed: {type(context.original_exception).__name__}")


def _note_checkout(_: Pool, has_succeeded: bool) -> None:
    """A pool's timeout has no event."""
    if not has_succeeded and (reading := current_reading()):
        reading.doubt("it got no connection to the database")


after(Pool, "connect", _note_checkout)
