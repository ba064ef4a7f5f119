"""The user that a handler runs as."""

import os
import pwd
from typing import NamedTuple


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


def passwd_entry(user: str) -> pwd.struct_passwd:
    """By name or by number."""
    return pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)


def find_account(user: str) -> Account | None:
    """None if the agent already runs as `user`."""
    try:
        entry = passwd_entry(user)
    except (KeyError, ValueError):
        raise ValueError(f"there is no user {user!r}: create it, or correct the name") from None
    if entry.pw_uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise ValueError(
            f"only root can act as {user}: run the agent as root, or remove this key. The packaged "
            "agent needs none to clear that user's cache: run `distrib join`"
        )
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir)
