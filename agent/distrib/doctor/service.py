"""Runs the node's checks as the service's user and in its sandbox, where root would pass."""

import grp
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from distrib.config import OVERRIDES, SYSTEM_FILE, Config
from distrib.daemon.node.modx_site import read_site
from distrib.doctor.findings import Finding, note, problem
from distrib.doctor.needs import Needs
from distrib.doctor.node import check_node
from distrib.errors import ConfigError, UsageError
from distrib.handlers.runtime.accounts import SOCKETS_VARIABLE, passwd_entry

#: The packaged unit's RuntimeDirectory.
RUNTIME_FOLDER = Path("/run/distrib")
#: A polkit rule for a step's `user` would give the same right to the site that runs as that user.
NO_SYSTEMCTL = "run systemctl in a step that has no `user`"

_PROPERTIES = "LoadState,User,Group,SupplementaryGroups,AmbientCapabilities,MainPID,Environment"
_TIMEOUT = 300
#: Where systemd looks for a credential that is named without a source.
_CREDENTIAL_STORES = ("/etc/credstore", "/run/credstore", "/usr/lib/credstore")


class Service(Struct):
    user: str
    group: str = ""
    groups: list[str] = []
    capabilities: list[str] = []
    is_unit: bool = False
    #: The running agent, whose mount namespace the checks enter. 0 if it is not running.
    pid: int = 0
    user_sockets: str = ""


def find_service(config: Config, user: str | None) -> Service | None:
    if user is not None:
        try:
            uid = passwd_entry(user).pw_uid
        except (KeyError, ValueError):
            raise UsageError(f"there is no user {user!r:.60}") from None
        if os.geteuid() not in (0, uid):
            raise UsageError(f"only root can check as {user}")
        return None if uid == os.geteuid() else Service(user)
    return find_unit() if config.path == SYSTEM_FILE else None


def find_unit() -> Service | None:
    try:
        argv = ["systemctl", "show", f"--property={_PROPERTIES}", "distrib.service"]
        return parse_unit(subprocess.run(argv, capture_output=True, text=True, timeout=10).stdout)
    except (OSError, subprocess.TimeoutExpired):
        return None


def parse_unit(shown: str) -> Service | None:
    unit = dict(line.partition("=")[::2] for line in shown.splitlines())
    if unit.get("LoadState") != "loaded":
        return None
    variables = dict(it.partition("=")[::2] for it in unit.get("Environment", "").split())
    return Service(
        unit.get("User") or "root",
        unit.get("Group", ""),
        unit.get("SupplementaryGroups", "").split(),
        unit.get("AmbientCapabilities", "").split(),
        True,
        int(unit.get("MainPID") or 0),
        variables.get(SOCKETS_VARIABLE, ""),
    )


