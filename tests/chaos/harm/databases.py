"""What can befall the whole database: it is away, or an older copy takes its place."""

import fcntl
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from chaos.shop.prices import file_in_place
from distrib.registry.sql.connections.drivers.wal import remove_foreign_wal
from support.clocks import WallClock, server_clock


class BusyError(Exception):
    """The fault has no victim just now."""


class ServedDatabase:
    def __init__(self, server):
        """Before the server starts."""
        self._server, self._copy = server, server.folder / "copy"
        self.clock, self.client_env = server_clock(server), {}

    def create(self):
        return self._server.create_database()

    @contextmanager
    def away(self):
        self._server.crash()
        yield
        self._server.start()

    def take_copy(self):
        """As a snapshot of its volume would: of one moment, in the middle of its work."""
        main = psutil.Process(self._server._process.pid)
        _signal([main], signal.SIGSTOP)
        _signal(children := main.children(), signal.SIGSTOP)
        subprocess.run(["cp", "-a", self._server.data, self._copy], check=True)
        _signal([*children, main], signal.SIGCONT)

    def fail_over(self):
        with self.away():
            shutil.rmtree(self._server.data)
            self._copy.rename(self._server.data)


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class FileDatabase:
    def __init__(self, folder):
        self._file, self._copy = folder / "distrib.db", folder / "copy.db"
        # SQLite's clock is that of each process which opens it.
        self.clock = WallClock(folder / "clock").shift(0)
        site = Path(__file__).with_name("site")
        self.client_env = {"CHAOS_CLOCK": self.clock.file, "PYTHONPATH": site}

    def create(self):
        return f"sqlite:///{self._file}"

    @contextmanager
    def away(self):
        """Another program holds the write lock. Senders can still read."""
        with closing(sqlite3.connect(self._file, timeout=0.5, isolation_level=None)) as connection:
            try:
                connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:  # a stopped process has the lock
                raise BusyError from None
            yield

    def take_copy(self):
        with closing(sqlite3.connect(self._file, timeout=0.5)) as connection:
            try:
                connection.execute("VACUUM INTO ?", [str(self._copy)])
            except sqlite3.OperationalError:
                self._copy.unlink(missing_ok=True)
                raise BusyError from None

    def fail_over(self):
        with file_in_place(self._file.parent, fcntl.LOCK_EX):
            self._copy.replace(self._file)
            # As distrib does. Our own connections would lay the old file's log over the copy.
            remove_foreign_wal(self._file, self._file.stat().st_ino)
