"""Every page of one cache, kept up to date through inotify.

A folder is watched before it is listed, so no file falls between the two. Whenever notices may have
been lost, the index is built anew. The kernel keeps only so many notices, so they are also applied
during a build.
"""

import errno
import os
import re
from contextlib import suppress

from . import inotify
from .files import Page, read_page

_CACHE_FILE = re.compile(r"[0-9a-f]{32}")
_TEMP_FILE = re.compile(r"([0-9a-f]{32}\.)?\d{10}")
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR)
_LOST_FOLDER = inotify.IGNORED | inotify.MOVE_SELF
#: Long work reads the notices after this many files.
FILES_PER_TURN = 256


class Index:
    """With `sample`, it watches nothing and stops at about that many files."""

    def __init__(self, sample: int | None = None) -> None:
        #: By the file's path.
        self.pages: dict[str, Page] = {}
        #: A file that nginx did not write, if there is one.
        self.stranger: str | None = None
        self.watcher: inotify.Inotify | None = None
        self._sample = sample
        self._root: tuple[str, int, int] | None = None
        self._unread_folders: list[str] = []
        self._has_overflowed = False

    def update(self, root: str) -> None:
        """Afterwards it has every file that was in place before the call."""
        status = os.stat(root)
        identity = root, status.st_dev, status.st_ino
        self._catch_up()
        if self.watcher and self._root == identity and not self._has_overflowed:
            return
        self._stop_watching()
        self._root, self.stranger, self._has_overflowed = identity, None, False
        self.pages.clear()
        with suppress(OSError):
            self.watcher = None if self._sample else inotify.Inotify()
        self._unread_folders = [root]
        try:
            self._read_folders()
        except OSError:
            self._stop_watching()
            raise

    def follow(self) -> None:
        """Applies the notices that have come. If it cannot, the next `update` reads every file."""
        self._catch_up()
        if self.watcher and self._root and self._has_overflowed:  # now, so that no purge waits
            try:
                self.update(self._root[0])
            except OSError:
                self._stop_watching()

    def _catch_up(self) -> None:
        try:
            self._apply_notices()
            self._read_folders()
        except OSError:  # the next update reports it
            self._stop_watching()

    def _apply_notices(self) -> None:
        for mask, folder, name in self.watcher.events() if self.watcher else ():
            path, has_left = f"{folder}/{name}", mask & (inotify.DELETE | inotify.MOVED_FROM)
            if mask & _LOST_FOLDER:  # a watched folder was moved or deleted
                self._stop_watching()
                return
            if mask & inotify.OVERFLOW:
                self._has_overflowed = True
            elif mask & inotify.IS_FOLDER:
                if not has_left and not _is_set_aside(name):
                    self._unread_folders.append(path)
            elif has_left:
                self.pages.pop(path, None)
            elif _CACHE_FILE.fullmatch(name):
                self._add_file(path)

    def _read_folders(self) -> None:
        while self._unread_folders:
            try:
                self._add_folder(self._unread_folders.pop())
            except OSError as error:
                if error.errno not in _GONE:
                    raise

    def _add_folder(self, folder: str) -> None:
        try:
            if self.watcher:
                self.watcher.watch(folder)
        except OSError:
            self._stop_watching()
        with os.scandir(folder) as entries:
            for number, entry in enumerate(entries):
                if self._sample and len(self.pages) >= self._sample:
                    self._unread_folders.clear()
                    return
                if number % FILES_PER_TURN == 0:
                    self._apply_notices()
                if _is_set_aside(entry.name):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    self._unread_folders.append(entry.path)
                elif _CACHE_FILE.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    self._add_file(entry.path)
                elif not _TEMP_FILE.fullmatch(entry.name):
                    self.stranger = entry.path

    def _add_file(self, path: str) -> None:
        self.pages.pop(path, None)
        try:
            if page := read_page(path):
                self.pages[path] = page
        except OSError as error:
            if error.errno not in _GONE:
                raise

    def _stop_watching(self) -> None:
        if self.watcher:
            self.watcher.close()
            self.watcher = None


def _is_set_aside(name: str) -> bool:
    """nginx serves nothing from these, and `clear` keeps its trash under a name with a dot."""
    return name.startswith(".") or name == "lost+found"
