"""The folders that are never emptied. Nothing here changes a file."""

import os
import pwd
import re
import stat
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from . import below
from .links import resolve
from .mounts import Mount

#: Device and inode.
Identity = tuple[int, int]

_SYSTEM_FOLDERS = (
    *("/", "/dev", "/dev/shm", "/etc", "/home", "/media", "/mnt", "/opt", "/root", "/run"),
    *("/run/lock", "/run/user", "/snap", "/srv", "/tmp", "/usr", "/usr/local", "/var"),
    *("/var/backups", "/var/cache", "/var/cache/private", "/var/lib", "/var/local", "/var/log"),
    *("/var/mail", "/var/opt", "/var/spool", "/var/tmp", "/var/www"),
)
_NEVER = re.compile(
    r"/(s?bin|boot|dev(?!/shm/)|proc|sys|run/systemd|usr/(local/)?s?bin)(/.*)?"
    r"|/(home|Users|run/user)/[^/]+|.*/\.(ssh|gnupg)",
    re.DOTALL,
)
# Software is installed here, but some of it keeps a cache beside itself.
_ONLY_CACHES = re.compile(r"/(etc|usr|lib(32|64|x32)?)(/.*)?|/var/(lib|spool)/[^/]+", re.DOTALL)
_CACHE_NAME = re.compile(r"cache|(?<![a-z])te?mp(?![a-z.])", re.IGNORECASE)


def identify(path: str) -> Identity | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def holders(protected: Iterable[str]) -> dict[Identity, str]:
    """Maps each protected path's parent folders, as written and with links resolved, to it."""
    paths, held, is_plain = tuple(protected), {}, True
    for way, path in _written_ways(paths).items():
        try:
            status = os.lstat(way)
        except OSError:
            continue
        held[status.st_dev, status.st_ino] = path
        is_plain = is_plain and not stat.S_ISLNK(status.st_mode)
    if is_plain and not any(".." in it for it in paths):  # realpath is slow, and would add nothing
        return held
    ends = [(form(it), it) for it in paths for form in (os.path.abspath, os.path.realpath)]
    return {identity: path for way, path in _ways(ends).items() if (identity := identify(way))}


@lru_cache(maxsize=1)
def _written_ways(paths: tuple[str, ...]) -> dict[str, str]:
    return _ways((os.path.abspath(it), it) for it in paths)


def _ways(ends: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each (way, protected path), maps that way and its parent folders to the path."""
    ways: dict[str, str] = {}
    for way, path in ends:
        while way not in ways:
            ways[way] = path
            way = os.path.dirname(way)
    return ways


def refusal(folder: str, held: Mapping[Identity, str], mounts: Sequence[Mount]) -> str | None:
    """Why the resolved `folder` is refused. Comparing inodes also catches bind mounts of one."""
    identity = identify(folder)
    if (
        folder in _SYSTEM_FOLDERS
        or _NEVER.fullmatch(folder)
        or (_ONLY_CACHES.fullmatch(folder) and not _CACHE_NAME.search(folder))
        or (identity and identity in _system_identities(tuple(mounts), time.monotonic() // 60))
    ):
        return "it is a system or home folder: name the cache's own folder"
    if user := _resident(folder):
        return f"it is or holds the home of {user}: name the cache's own folder"
    if identity and identity in held:
        return f"it holds {held[identity]}, which distrib needs: move that, or name a subfolder"
    return None


@lru_cache(maxsize=1)
def _system_identities(mounts: object, minute: float) -> set[Identity | None]:
    """Looking them up is slow. The cache expires each minute, and when the mounts change."""
    return set(map(identify, _SYSTEM_FOLDERS))


def _resident(folder: str) -> str | None:
    """A user whose home is `folder` or lies in it."""
    version = None
    with suppress(OSError):
        version = (passwd := os.stat("/etc/passwd")).st_ino, passwd.st_size, passwd.st_ctime_ns
    users = _users(version, time.monotonic() // 60)
    homes = [(it.pw_name, it.pw_dir.rstrip("/")) for it in users if it.pw_dir.startswith(folder)]
    with suppress(OSError, KeyError):  # a directory service may not list its users
        uid = os.stat(folder).st_uid
        owner = next((it for it in users if it.pw_uid == uid), None) or pwd.getpwuid(uid)
        homes.append((owner.pw_name, owner.pw_dir and resolve(owner.pw_dir).path))
    for name, home in homes:
        # Some packages, such as nginx's, make the cache the home of their user.
        if below(home, folder) is not None and not home.startswith("/var/cache/"):
            return name
    return None


@lru_cache(maxsize=1)
def _users(passwd_version: object, minute: float) -> list[pwd.struct_passwd]:
    """Listing users is slow. The cache expires each minute, for those of a directory service."""
    return pwd.getpwall()
