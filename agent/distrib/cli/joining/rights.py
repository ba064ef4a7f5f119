"""The least that the package needs for a config, as a drop-in, users' units and a polkit rule."""

import grp
import json
import os
import pwd
import re
import stat
from pathlib import Path

from distrib.config import Config
from distrib.doctor.needs import Cached, Needs, UnitCall
from distrib.doctor.service import NO_SYSTEMCTL, RUNTIME_FOLDER, is_same_user
from distrib.errors import ConfigError
from distrib.fleet.store import sqlite_file
from distrib.handlers.folders import links
from distrib.handlers.runtime.accounts import NEVER_ROOT, passwd_entry, unit_user
from distrib.handlers.runtime.units import PROGRAMS_VARIABLE

UNITS = Path("/etc/systemd/system")
AGENT_DROP_IN = UNITS / "distrib.service.d/join.conf"
POLKIT_RULE = Path("/etc/polkit-1/rules.d/60-distrib-join.rules")

_NOTICE = "`distrib join` derives this from the handlers, and writes it anew each time."
#: The owner of a cache folder that does not exist yet.
_WEB_USER = "www-data"


def derive_files(config: Config, user: str, sockets: str) -> dict[Path, str]:
    """For the agent's user and its folder of sockets. A file that is not needed is empty."""
    needs, uid = Needs(config), passwd_entry(user).pw_uid
    folders = _folders_by_user(needs, uid)
    written = folders.pop(uid)
    written += [database.parent] if (database := sqlite_file(config)) else []
    written += [serving.parent] if (serving := config.instance.serving_file) else []
    # systemd opens this one itself, and creates it only when the agent first starts.
    written = [it for it in written if it != RUNTIME_FOLDER]
    groups = {group for it in written if (group := _group_for(it, uid))}
    agent = _opened(written)
    agent += [f"SupplementaryGroups={it}" for it in sorted(groups)]
    files = {
        it: "" for kind in (".socket", "@.service") for it in UNITS.glob(f"distrib-user-*{kind}")
    }
    programs = {passwd_entry(it).pw_uid for it in needs.program_users}
    for other, theirs in folders.items():
        files |= _user_units(unit_user(other), theirs, other in programs, user, sockets)
    names = sorted(f"distrib-user-{unit_user(it)}.socket" for it in folders)
    wanted = [f"{key}={it}" for it in names for key in ("Wants", "After")]
    return {
        AGENT_DROP_IN: _unit_file(Unit=wanted, Service=agent),
        **files,
        POLKIT_RULE: _rule(needs.unit_calls if uid else [], user),
    }


def _folders_by_user(needs: Needs, agent: int) -> dict[int, list[Path]]:
    """The agent's uid and each that needs a unit, with the folders that it changes."""

    def acting(user: str | None) -> int:
        return passwd_entry(user).pw_uid if user and agent else agent  # root needs no units

    for user, handler in needs.users.items():
        if agent and not acting(user):
            raise ConfigError(f"{handler}: {NEVER_ROOT}")
    folders: dict[int, list[Path]] = {}
    for writer, written in needs.written.items():
        folders.setdefault(acting(writer), []).extend(written)
        for it in written:
            if it != RUNTIME_FOLDER and not it.exists():
                raise ConfigError(f"{it} does not exist: create it first")
    for cache in needs.caches:
        uid = acting(cache.user)
        if uid == agent != 0 and not (uid := _owner(cache)):
            raise ConfigError(
                f"{cache.handler}: root owns {cache.folder}: give it to the user that fills it"
            )
        folders.setdefault(uid, []).append(cache.folder)
    return folders


def _user_units(
    name: str, folders: list[Path], runs_programs: bool, agent: str, sockets: str
) -> dict[Path, str]:
    """The package's drop-ins for all distrib-user-* units hold the rest, with the sandbox."""
    socket = [f"ListenStream={sockets}/{name}", f"SocketUser={agent}"]
    service = [f"User={name}", *_opened(folders)]
    if runs_programs:
        service += [
            f"Environment={PROGRAMS_VARIABLE}=1",
            "RestrictAddressFamilies=AF_INET AF_INET6",
        ]
    return {
        UNITS / f"distrib-user-{name}.socket": _unit_file(Socket=socket),
        UNITS / f"distrib-user-{name}@.service": _unit_file(Service=service),
    }


def _opened(folders: list[Path]) -> list[str]:
    return [f"ReadWritePaths={_quoted(it)}" for it in sorted(set(map(_lasting, folders)))]


def _owner(cache: Cached) -> int:
    for link in links.outsiders(resolved := links.resolve(str(cache.folder))).values():
        raise ConfigError(
            f"{cache.handler}: another user can change the link {link}, and so choose whose files "
            "are cleared: set user, or name the folder without the link"
        )
    try:
        return os.stat(resolved.path).st_uid
    except FileNotFoundError:
        if cache.missing_ok:
            return pwd.getpwnam(_WEB_USER).pw_uid
        raise ConfigError(
            f"{cache.handler}: {cache.folder} does not exist: create it for its server's user, "
            f"as in `install -d -o {_WEB_USER} {cache.folder}`"
        ) from None


def _group_for(folder: Path, uid: int) -> str | None:
    """The group through which another user's folder can be written. Never root's."""
    try:
        found = folder.stat()
    except FileNotFoundError:
        raise ConfigError(f"{folder} does not exist: create it first") from None
    if found.st_uid != uid and found.st_gid and found.st_mode & stat.S_IWGRP:
        try:
            return grp.getgrgid(found.st_gid).gr_name
        except KeyError:
            fix = f"groupadd --gid {found.st_gid} NAME"
            raise ConfigError(f"the group of {folder} has no name: run `{fix}`") from None
    return None


def _lasting(folder: Path) -> Path:
    """systemd resolves a path once, and a deploy may swap a link in it: this holds both ends."""
    link = next((it for it in reversed([folder, *folder.parents]) if it.is_symlink()), None)
    real = Path(os.path.realpath(folder))
    shared = Path(os.path.commonpath([link.parent, real])) if link else real
    return shared if len(shared.parts) > 2 else real


def _quoted(path: Path) -> str:
    text = str(path)
    if not text.isprintable() or re.search(r'["\\]', text) or text == "/":
        raise ConfigError(f"a unit cannot be given the folder {text!r}")
    return f'"-{text.replace("%", "%%")}"'


def _unit_file(**sections: list[str]) -> str:
    """Empty if it would have no setting."""
    parts = ["\n".join([f"[{name}]", *lines, ""]) for name, lines in sections.items() if lines]
    return f"# {_NOTICE}\n" + "\n".join(parts) if parts else ""


def _rule(calls: list[UnitCall], user: str) -> str:
    for it in calls:
        if it.user and not is_same_user(it.user, user):
            raise ConfigError(f"{it.handler}: {it.user} may not {it.verb} a unit: {NO_SYSTEMCTL}")
        if re.search(r"[{*?[]", it.unit):
            raise ConfigError(
                f"{it.handler}: name the unit in full, not as {it.unit}: only that can be allowed"
            )
    if not calls:
        return ""
    return f"""\
// {_NOTICE}
polkit.addRule(function (action, subject) {{
    var allowed = {json.dumps(sorted({f"{it.verb} {it.unit}" for it in calls}))};
    if (subject.user == {json.dumps(user)} &&
        action.id == "org.freedesktop.systemd1.manage-units" &&
        allowed.indexOf(action.lookup("verb") + " " + action.lookup("unit")) >= 0) {{
        return polkit.Result.YES;
    }}
}});
"""
