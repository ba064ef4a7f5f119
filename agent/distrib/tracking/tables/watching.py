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
    IS_OURS,
    IS_USERS_SCHEMA,
    PURGES_SCHEMA,
    WATCHED_OIDS,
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
_ALL_OIDS = (
    "SELECT c.oid FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n"
    f" ON n.oid = c.relnamespace WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND {IS_USERS_SCHEMA}"
)
#: For gen_random_uuid().
_OLDEST_SERVER = 13


class TableState(Struct):
    table: str
    #: The columns by which a read can depend on single rows.
    keys: list[str]
    #: Why no value that reads it is cached. Empty if all is well.
    problem: str = ""
    #: Whether it would help to run `distrib watch` on it again.
    is_outdated: bool = False


class Unchanged(Struct):
    table: str
    #: What the server said of a missing right. None if the table was busy.
    denial: str | None = None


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
            raise SetupError(
                f"{address} has no table for purges that this login can see: "
                "run `distrib migrate`, or grant USAGE on its schema"
            )
        self.destination = Destination(schema, register)
        functions = connection.execute(f"SELECT proname FROM pg_catalog.pg_proc p WHERE {IS_OURS}")
        self._functions = {name for (name,) in functions}

    def _tables(self, oids: str) -> list[TableDefinition]:
        ((described,),) = self._connection.execute(tables_query(oids))
        return msgspec.convert(described, list[TableDefinition])

    def states(self) -> list[TableState]:
        """Of the watched tables."""
        tables = self._tables(WATCHED_OIDS)
        return [self._state(it) for it in tables if it.triggers_for(self.destination)]

    def _state(self, table: TableDefinition) -> TableState:
        ours, lasting = self.destination, table.refusal or table.ambiguity
        is_outdated = not (lasting or triggers.is_current(table, ours))
        problem = lasting or table.fault(ours) or ""
        return TableState(table.full_name, list(table.keys(ours)), problem, is_outdated)

    def pick(
        self, patterns: Sequence[str], is_removal: bool
    ) -> tuple[list[TableDefinition], list[TableDefinition]]:
        """The tables to change, and those that a glob passes over."""
        tables, picked = self._tables(_ALL_OIDS), {}
        for pattern in patterns:
            found = [it for it in tables if _matches(it, pattern)]
            if not found:
                hint = did_you_mean(pattern, [it.name for it in tables])
                raise UsageError(f"no table matches {pattern!r}{hint}. Nothing was changed")
            for it in found:
                if it.refusal and not is_removal and pattern in (it.name, it.full_name):
                    raise UsageError(
                        f"{it.full_name} {it.refusal}. Nothing was changed. "
                        "Leave it out, and purge the values that read it by tags"
                    )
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
        return [_LOCK_TIMEOUT, *triggers.watching(table, self.destination, self._functions)]

    def script(self, tables: Sequence[TableDefinition], is_removal: bool) -> str:
        changes = filter(None, (self.statements(it, is_removal) for it in tables))
        blocks = [["BEGIN", *it, "COMMIT"] for it in changes]
        blocks.append([triggers.tidying(self.destination)])
        return "\n".join("".join(f"{it};\n" for it in block) for block in blocks)

    def change(
        self, tables: Sequence[TableDefinition], is_removal: bool, wait: float
    ) -> list[Unchanged]:
        """A table that is busy for `wait` seconds, or another login's, holds up no other."""
        until, failed = time.monotonic() + wait, dict[str, Unchanged]()
        while True:
            for it in tables:
                failed.pop(it.full_name, None)
                if failure := self._try(it, self.statements(it, is_removal)):
                    failed[it.full_name] = failure
            busy = {it.table for it in failed.values() if not it.denial}
            tables = [it for it in tables if it.full_name in busy]
            if not tables or time.monotonic() + _PAUSE > until:
                self._connection.execute(triggers.tidying(self.destination))
                return list(failed.values())
            time.sleep(_PAUSE)

    def _try(self, table: TableDefinition, statements: list[str]) -> Unchanged | None:
        import psycopg

        try:
            if statements:  # as one message, so that no lock is held while it travels
                self._connection.execute(";\n".join(statements))
        except psycopg.Error as error:
            if error.sqlstate == _IS_DENIED:
                return Unchanged(table.full_name, error.diag.message_primary)
            if error.sqlstate in _IS_BUSY:
                return Unchanged(table.full_name)
            raise
        return None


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
            kind = SetupError if error.sqlstate == _IS_DENIED else RegisterError
            raise kind(f"{address}: {str(error).splitlines()[0]}") from None
