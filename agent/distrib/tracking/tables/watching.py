"""`distrib watch`: picks tables, and changes their triggers without stalling their users."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import msgspec
from msgspec import Struct

from distrib.common.text import did_you_mean
from distrib.config import Config
from distrib.errors import RegisterError, SetupError, UsageError
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.link import link_class
from distrib.tracking.tables import triggers
from distrib.tracking.tables.definitions import (
    IS_USERS_SCHEMA,
    PURGES_SCHEMA,
    Destination,
    TableDefinition,
    tables_query,
)

#: While we wait for a table's lock, its other users wait behind us.
_LOCK_TIMEOUT, _PAUSE = "SET LOCAL lock_timeout = '50ms'", 0.25
_IS_BUSY, _IS_DENIED = ("55P03", "40P01"), "42501"
_REFUSALS = {
    "mysql": "MySQL and MariaDB fire no trigger for a cascade or a TRUNCATE",
    "sqlite": "SQLite's triggers would block migrations",
}
#: For gen_random_uuid().
_OLDEST_SERVER = 13


class TableState(Struct):
    table: str
    #: The columns by which a read can depend on single rows.
    keys: list[str]
    #: Why no value that reads it is cached. Empty if all is well.
    problem: str = ""
    #: Whether `distrib watch` would change its triggers.
    is_outdated: bool = False


class WatchedTables:
    def __init__(self, connection: Any, address: Address, register: str) -> None:
        self._connection = connection
        with connection.transaction():
            if address.search_path:
                connection.execute(
                    "SELECT set_config('search_path', %s, true)", [address.search_path]
                )
            ((schema,),) = connection.execute(f"SELECT {PURGES_SCHEMA}")
        if not schema:
            raise SetupError(f"{address} has no table for purges: run `distrib migrate`")
        self.destination = Destination(schema, register)

    def all(self) -> list[TableDefinition]:
        query = tables_query(f"c.relkind IN ('r', 'p', 'v', 'm', 'f') AND {IS_USERS_SCHEMA}")
        return msgspec.convert(self._connection.execute(query).fetchone()[0], list[TableDefinition])

    def states(self) -> list[TableState]:
        """Of the watched tables."""
        ours = self.destination
        return [
            TableState(
                it.full_name,
                list(it.keys(ours)),
                it.fault(ours) or it.ambiguity or "",
                not (it.refusal or triggers.is_current(it, ours)),
            )
            for it in self.all()
            if it.triggers_for(ours)
        ]

    def pick(
        self, patterns: Sequence[str], is_removal: bool
    ) -> tuple[list[TableDefinition], list[TableDefinition]]:
        """The tables to change, and those that a glob passes over."""
        tables, picked = self.all(), {}
        for pattern in patterns:
            found = [it for it in tables if _matches(it, pattern)]
            if not found:
                hint = did_you_mean(pattern, [it.name for it in tables])
                raise UsageError(f"no table matches {pattern!r}{hint}. Nothing was changed")
            for it in found:
                if it.refusal and not is_removal and pattern in (it.name, it.full_name):
                    raise UsageError(f"{it.full_name} {it.refusal}. Nothing was changed")
                picked[it.full_name] = it
        if is_removal:
            return [it for it in picked.values() if it.triggers_for(self.destination)], []
        passed = [it for it in picked.values() if it.refusal]
        return [it for it in picked.values() if not it.refusal], passed

    def statements(self, table: TableDefinition, is_removal: bool) -> list[str]:
        """For one transaction. None if the table needs no change."""
        if is_removal:
            return [_LOCK_TIMEOUT, *triggers.unwatching(table, self.destination)]
        if triggers.is_current(table, self.destination):
            return []
        return [_LOCK_TIMEOUT, *triggers.watching(table, self.destination)]

    def script(self, tables: Sequence[TableDefinition], is_removal: bool) -> str:
        changes = filter(None, (self.statements(it, is_removal) for it in tables))
        blocks = [*(["BEGIN", *it, "COMMIT"] for it in changes), [triggers.TIDYING]]
        return "\n".join("".join(f"{it};\n" for it in block) for block in blocks)

    def change(
        self, tables: Sequence[TableDefinition], is_removal: bool, wait: float
    ) -> list[TableDefinition]:
        """Returns the tables that were still busy after `wait` seconds."""
        until = time.monotonic() + wait
        while True:
            tables = [it for it in tables if not self._try(it, self.statements(it, is_removal))]
            if not tables or time.monotonic() + _PAUSE > until:
                self._connection.execute(triggers.TIDYING)
                return tables
            time.sleep(_PAUSE)

    def _try(self, table: TableDefinition, statements: list[str]) -> bool:
        import psycopg

        try:
            if statements:  # as one message, so that no lock is held while it travels
                self._connection.execute(";\n".join(statements))
        except psycopg.Error as error:
            if error.sqlstate == _IS_DENIED:
                raise SetupError(
                    f"cannot change {table.full_name}: {error.diag.message_primary}. Log in as its "
                    "owner, who needs INSERT on distrib_purges and CREATE on that table's schema, "
                    "or give the output of --sql to an administrator"
                ) from None
            if error.sqlstate not in _IS_BUSY:
                raise
            return False
        return True


def _matches(table: TableDefinition, pattern: str) -> bool:
    name = table.full_name if "." in pattern else table.name
    return pattern in (table.name, table.full_name) or fnmatchcase(name, pattern)


@contextmanager
def open_tables(config: Config) -> Iterator[WatchedTables]:
    address = Address.from_config(config)
    if why := _REFUSALS.get(address.kind):
        raise UsageError(f"watch needs PostgreSQL: {why}. Purge by tags there")
    with closing(link_class(address).connect(address, 30)) as connection:
        import psycopg

        if connection.info.server_version < _OLDEST_SERVER * 10_000:
            raise UsageError(f"watch needs PostgreSQL {_OLDEST_SERVER} or newer")
        connection.autocommit = True
        try:
            yield WatchedTables(connection, address, config.register.name)
        except psycopg.Error as error:
            raise RegisterError(f"{address}: {str(error).splitlines()[0]}") from None
