"""Writes the credential, the config and the unit's rights, and starts the agent."""

import json
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec import Struct

from distrib.cli.joining.files import FileContent, replace_file
from distrib.cli.joining.rights import POLKIT_RULE, derive_files
from distrib.config import OVERRIDES, SYSTEM_FILE, Config, bare_url
from distrib.config.settings import KeyText, read_text
from distrib.daemon.node.config import NodeConfig
from distrib.doctor.findings import Finding
from distrib.doctor.keys import deciding_files
from distrib.doctor.register import check_connection
from distrib.doctor.service import (
    Service,
    can_read,
    check_node_as,
    check_url_files,
    find_unit,
    primary_gid,
)
from distrib.errors import ConfigError, UsageError
from distrib.fleet.model.signing import TrustedKeys
from distrib.fleet.store import FleetStore
from distrib.handlers import Host
from distrib.registry.sql.connections.address import Address

_CREDENTIAL = Path("/etc/credstore/distrib.url")
_KEY = SYSTEM_FILE.with_name("signing.pub")


class Joining(Struct):
    url: str | None
    #: A public key's file, or its line.
    trust: str | None
    handlers: list[Path]
    #: For a new config's `[instance]`.
    id: str | None
    labels: dict[str, str]
    ephemeral: bool


def configure(asked: Joining) -> list[Path]:
    """Returns the files that it has changed. If it raises, it has changed none."""
    if os.geteuid() != 0:
        raise UsageError("only root can set the service up: use sudo")
    for name in OVERRIDES:  # the service will not have them
        os.environ.pop(name, None)
    os.umask(0o022)
    service = _service()
    with ExitStack() as undo:
        given = [*_given_files(asked), *_handler_files(asked.handlers, service)]
        changed = [path for path, it in given if replace_file(path, it, undo)]
        config = Config(SYSTEM_FILE)
        if asked.url and config.url != bare_url(asked.url):
            raise UsageError(f"{SYSTEM_FILE} names another URL: change it there, without --url")
        _check_startable(config, service)
        rights = derive_files(config, service.user, service.user_sockets)
        if rights[POLKIT_RULE] and not shutil.which("pkcheck"):
            raise ConfigError("a handler runs systemctl, which takes polkit: apt install polkitd")
        changed += [
            path
            for path, text in rights.items()
            if replace_file(path, FileContent(text.encode()), undo)
        ]
        undo.pop_all()
    return changed


def _given_files(asked: Joining) -> Iterator[tuple[Path, FileContent]]:
    has_settings = asked.id or asked.labels or asked.ephemeral
    if not SYSTEM_FILE.exists():
        if not (asked.url and asked.trust):
            raise UsageError("a new node needs --url and --trust")
        yield SYSTEM_FILE, FileContent(_config_text(asked).encode())
    elif has_settings and read_text(SYSTEM_FILE) != _config_text(asked):
        raise UsageError(f"{SYSTEM_FILE} exists: change [instance] there")
    if asked.url:
        yield _CREDENTIAL, FileContent(f"{bare_url(asked.url)}\n".encode(), 0o600)
    if asked.trust:
        is_text = asked.trust.startswith("distrib-") and " " in asked.trust
        line = (asked.trust if is_text else read_text(Path(asked.trust))).strip()
        TrustedKeys([KeyText(line) if is_text else Path(asked.trust)])
        if _KEY.exists() and read_text(_KEY).strip() != line:
            raise UsageError(f"{_KEY} is another key: remove it, or add this to trusted_keys")
        yield _KEY, FileContent(f"{line}\n".encode())


def _handler_files(files: list[Path], service: Service) -> Iterator[tuple[Path, FileContent]]:
    if len({it.stem for it in files}) < len(set(files)):
        raise UsageError("two --handlers files have the same name: rename one")
    for file in files:
        path = SYSTEM_FILE.with_name("conf.d") / f"{file.stem}.toml"
        new = FileContent(read_text(file).encode())
        if not file.stat().st_mode & stat.S_IROTH:  # it may hold a token
            new = new._replace(mode=0o640, gid=primary_gid(service))
        if (old := FileContent.of(path)).data not in (b"", new.data):
            yield path.with_suffix(".toml.old"), old
        yield path, new


def _config_text(asked: Joining) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    instance = [f"id = {quoted(asked.id)}"] if asked.id else []
    instance += [f"labels.{quoted(key)} = {quoted(it)}" for key, it in asked.labels.items()]
    instance += ["ephemeral = true"] * asked.ephemeral
    lines = [
        "# Handlers go into conf.d/. After a change to them, run `sudo distrib join` again.",
        *("[register]", f'url_file = "{_CREDENTIAL}"', ""),
        *("[security]", f'trusted_keys = ["{_KEY.name}"]', ""),
        *("[instance]", *instance, ""),
    ]
    return "\n".join(lines)


def _service() -> Service:
    if not (service := find_unit()):
        raise UsageError(
            "systemd has no distrib.service: install the package, or run `distrib agent`"
        )
    return service


def _check_startable(config: Config, service: Service) -> None:
    """Before the restart, which would end a healthy agent and start none."""
    host = Host(config.folder, config.state_folder, config.instance_id, [], lambda *_: None)
    with closing(host):
        NodeConfig(config, host)
    FleetStore.from_config(config).close()
    for path in deciding_files(config):
        if path.exists() and not can_read(service, path):
            fix = f"chgrp {service.group or service.user} {path}; chmod g+rX {path}"
            raise ConfigError(f"{service.user} cannot read {path}: run `{fix}`")
    for finding in check_url_files(service, config):
        raise ConfigError(f"{finding.message}: {finding.fix}")
    for finding in check_connection(Address.from_config(config), timeout=10):
        if finding.level == "problem" and finding.check == "schema":
            raise ConfigError(f"{finding.message}: run `distrib init` on the sender first")


def start(config: Config, changed: list[Path]) -> list[Finding]:
    """Starts the agent anew. Returns the problems that its handlers would have."""
    # Before the reload, after which systemd would not know which socket files to remove.
    stops = [["stop", it.name] for it in changed if it.suffix == ".socket"]
    for words in *stops, ["daemon-reload"], ["restart", "distrib.service"]:
        subprocess.run(["systemctl", *words], capture_output=True)  # the checks tell what failed
    return [it for it in check_node_as(_service(), config) if it.level == "problem"]
