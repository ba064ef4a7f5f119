"""The folders that are never emptied. Nothing here changes a file."""

import os
import pwd
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from . import below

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
    """Each folder on the way to a protected path, as it is spelled and as it resolves."""
    ways: dict[str, str] = {}
    for path in protected:
        for way in (os.path.abspath(path), os.path.realpath(path)):
            while way not in ways:
                ways[way] = path
                way = os.path.dirname(way)
    return {identity: path for way, path in ways.items() if (identity := identify(way))}


def refusal(folder: str, held: Mapping[Identity, str]) -> str | None:
    """`folder` is resolved, and `held` is from `holders`. Identities see through bind mounts."""
    identity = identify(folder)
    if (
        folder in _SYSTEM_FOLDERS
        or _NEVER.fullmatch(folder)
        or (_ONLY_CACHES.fullmatch(folder) and not _CACHE_NAME.search(folder))
        or (identity and identity in map(identify, _SYSTEM_FOLDERS))
    ):
        return "it is a system or home folder: name the cache's own folder"
    if user := _resident(folder):
        return f"it is or holds the home of {user}: name the cache's own folder"
    if identity and identity in held:
        return f"it holds {held[identity]}, which distrib needs: move that, or name a subfolder"
    return None


def _resident(folder: str) -> str | None:
    homes = [(user.pw_name, user.pw_dir.rstrip("/")) for user in pwd.getpwall()]
    with suppress(OSError, KeyError):  # a directory service may not list its users
        owner = pwd.getpwuid(os.stat(folder).st_uid)
        homes.append((owner.pw_name, owner.pw_dir and os.path.realpath(owner.pw_dir)))
    for name, home in homes:
        # Some packages, such as nginx's, make the cache the home of their user.
        if below(home, folder) is not None and not home.startswith("/var/cache/"):
            return name
    return None
