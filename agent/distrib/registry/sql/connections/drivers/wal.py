"""Keeps the write-ahead log of a replaced SQLite file away from the file that replaces it.

SQLite finds its -wal and -shm files by name. After `mv restored.db distrib.db` it would lay the
old file's pages over the new one. So each connection locks one byte of the log, at the offset of
its database's inode number, and any process can tell whose log it is.
"""

import fcntl
import os
import struct
import sys
from contextlib import closing, suppress
from pathlib import Path

#: Linux's `struct flock`: type, whence, start, length, pid.
_FLOCK = struct.Struct("hhqqi4x")
_OFFSETS = 2**62


def inode(path: Path | str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


class Wal:
    """SQLite itself takes no lock on the -wal file, so closing it drops none of SQLite's."""

    def __init__(self, database: Path) -> None:
        self._path, self._index = f"{database}-wal", f"{database}-shm"
        self._file = open(self._path, "rb", buffering=0)  # noqa: SIM115
        self._inode = os.fstat(self._file.fileno()).st_ino
        self._index_inode: int | None = None

    @property
    def size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    @property
    def is_in_place(self) -> bool:
        return inode(self._path) == self._inode

    def mark(self, owner: int) -> None:
        """Mark the log as that of the inode `owner`, until `close`. SQLite must have opened it."""
        self._index_inode = inode(self._index)
        if sys.platform == "linux":
            lock = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, owner % _OFFSETS, 1, 0)
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, lock)

    def is_marked_by_other_than(self, owner: int) -> bool:
        if sys.platform != "linux":
            return False
        anywhere = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        kind, _, start, _, _ = _FLOCK.unpack(fcntl.fcntl(self._file, fcntl.F_OFD_GETLK, anywhere))
        return bool(kind != fcntl.F_UNLCK and start != owner % _OFFSETS)

    def remove(self) -> None:
        """Unlinks the files only if they are still ours: a new database may reuse the names."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            is_in_place = self.is_in_place
            # While we use the -shm file, no other file can have its inode number.
            if is_in_place or (self._index_inode and inode(self._index) == self._index_inode):
                Path(self._index).unlink(missing_ok=True)
            if is_in_place:
                Path(self._path).unlink(missing_ok=True)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        self._file.close()


def remove_foreign_wal(database: Path, owner: int) -> None:
    """Call it before SQLite opens the database, whose inode is `owner`."""
    with suppress(FileNotFoundError), closing(Wal(database)) as wal:
        if wal.is_marked_by_other_than(owner):
            wal.remove()
