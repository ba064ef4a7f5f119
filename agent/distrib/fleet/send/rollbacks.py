"""A value that is cached inside a transaction may show changes that are never committed.

A rollback sends no purge, so this process drops such values itself when the transaction ends.
"""

from typing import Any
from weakref import WeakKeyDictionary, finalize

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
        scopes = _scopes[connection] = list[Scope]()

        def end(*_: object) -> None:
            _purge_here(scopes)
            scopes.clear()

        sa.event.listen(connection, "rollback_savepoint", lambda *_: _purge_here(scopes))
        sa.event.listen(connection, "rollback", end)
        sa.event.listen(connection, "commit", end)  # which may fail
        finalize(connection, end)  # the pool rolls back a connection that is just dropped
    _scopes[connection].append(scope)


def _purge_here(scopes: list[Scope]) -> None:
    for scope in scopes:
        purge_process(scope.tags, scope.urls)
