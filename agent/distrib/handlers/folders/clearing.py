"""Empties the configured folders as the current user, or says why that would fail."""

import errno
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from . import below
from .keeping import MATCHED, advance, parse_globs
from .links import redirection, resolve
from .mounts import covering, private_view, read_mounts, same_mount
from .refusals import Identity, refusal
from .search import invalidate_trash
from .standing import find_standing
from .trash import FOLDER, Trash, is_trash
from .walk import Entry, Fixed, Standing, Walk, list_entries

_PASSAGE = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_PERMISSION = "give the handler's user write access, or set user"
_FIXES = {
    errno.ENOENT: "create it, correct the path, or set missing_ok = true",
    errno.ENOTDIR: "clear takes folders only",
    errno.EACCES: _PERMISSION,
    errno.EPERM: _PERMISSION,
    errno.EROFS: "mount it writable, or add it to ReadWritePaths= in the agent's unit",
    errno.EBUSY: "add it to keep or to clear, or unmount it",
}


class Unclearable(Exception):
    """Why a folder cannot be emptied, with the fix."""


class Cleared(NamedTuple):
    problems: list[str]
    removed: int
    #: The cleared folders that now hold trash.
    littered: set[str]
    used_depot: bool


class Clearing:
    """One run, or with `check` a dry run. Paths and mounts are looked up anew for each.

    `depot` is an open folder for trash, outside the caches. With `in_place`, no trash is made.
    """

    def __init__(
        self,
        folders: Sequence[str],
        keep: Sequence[str],
        missing_ok: bool,
        held: Mapping[Identity, str],
        check: bool,
        depot: int | None = None,
        in_place: bool = False,
        stopped: Callable[[], bool] = lambda: False,
    ) -> None:
        self._resolved = {path: resolve(path) for path in folders}
        self._folders = {resolved.path: path for path, resolved in self._resolved.items()}
        self._globs = parse_globs(keep)
        self._missing_ok = missing_ok
        self._held = held
        self._mounts = read_mounts()
        self._work = self._inspect if check else self._empty
        self._depot = depot
        self._in_place = in_place
        self._stopped = stopped
        self._removed = 0
        self._littered: set[str] = set()
        self._used_depot = False

    def run(self) -> Cleared:
        problems = []
        for path, configured in self._folders.items():
            try:
                self._process(path, configured)
            except (Unclearable, OSError) as error:
                name = path if path == configured else f"{configured} (that is {path})"
                why = explain(error) if isinstance(error, OSError) else error
                problems.append(f"cannot clear {name}: {why}")
        return Cleared(problems, self._removed, self._littered, self._used_depot)

    def _process(self, path: str, configured: str) -> None:
        if why := refusal(path, self._held, self._mounts):
            raise Unclearable(f"refused, because {why}")
        if why := private_view(path, self._mounts):
            raise Unclearable(why)
        try:
            folder = open_resolved(path)
        except FileNotFoundError:
            if self._missing_ok:
                return
            raise Unclearable(f"it does not exist: {_FIXES[errno.ENOENT]}") from None
        try:
            if why := redirection(self._resolved[configured], os.fstat(folder).st_uid):
                raise Unclearable(f"refused, because {why}")
            self._work(path, folder)
        finally:
            os.close(folder)

    def _fixed(self, path: str) -> Fixed:
        """The mount points below `path`, and the other configured folders below it."""
        fixed = {}
        for mount in (it for it in self._mounts if it.point.startswith(path)):
            if (part := below(mount.point, path)) and covering(mount.point, self._mounts) is mount:
                fixed[tuple(part.split("/"))] = False
        for other in self._folders:
            if part := below(other, path):
                fixed[tuple(part.split("/"))] = True
        return fixed

    def _empty(self, path: str, folder: int) -> None:
        depot, stopped = self._depot, self._stopped
        listed = list_entries(folder)
        entries = [entry for entry in listed if not is_trash(folder, entry[1])]
        places = [depot, folder] if depot is not None and same_mount(depot, folder) else [folder]
        with closing(Trash([] if self._in_place else places)) as trash:
            walk = Walk(trash, stopped)
            try:
                if len(entries) < len(listed):
                    self._littered.add(path)
                standing = find_standing(path, folder, entries)
                walk.remove(folder, entries, self._globs, self._fixed(path), standing)
                if trash.descriptor is not None:
                    invalidate_trash(trash.descriptor, walk.invalidator, stopped)
            finally:
                self._removed += walk.removed
                self._used_depot |= depot in trash.used
                if folder in trash.used:
                    self._littered.add(path)
        if walk.first_failure:
            name, error = walk.first_failure
            others = f" (and {walk.failures - 1} more)" if walk.failures > 1 else ""
            raise Unclearable(f"{name}{others} stays: {explain(error)}")
        if failure := walk.invalidator.first_failure:
            raise Unclearable(
                "nginx may go on serving a deleted page, whose file could not be overwritten: "
                + explain(failure)
            )

    def _inspect(self, path: str, folder: int) -> None:
        if os.fstatvfs(folder).f_flag & os.ST_RDONLY:
            raise Unclearable(f"it is read-only here: {_FIXES[errno.EROFS]}")
        entries = list_entries(folder)
        if not _is_writable(folder, entries, find_standing(path, folder, entries)):
            raise Unclearable(f"it is not writable: {_PERMISSION}")
        fixed = self._fixed(path)
        for parts in fixed:
            globs = self._globs
            for depth, name in enumerate(parts, start=1):
                if MATCHED in (globs := advance(globs, name)) or fixed.get(parts[:depth]):
                    break
            else:
                raise Unclearable(f"{'/'.join(parts)} is a mount point: {_FIXES[errno.EBUSY]}")


def explain(error: OSError) -> str:
    fix = _FIXES.get(error.errno or 0)
    return f"{error.strerror}: {fix}" if fix else str(error.strerror)


def _is_writable(folder: int, entries: list[Entry], standing: Standing) -> bool:
    """If all entries are standing folders, as in /var/cache/nginx, only they must be writable."""
    names = list(standing) if 0 < len(standing) == len(entries) else ["."]
    return all(os.access(it, os.W_OK | os.X_OK, dir_fd=folder, effective_ids=True) for it in names)


def open_resolved(path: str) -> int:
    """Follows no link, so that the folder that is opened is the one that passed the checks."""
    *passages, last = path.split("/")
    parent = os.open("/", _PASSAGE)
    try:
        for name in filter(None, passages):
            parent, previous = os.open(name, _PASSAGE, dir_fd=parent), parent
            os.close(previous)
        return os.open(last, FOLDER, dir_fd=parent)
    finally:
        os.close(parent)
