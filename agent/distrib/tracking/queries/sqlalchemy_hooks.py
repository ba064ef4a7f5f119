"""Sees each statement of SQLAlchemy's connections, async ones too."""

from typing import Any

from sqlalchemy import Connection, Engine, event

from distrib.cache.snapshots.statements import may_write
from distrib.tracking.queries.reading import current_reading
from distrib.tracking.queries.source import AppConnection
from distrib.tracking.queries.writes import note_write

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
        note_write(statement)
