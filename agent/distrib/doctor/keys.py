"""The files that hold secrets, and those that decide what a node runs."""

import os
import shlex
import stat
from collections.abc import Iterator
from pathlib import Path

from distrib.config import Config
from distrib.doctor.findings import Finding, note, ok, problem
from distrib.errors import ConfigError
from distrib.fleet.model.signing import Signer
from distrib.registry.sql.connections.address import Address


def sender_fingerprint(config: Config) -> str | None:
    key = config.security.private_key
    try:
        return Signer(key).fingerprint if key else None
    except ConfigError:
        return None


def check_key_files(config: Config) -> Iterator[Finding]:
    if key := config.security.private_key:
        try:
            yield ok("keys", f"commands are signed with {Signer(key).fingerprint}")
        except ConfigError as error:
            fix = "correct security.signing_key, or make a pair with `distrib keygen`"
            yield problem("keys", str(error), fix)
    key = config.security.signing_file
    for secret, holds in ((key, "a private key"), (config.register.url_file, "the database's URL")):
        if secret and _mode(secret) & stat.S_IROTH:
            yield problem("keys", f"every user can read {secret}, {holds}", _chmod("o-rwx", secret))
    for file in deciding_files(config):
        if file.suffix == ".toml" and _mode(file) & stat.S_IROTH and _holds_private_key(file):
            yield problem(
                "keys",
                f"every user can read {file}, a private key",
                "move the key into a file of its own, of mode 600",
            )
    if config.path and _holds_password(config) and _mode(config.path) & stat.S_IROTH:
        message = f"every user can read {config.path}, and register.url holds a password"
        yield note("keys", message, "move the URL to a register.url_file of mode 600")
    for path in dict.fromkeys(filter(None, [key, *deciding_files(config)])):
        if _mode(path) & stat.S_IWOTH:
            yield problem("keys", f"every user can change {path}", _chmod("o-w", path))


def deciding_files(config: Config) -> Iterator[Path]:
    if config.path:
        yield from (config.path, config.folder / "conf.d", *config.folder.glob("conf.d/[!.]*.toml"))
    yield from (it for it in config.security.trusted_keys if isinstance(it, Path))
    for table in config.handlers.values():
        own = table.data.get("trusted_keys", [])
        for name in own if isinstance(own, list) else [own]:
            yield config.folder / os.path.expanduser(str(name))


def _holds_private_key(file: Path) -> bool:
    return file.is_file() and b"distrib-private-key" in file.read_bytes()


def _holds_password(config: Config) -> bool:
    try:
        url = Address(config.register.url or "", config.folder).url
    except ConfigError:
        return False
    return bool(url.password)


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except (OSError, ValueError):  # the check that reads the file reports this
        return 0


def _chmod(change: str, path: Path) -> str:
    return f"chmod {change} {shlex.quote(str(path))}"
