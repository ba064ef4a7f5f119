"""A value that is cached inside a transaction may show changes that are never committed.

A rollback sends no purge, so this process drops such values itself when the transaction ends.
"""

from typing import Any
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from distrib.cache import purge_process
from distrib.fleet.model.scopes import Scope

_scopes: WeakKeyDictionary[sa.Connection, list[Scope]] = WeakKeyDictionary()


def purge_here_at_end(scope: Scope, within: Any) -> None:
    """Only SQLAlchemy tells when a transaction ends."""
    connection = within.connection() if hasattr(within, "flush") else within
    connection = getattr(connection, "sync_connection", connection)
    if not isinstance(connection, sa.Connection):
        return
    if connection not in _scopes:
        sa.event.listen(connection, "rollback_savepoint", _purge_here)
        sa.event.listen(connection, "rollback", _end)
        sa.event.listen(connection, "commit", _end)  # which may fail
    _scopes.setdefault(connection, []).append(scope)


def _purge_here(connection: sa.Connection, *_: object) -> None:
    for scope in _scopes[connection]:
        purge_process(scope.tags, scope.urls)


def _end(connection: sa.Connection) -> None:
    _purge_here(connection)
    _scopes[connection].clear()
