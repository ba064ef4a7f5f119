"""The user that a handler runs as: by setuid under root, or in its unit under the package."""

import os
import pwd
import re
from contextlib import suppress
from typing import NamedTuple

#: The packaged unit sets this to the folder that holds the sockets of the users' units.
SOCKETS_VARIABLE = "DISTRIB_USER_SOCKETS"
NEVER_ROOT = (
    "the packaged agent never acts as root: put the work in a unit of its own, "
    "and let the handler run systemctl start"
)


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    #: The socket of its unit. None if the agent is root, and needs no unit.
    unit: str | None = None


def passwd_entry(user: str) -> pwd.struct_passwd:
    """By name or by number."""
    return pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)


def unit_user(uid: int) -> str:
    """What a user is called in the names of its unit and its socket."""
    with suppress(KeyError):
        if re.fullmatch(r"\w[\w.-]*", name := pwd.getpwuid(uid).pw_name, re.ASCII):
            return name
    return str(uid)


def unit_socket(uid: int) -> str | None:
    """None outside the package. The socket may not exist."""
    folder = os.environ.get(SOCKETS_VARIABLE)
    return os.path.join(folder, unit_user(uid)) if folder else None


def find_account(user: str) -> Account | None:
    """None if the agent already runs as `user`."""
    try:
        entry = passwd_entry(user)
    except (KeyError, ValueError):
        raise ValueError(f"there is no user {user!r}: create it, or correct the name") from None
    if entry.pw_uid == os.geteuid():
        return None
    unit = None
    if os.geteuid() != 0:
        if not (unit := unit_socket(entry.pw_uid)):
            raise ValueError(
                f"only root can act as {user}: run the agent as root or from the package, "
                "or remove this key"
            )
        if entry.pw_uid == 0:
            raise ValueError(NEVER_ROOT)
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, unit)
