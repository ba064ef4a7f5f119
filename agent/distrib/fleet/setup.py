"""Sets a folder up for a first fleet. Nothing that exists is overwritten."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distrib.config import (
    LOCAL_FILE,
    TOML_VARIABLE,
    Config,
    bare_url,
    read_variable,
    url_in_toml_variable,
)
from distrib.errors import ConfigError, UsageError
from distrib.fleet.model.signing import Signer, generate_keys
from distrib.registry.sql.connections.address import Address

_SQLITE = "sqlite:///distrib.db"
_CONFIG = """\
[register]
{url}

[instance]
# id = "web-1"                 # default: the cloud's instance id, else the host name
# labels = {{ role = "web" }}

[security]
signing_key = "signing.key"    # only senders need this file
trusted_keys = ["signing.pub"]

# Name your cache's folders here. clearCache deletes all that they hold.
# [handlers.clearCache]
# clear = ["/var/cache/shop/pages"]
"""


def initialise(path: str | None, url: str | None) -> tuple[list[Path], str]:
    """Returns the files that it wrote, and where the tables are."""
    from distrib.registry.sql.migrate import migrate

    file = Path(path or os.environ.get("DISTRIB_CONFIG") or LOCAL_FILE).expanduser()
    with _alone_in(file.parent):
        is_new, elsewhere = not os.path.lexists(file), None
        if not is_new:
            config = Config(file)
            if url and bare_url(url) != config.url:
                raise UsageError(f"{file} exists with another URL: change it there, without --url")
            Address.from_config(config)  # its error names where the URL was set
            url = config.url
        elif (
            (elsewhere := url_in_toml_variable(file.parent)) and url and bare_url(url) != elsewhere
        ):
            raise UsageError(f"{TOML_VARIABLE} names another URL: leave out --url")
        chosen = url or elsewhere or read_variable("DISTRIB_URL") or _SQLITE
        address = Address(chosen, file.parent.absolute())
        migrate(chosen, file.parent.absolute())  # first, so that a wrong URL is not written down
        created = _write_config(file, None if elsewhere else chosen, address) if is_new else []
        key = Config(file).security.signing_file
        if key and not key.with_suffix(".pub").exists():
            if key.exists():
                Signer(key).write_public_key(key.with_suffix(".pub"))
            else:
                generate_keys(key, key.with_suffix(".pub"))
                created.append(key)
            created.append(key.with_suffix(".pub"))
        if key and key.exists() and created:
            _keep_out_of_git(key.parent, key.name)
    return created, str(address)


def create_keys(stem: Path) -> tuple[Path, Path, str]:
    private, public = Path(f"{stem}.key"), Path(f"{stem}.pub")
    with _alone_in(private.parent):
        fingerprint = generate_keys(private, public)
        _keep_out_of_git(private.parent, private.name)
    return private, public, fingerprint


def _write_config(file: Path, url: str | None, address: Address) -> list[Path]:
    created = [file]
    setting = f"url = {json.dumps(url, ensure_ascii=False)}"
    if url is None:
        setting = f"# The URL is in {TOML_VARIABLE}."
    elif address.url.password or address.tls.password:
        secret = file.with_name("register.url")
        with open(secret, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as opened:
            opened.write(f"{url}\n")
        _keep_out_of_git(secret.parent, secret.name)
        setting = f'url_file = "{secret.name}"      # apart, because it holds a password'
        created.append(secret)
    if url == _SQLITE:
        _keep_out_of_git(file.parent, "distrib.db*")
    file.write_text(_CONFIG.format(url=setting), encoding="utf-8")
    return created


def _keep_out_of_git(folder: Path, pattern: str) -> None:
    with open(folder / ".gitignore", "a+b") as file:
        file.seek(0)
        content, line = file.read(), os.fsencode(pattern)
        if line not in content.splitlines():
            file.write(b"\n" * (content[-1:] not in b"\n") + line + b"\n")


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
        finally:
            os.close(fd)
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or folder}: {error.strerror}") from None
