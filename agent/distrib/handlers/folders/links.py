"""Resolves a path, and finds the users who could point it elsewhere."""

import grp
import os
import pwd
import stat
from contextlib import suppress
from typing import NamedTuple

from distrib.handlers.runtime.accounts import unit_socket

ANYONE = -1
_MOST_LINKS = 40


class Resolved(NamedTuple):
    path: str
    #: The users other than root who can change a link on the way, each with such a link.
    changers: dict[int, str]


def resolve(path: str) -> Resolved:
    """Like `realpath`, but notes each link's owners as it follows it, so no swap goes unseen."""
    names, done = path.split("/")[::-1], "/" if os.path.isabs(path) else os.getcwd()
    changers, links = dict[int, str](), 0
    while names:
        if (name := names.pop()) in ("", "."):
            continue
        step = os.path.dirname(done) if name == ".." else f"{done.rstrip('/')}/{name}"
        try:
            target = os.readlink(step) if links < _MOST_LINKS else None
        except OSError:  # not a link; if it is missing or unreadable, opening it reports that
            target = None
        if target is None:
            done = step
            continue
        links += 1
        changers |= dict.fromkeys(_changers(step) - {0}, step)
        names += reversed(target.split("/"))
        done = "/" if target.startswith("/") else done
    return Resolved(done, changers)


def redirection(resolved: Resolved, owner: int) -> str | None:
    """Why this folder must not be emptied: a user's link must not lend it another's rights."""
    for user, link in resolved.changers.items():
        if user != owner and os.geteuid() == 0:
            return (
                f"{_name(user)} can change the link {link}, and the folder is {_name(owner)}'s: "
                "set user to the cache's owner, or name the folder without the link"
            )
        if user != os.geteuid() and _has_unit(user) and user in outsiders(resolved):
            return (
                f"{_name(user)} can change the link {link}, and the folder is {_name(owner)}'s: "
                "name the folder without the link"
            )
    return None


def outsiders(resolved: Resolved) -> dict[int, str]:
    """Those who can change a link on the way, and could not move the folder itself away.

    A deploy's user, who owns a folder above it, is none.
    """
    insiders = _changers(resolved.path)
    return {user: link for user, link in resolved.changers.items() if user not in insiders}


def _has_unit(user: int) -> bool:
    """Under the package, a site's link could send its own clear to another site's unit."""
    address = user != ANYONE and unit_socket(user)
    return bool(address and os.path.exists(address))


def _changers(link: str) -> set[int]:
    """The link's owner, and whoever can rename it or a folder above it."""
    try:
        users = {os.lstat(link).st_uid}
        while link != "/":
            folder = os.lstat(link := os.path.dirname(link))
            users.add(folder.st_uid)
            if _is_shared(folder):
                users.add(ANYONE)
    except OSError:  # the path has changed since it was read
        return {ANYONE}
    return users


def _is_shared(folder: os.stat_result) -> bool:
    if folder.st_mode & stat.S_ISVTX or not folder.st_mode & 0o022:
        return False
    with suppress(KeyError):  # many systems give each user a group of its own
        owner, group = pwd.getpwuid(folder.st_uid), grp.getgrgid(folder.st_gid)
        if group.gr_name == owner.pw_name and set(group.gr_mem) <= {owner.pw_name}:
            return bool(folder.st_mode & stat.S_IWOTH)
    return True


def _name(user: int) -> str:
    with suppress(KeyError):
        return "other users" if user == ANYONE else pwd.getpwuid(user).pw_name
    return f"user {user}"