def check_node_as(service: Service, config: Config) -> Iterator[Finding]:
    if os.geteuid() != 0:
        yield note("handlers", f"not checked as the service, {service.user}", "run this as root")
        os.environ[SOCKETS_VARIABLE] = service.user_sockets  # or `user` would be refused
        yield from check_node(config, service.is_unit)
        return
    if service.is_unit and not service.pid:
        message = "distrib.service is not running, so its sandbox was not checked"
        yield problem("service", message, "systemctl start distrib; see journalctl -u distrib")
    refused = list(_check_privileges(service, config)) if service.is_unit else []
    yield from (it for _, it in refused)
    doomed = tuple(f"{name}, checked as" for name, _ in refused)
    try:
        env = {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": passwd_entry(service.user).pw_dir,
        }
        if service.is_unit:
            env["STATE_DIRECTORY"] = "/var/lib/distrib"
            env["RUNTIME_DIRECTORY"] = str(RUNTIME_FOLDER)
            env[SOCKETS_VARIABLE] = service.user_sockets
        else:
            env |= {it: os.environ[it] for it in (*OVERRIDES, "XDG_STATE_HOME") if it in os.environ}
        argv = [*_become(service), sys.executable, "-I", "-m", "distrib.doctor.node"]
        done = subprocess.run(
            [*argv, str(config.path or "")],
            env=env,
            cwd="/" if config.path else config.folder,
            capture_output=True,
            timeout=_TIMEOUT,
        )
        if done.returncode == 0:
            found = msgspec.json.decode(done.stdout, type=list[Finding])
            yield from (it for it in found if it.level != "ok" or not it.message.startswith(doomed))
            return
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    except (OSError, KeyError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        cause = str(error)
    fix = f"install util-linux, and see that {service.user} exists and can run {sys.executable}"
    yield problem("handlers", f"cannot check as {service.user}: {cause}", fix)


def _check_privileges(service: Service, config: Config) -> Iterator[tuple[str, Finding]]:
    """By handler. Only root may ask polkit what another process could do to a unit."""
    if service.user == "root":
        return
    try:
        needs = Needs(config)
    except ConfigError:  # the node's checks report it
        return
    for name, program in needs.escalations.items():
        fix = "put the work in a unit of its own, and let the handler run systemctl start"
        yield name, problem("handlers", f"{name}: {program} does not work under the unit", fix)
    for name, verb, unit, user in needs.unit_calls if service.pid else ():
        if user and not is_same_user(user, service.user):
            yield name, problem("handlers", f"{name}: {user} may not {verb} {unit}", NO_SYSTEMCTL)
        elif "{" not in unit and not _polkit_allows(service.pid, verb, unit):
            message = f"{name}: {service.user} may not {verb} {unit}"
            yield name, problem("handlers", message, "install polkitd, and run `distrib join`")


def is_same_user(one: str, other: str) -> bool:
    try:
        return passwd_entry(one).pw_uid == passwd_entry(other).pw_uid
    except (KeyError, ValueError):
        return False


def _polkit_allows(pid: int, verb: str, unit: str) -> bool:
    argv = [
        "pkcheck",
        "--action-id",
        "org.freedesktop.systemd1.manage-units",
        "--process",
        str(pid),
    ]
    argv += ["--detail", "unit", unit, "--detail", "verb", verb]
    try:
        return subprocess.run(argv, capture_output=True, timeout=30).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def check_url_files(service: Service, config: Config) -> Iterator[Finding]:
    """Root reads them all, so they would pass every other check."""
    if os.geteuid() != 0:
        return
    files = [config.register.url_file]
    with suppress(ConfigError):  # the check of the site reports it
        files += [site.url_file] if (site := read_site(config)) else []
    handed = _credentials() if service.is_unit else set()
    for path in filter(None, files):
        with suppress(OSError, KeyError):  # the node's checks report a missing user or setpriv
            if path.name not in handed and path.exists() and not can_read(service, path):
                fix = f"run `chgrp {service.group or service.user} {path}; chmod g+r {path}`"
                fix += ", and let it enter the folder"
                fix += f"; or add LoadCredential={path.name}:{path} to the unit" * service.is_unit
                yield problem("config", f"{service.user} cannot read {path}", fix)


def _credentials() -> set[str]:
    """The names of those that the unit gets. `systemctl show` does not print them."""
    argv = ["systemctl", "cat", "distrib.service"]
    unit = subprocess.run(argv, capture_output=True, text=True, errors="replace").stdout
    lines = re.findall(r"(?m)^\s*(?:Load|Set)Credential(Encrypted)?\s*=\s*([^:\s]+)(:?)", unit)
    return {
        name
        for encrypted, name, source in lines
        if encrypted or source or any(Path(it, name).exists() for it in _CREDENTIAL_STORES)
    }


def can_read(service: Service, path: Path) -> bool:
    """For root to ask."""
    argv = [*_become(replace(service, pid=0)), "test", "-r", str(path)]
    return subprocess.run(argv).returncode == 0


def primary_gid(service: Service) -> int:
    return _gid(service.group) if service.group else passwd_entry(service.user).pw_gid


def _become(service: Service) -> list[str]:
    account, gid = passwd_entry(service.user), primary_gid(service)
    groups = {*os.getgrouplist(account.pw_name, gid), *map(_gid, service.groups)}
    argv = ["nsenter", f"--target={service.pid}", "--mount"] if service.pid else []
    argv += ["setpriv", f"--reuid={account.pw_uid}", f"--regid={gid}"]
    argv.append(f"--groups={','.join(map(str, groups))}")
    if kept := ",".join(f"+{it.removeprefix('cap_')}" for it in service.capabilities):
        argv += [f"--inh-caps={kept}", f"--ambient-caps={kept}"]
    return argv


def _gid(group: str) -> int:
    return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
