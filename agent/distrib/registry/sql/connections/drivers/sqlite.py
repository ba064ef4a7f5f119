"""SQLite: a private file in WAL mode, shared by the processes of one machine."""

import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from distrib.common.backoff import backoff
from distrib.errors import RegisterError, SetupError
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.drivers.wal import Wal, inode, remove_foreign_wal
from distrib.registry.sql.connections.failures import DuplicateKeyError, failure, missing_schema
from distrib.registry.sql.connections.link import Link, Reply, Step

_SETUP_FAULTS = {sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY}
#: A log is checkpointed when it has grown past this, and cut back to it when it is reset.
_WAL_BYTES = 4 * 2**20
_CHECKPOINT_WAIT = 0.05


class SqliteLink(Link):
    kind = "sqlite"
    engine_url = "sqlite://"
    migration_lock = "BEGIN IMMEDIATE"

    def __init__(self, address: Address, timeout: float) -> None:
        assert address.path
        self._path, self._file = str(address.path), Path(os.path.realpath(address.path))
        self._inode = inode(self._file) or 0
        self._wal: Wal | None = None
        super().__init__(address, timeout)
        self.driver.text_factory = bytes
        self._durable: bool | None = None
        try:
            # This reads the file, which opens its log.
            (mode,) = self.driver.execute("PRAGMA journal_mode").fetchone()
            self.driver.execute("PRAGMA wal_autocheckpoint = 0")  # see _checkpoint
            self.driver.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")
            # SQLite's own wait grows to 100 ms a try, which starves whoever has waited longest.
            self.driver.execute("PRAGMA busy_timeout = 0")
            if mode == b"wal":
                self._mark_wal()
        except (sqlite3.Error, OSError) as error:
            self.close()
            raise self._explain(error) from None

    def _mark_wal(self) -> None:
        retry_while_busy(self.driver, "PRAGMA schema_version", self.timeout).fetchall()
        self._wal = Wal(self._file)
        self._wal.mark(self._inode)

    def is_usable(self) -> bool:
        """False once the file or its log has been replaced, as by a restore."""
        if self.closed or inode(self._path) != self._inode:
            return False
        return self._wal is None or self._wal.is_in_place

    def close(self) -> None:
        wal, self._wal = self._wal, None
        if wal and inode(self._file) != self._inode:
            # SQLite does not clean up the log of a file that has moved. Checkpoint it, so that the
            # moved file is complete, then remove it, so that the new file does not replay it.
            with suppress(sqlite3.Error):
                self.driver.rollback()
                self.driver.execute("PRAGMA wal_checkpoint(FULL)")
            with suppress(OSError):
                wal.remove()
        super().close()
        if wal:
            wal.close()

    @staticmethod
    def connect(address: Address, timeout: float) -> sqlite3.Connection:
        assert address.path
        file = Path(os.path.realpath(address.path))
        if (found := inode(file)) is None:
            raise missing_schema(address)
        try:
            remove_foreign_wal(file, found)
            return sqlite3.connect(
                file, timeout=timeout, isolation_level=None, check_same_thread=False
            )
        except (sqlite3.Error, OSError) as error:
            raise failure(address, error, SetupError) from None

    def begin(self, step: Step) -> Reply:
        return self.run([step], commit=False)[0]

    def run(self, steps: Sequence[Step], durable: bool = True, commit: bool = True) -> list[Reply]:
        try:
            for step in steps:
                if step.statement.writes and not self.driver.in_transaction:
                    self._lock(durable)
            replies = [self._execute(step) for step in steps]
            if commit and self.driver.in_transaction:
                self.driver.commit()
                if self._wal and self._wal.size > _WAL_BYTES:
                    self._checkpoint()
        except (sqlite3.Error, OSError) as error:
            self.driver.rollback()
            raise self._explain(error) from None
        return replies

    def _checkpoint(self) -> None:
        """Up to SQLite 3.51.2, a checkpoint that begins while another connection resets the log
        can corrupt the file. Only a writer resets it, so a second connection holds the write lock.
        If that fails, the next commit tries again."""
        with (
            suppress(sqlite3.Error, RegisterError),
            closing(self.connect(self.address, 0)) as guard,
        ):
            retry_while_busy(guard, "BEGIN IMMEDIATE", _CHECKPOINT_WAIT)
            self.driver.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _lock(self, durable: bool) -> None:
        if self._wal is None:  # a copy made by VACUUM INTO or from a dump is not in WAL mode
            retry_while_busy(self.driver, "PRAGMA journal_mode = WAL", self.timeout)
            self._mark_wal()
        if durable != self._durable:
            flush = f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}"
            retry_while_busy(self.driver, flush, self.timeout)
            self._durable = durable
        retry_while_busy(self.driver, "BEGIN IMMEDIATE", self.timeout)

    def _execute(self, step: Step) -> Reply:
        statement, params = step.statement, step.params
        if isinstance(params, list):
            cursor = self.driver.executemany(statement.text, map(statement.values, params))
        else:
            params["now"] = time.time_ns() // 1000
            values = statement.values(params)
            cursor = retry_while_busy(self.driver, statement.text, self.timeout, values)
        return Reply(cursor.fetchall(), cursor.rowcount)

    def _explain(self, error: Exception) -> RegisterError:
        if "no such table" in str(error):
            return missing_schema(self.address)
        if isinstance(error, sqlite3.IntegrityError):
            return failure(self.address, error, DuplicateKeyError)
        is_setup = getattr(error, "sqlite_errorcode", 0) & 0xFF in _SETUP_FAULTS
        return failure(self.address, error, SetupError if is_setup else RegisterError)


def retry_while_busy(
    driver: sqlite3.Connection, statement: str, timeout: float, values: Sequence[Any] = ()
) -> sqlite3.Cursor:
    deadline, tries = time.monotonic() + timeout, 0
    while True:
        try:
            return driver.execute(statement, values)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        # Most locks are held briefly, so the pause doubles only at every fourth try.
        time.sleep(backoff(tries // 4, 0.001, 0.01, jitter=0.9))
        tries += 1


def create_file(address: Address, timeout: float) -> None:
    """SQLite gives its -wal and -shm files the mode of the database."""
    assert address.file
    try:
        address.file.parent.mkdir(parents=True, exist_ok=True)
        # Opening a file that exists, to close it again, would drop this process's locks on it.
        if not address.file.exists():
            address.file.touch(mode=0o600)
        with closing(SqliteLink.connect(address, timeout)) as driver:
            retry_while_busy(driver, "PRAGMA journal_mode = WAL", timeout)
    except (OSError, sqlite3.Error) as error:
        raise failure(address, error, SetupError) from None


LINK = SqliteLink
