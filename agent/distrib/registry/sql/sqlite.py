"""SQLite: a private file in WAL mode, shared by the processes of one machine."""

import os
import random
import sqlite3
import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, Column, ColumnElement, Insert, bindparam, func
from sqlalchemy.dialects import sqlite

from distrib.errors import RegisterError, SetupError
from distrib.registry.sql.address import Address
from distrib.registry.sql.link import (
    STORED,
    DuplicateKeyError,
    Link,
    Reply,
    Step,
    failure,
    missing_schema,
)
from distrib.registry.sql.schema import messages

_SETUP_FAULTS = {sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY}


class SqliteLink(Link):
    dialect = sqlite.dialect(paramstyle="qmark")
    engine_url = "sqlite://"
    now = bindparam("now", type_=BigInteger)
    migration_lock = "BEGIN IMMEDIATE"

    def __init__(self, address: Address, timeout: float) -> None:
        super().__init__(address, timeout)
        self.driver.text_factory = bytes
        self._durable: bool | None = None

    @classmethod
    def connect(cls, address: Address, timeout: float) -> sqlite3.Connection:
        assert address.file
        if not os.path.exists(address.file):
            raise missing_schema(address)
        try:
            return sqlite3.connect(
                address.file, timeout=timeout, isolation_level=None, check_same_thread=False
            )
        except sqlite3.Error as error:
            raise failure(address, error, SetupError) from None

    @classmethod
    def upsert(cls) -> Insert:
        insert = sqlite.insert(messages)
        return insert.on_conflict_do_update(
            index_elements=messages.primary_key,
            set_={name: insert.excluded[name] for name in STORED},
        )

    @classmethod
    def length(cls, column: Column[Any]) -> ColumnElement[int]:
        return func.length(column)

    def begin(self, step: Step) -> Reply:
        return self._run([step], durable=True, commit=False)[0]

    def run(self, steps: Sequence[Step], durable: bool = True) -> list[Reply]:
        return self._run(steps, durable, commit=True)

    def _run(self, steps: Sequence[Step], durable: bool, commit: bool) -> list[Reply]:
        try:
            if not self.driver.in_transaction and any(step.statement.writes for step in steps):
                self._lock(durable)
            replies = [self._execute(step) for step in steps]
            if commit:
                self.driver.commit()
        except sqlite3.Error as error:
            self.driver.rollback()
            raise self._explain(error) from None
        return replies

    def _lock(self, durable: bool) -> None:
        if durable != self._durable:
            self.driver.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        # SQLite's own wait grows to 100 ms a try, which starves whoever has waited longest.
        self.driver.execute("PRAGMA busy_timeout = 0")
        try:
            retry_while_busy(self.driver, "BEGIN IMMEDIATE", self.timeout)
        finally:
            self.driver.execute(f"PRAGMA busy_timeout = {self.timeout * 1000:.0f}")

    def _execute(self, step: Step) -> Reply:
        statement, params = step
        if isinstance(params, list):
            cursor = self.driver.executemany(statement.text, map(statement.values, params))
        else:
            params["now"] = time.time_ns() // 1000
            cursor = self.driver.execute(statement.text, statement.values(params))
        return Reply(cursor.fetchall(), cursor.rowcount)

    def _explain(self, error: sqlite3.Error) -> RegisterError:
        if "no such table" in str(error):
            return missing_schema(self.address)
        if isinstance(error, sqlite3.IntegrityError):
            return failure(self.address, error, DuplicateKeyError)
        is_setup = getattr(error, "sqlite_errorcode", 0) & 0xFF in _SETUP_FAULTS
        return failure(self.address, error, SetupError if is_setup else RegisterError)


def retry_while_busy(driver: sqlite3.Connection, statement: str, timeout: float) -> None:
    started = time.monotonic()
    while True:
        try:
            driver.execute(statement)
        except sqlite3.OperationalError as error:
            waited = time.monotonic() - started
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or waited > timeout:
                raise
            time.sleep(random.uniform(0.0002, min(0.001 + waited / 4, 0.01)))
        else:
            return


def create_file(address: Address, timeout: float) -> None:
    """SQLite gives its -wal and -shm files the mode of the database."""
    assert address.file
    try:
        address.file.parent.mkdir(parents=True, exist_ok=True)
        # Opening a file that exists, to close it again, would drop this process's locks on it.
        if not address.file.exists():
            address.file.touch(mode=0o600)
        driver = SqliteLink.connect(address, timeout)
        try:
            retry_while_busy(driver, "PRAGMA journal_mode = WAL", timeout)
        finally:
            driver.close()
    except (OSError, sqlite3.Error) as error:
        raise failure(address, error, SetupError) from None


LINK = SqliteLink
