"""Tells whether any of many paths has changed, at a cost that does not grow with their number.

Linux queues an inotify event before the call that caused it returns, so an empty queue proves that
nothing has changed. A path that inotify cannot cover, as on NFS, is compared on each check.
"""

from __future__ import annotations

import ctypes
import os
import select
import stat
import struct
from collections.abc import Callable

_MODIFY, _ATTRIB, _MOVE, _CREATE, _DELETE = 0x2, 0x4, 0xC0, 0x100, 0x200
_MASK_ADD = 0x2000_0000
# The watch, what happened, a cookie and the length of the name that follows.
_EVENT = struct.Struct("iIII")
# File systems that change only through this kernel, by their number in statfs(2).
_LOCAL = {
    0xEF53: "ext4",
    0x58465342: "xfs",
    0x9123683E: "btrfs",
    0x2FC12FC1: "zfs",
    0xF2F52010: "f2fs",
    0x01021994: "tmpfs",
    0x794C7630: "overlay",
    0x73717368: "squashfs",
}
_CODE = (".py", ".pyc", ".so", ".pth", ".dist-info", ".egg-info", ".egg-link")
_MOST_LINKS = 40


class Watches:
    def __init__(self, libc: ctypes.CDLL) -> None:
        self._libc = libc
        self._inotify: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poller = select.poll()
        if self._inotify >= 0:
            self._poller.register(self._inotify, select.POLLIN)
        self._poller.register(os.open("/proc/self/mounts", os.O_RDONLY), select.POLLPRI)
        self._resolved = {"/": "/"}
        self._watches: dict[str, int | None] = {}
        #: By watch, the entries that matter in a folder. A watch on a file is not listed.
        self._names: dict[int, set[str]] = {}
        self._searched: set[int] = set()
        #: To compare when the mounts change, which inotify does not report.
        self._identities: dict[str, object] = {}
        self._compared: dict[tuple[Callable[[str], object], str], object] = {}

    def add(self, path: str, links: int = 0) -> str:
        """Watches the path, and each folder and link on the way to it. Returns its real path."""
        if not path.startswith("/"):
            path = os.path.join(os.getcwd(), path)
        if path not in self._resolved:
            above, _, name = path.rpartition("/")
            self._resolved[path] = self._add_entry(self.add(above or "/", links), name, links)
        return self._resolved[path]

    def add_search(self, folder: str, module: str) -> None:
        """Watches a folder in which imports look for `module`, for code that comes or goes."""
        folder = self.add(folder)
        watch = self._watch_folder(folder)
        if watch is not None:
            self._searched.add(watch)
            self._names[watch].add(module)
        elif os.path.isdir(folder):  # `add` notices if a missing one appears
            self._compare(_importable, folder)

    def have_changed(self) -> bool:
        while ready := self._poller.poll(0):
            for descriptor, _ in ready:
                if self._read_events() if descriptor == self._inotify else self._is_remounted():
                    return True
        return any(read(path) != was for (read, path), was in list(self._compared.items()))

    def _is_remounted(self) -> bool:
        return any(_identity(path) != was for path, was in list(self._identities.items()))

    def _add_entry(self, folder: str, name: str, links: int) -> str:
        path = os.path.normpath(os.path.join(folder, name))
        if name in ("", ".", ".."):
            return path
        watch = self._watch_folder(folder)
        if watch is None:
            self._compare(_identity, path)
        else:
            self._names[watch].add(name)
        self._identities.setdefault(path, _identity(path))
        try:
            mode = os.lstat(path).st_mode
            if stat.S_ISLNK(mode) and links < _MOST_LINKS:
                return self.add(os.path.join(folder, os.readlink(path)), links + 1)
        except OSError:
            return path
        # The file's own watch also sees a write through another hard link or a bind mount.
        if stat.S_ISREG(mode) and self._watch(path, _MODIFY | _ATTRIB) is None:
            self._compare(_identity, path)
        return path

    def _watch_folder(self, folder: str) -> int | None:
        if folder not in self._watches:
            watch = self._watch(folder, _MOVE | _CREATE | _DELETE)
            if watch is not None:
                self._names.setdefault(watch, set())
            self._watches[folder] = watch
        return self._watches[folder]

    def _watch(self, path: str, events: int) -> int | None:
        name, status = os.fsencode(path), (ctypes.c_ulong * 32)()
        if self._libc.statfs(name, status) or status[0] not in _LOCAL:
            return None
        watch: int = self._libc.inotify_add_watch(self._inotify, name, events | _MASK_ADD)
        return watch if watch >= 0 else None

    def _compare(self, read: Callable[[str], object], path: str) -> None:
        if (read, path) not in self._compared:
            self._compared[read, path] = read(path)

    def _read_events(self) -> bool:
        """Whether one matters. One without a name is about a file, or says that some were lost."""
        data, at = os.read(self._inotify, 64 * 1024), 0
        while at < len(data):
            watch, _, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            name = os.fsdecode(data[at - length : at].rstrip(b"\0"))
            if not name or name in self._names.get(watch, ()):
                return True
            if watch in self._searched and name.endswith(_CODE):
                return True
        return False


def _identity(path: str) -> object:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):  # its times change with any entry
        return status.st_dev, status.st_ino
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _importable(folder: str) -> object:
    try:
        names = set(os.listdir(folder)) - {"__pycache__"}
    except OSError:
        return None
    return {name for name in names if name.isidentifier() or name.endswith(_CODE)}
