"""The configuration: where it is found, and what its sections hold."""

import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from msgspec import Struct, field, json

from distrib.common import limits
from distrib.common.durations import DAY
from distrib.config.machine import CLOUD_DATA, Cloud, read_cloud
from distrib.config.settings import BadValue, Duration, Key, Table, Text, read_text
from distrib.errors import ConfigError, UsageError

LOCAL_FILE = Path("distrib.toml")
SYSTEM_FILE = Path("/etc/distrib/distrib.toml")
TOML_VARIABLE = "DISTRIB_CONFIG_TOML"
#: The variables that override a config file.
OVERRIDES = "DISTRIB_URL", "DISTRIB_INSTANCE", TOML_VARIABLE

#: The URL is not quoted: in a malformed URL any part may be the password.
MALFORMED_URL = "the URL is malformed: it should read SCHEME://USER:PASSWORD@HOST:PORT/DB"
#: The driver for each scheme. A +suffix, such as +psycopg2, does not count.
SQL_SCHEMES = {
    **dict.fromkeys(("sqlite", "sqlite3"), "sqlite"),
    **dict.fromkeys(("postgresql", "postgres", "pgsql", "psql", "postgis"), "postgres"),
    **dict.fromkeys(("mysql", "mysql2", "mariadb", "mysqlgis", "trilogy"), "mysql"),
}
_URL = re.compile(r"(?:jdbc:)?[\w+.-]+://.*")
_WRAPPED_URL = re.compile(r"""(?:(?:export +)?[\w.]+ *= *)?(["']?)(.*)\1""")


def bare_url(text: str) -> str:
    """The URL without the `export NAME=` and quotes of a line pasted from a .env file."""
    found = _WRAPPED_URL.fullmatch(text.strip())
    return found[2] if found else text.strip()


def scheme_of(url: str) -> str:
    """Empty if it has none."""
    scheme, found, _ = bare_url(url).lower().removeprefix("jdbc:").partition("://")
    return scheme if found else ""


@contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise BadValue(error, key) from None


class RegisterSettings(Struct):
    url: str | None = None
    url_file: Path | None = None
    name: Text = "remotes"
    wakeup: str = "auto"
    retention: Duration = 7 * DAY

    def __post_init__(self) -> None:
        with _about("name"):
            limits.check_name("register name", self.name, limits.REGISTER_BYTES)
        if self.url and self.url_file:
            raise BadValue("give url or url_file, not both", "url_file")
        if self.retention < 1:
            raise BadValue("must be at least 1s", "retention")

    def __repr__(self) -> str:
        return f"RegisterSettings(name={self.name!r})"  # the URLs hold passwords


#: Where no `poll` is set and the fleet's budget does not apply.
USUAL_POLL = 1


class InstanceSettings(Struct):
    id: Text | None = None
    labels: dict[str, Text] = {}
    bindings: list[Text] = []
    queues: list[Text] = []
    concurrency: int = 1
    state_dir: Path | None = None
    cloud_data: Path = CLOUD_DATA
    heartbeat: Duration = 5
    ttl: Duration = 1440
    #: None leaves it to the agent.
    poll: Duration | None = None
    drain: Duration = 20
    ephemeral: bool = False
    serving_file: Path | None = None

    @property
    def serving_path(self) -> Path | None:
        """By default it is in the unit's RuntimeDirectory, if there is one."""
        folder = os.environ.get("RUNTIME_DIRECTORY", "").partition(":")[0]
        return self.serving_file or (Path(folder, "serving") if folder else None)

    def __post_init__(self) -> None:
        if self.id is not None:
            with _about("id"):
                limits.check_id("id", self.id)
        for key in ("labels", "bindings", "queues"):
            if (count := len(getattr(self, key))) > limits.LABELS:
                raise BadValue(f"{count} {key} are over the limit of {limits.LABELS}", key)
        self._check_labels()
        self._check_lists()
        if not 1 <= self.concurrency <= limits.CONCURRENCY:
            raise BadValue(f"must be from 1 to {limits.CONCURRENCY}", "concurrency")
        for key in ("heartbeat", "poll"):
            if (seconds := getattr(self, key)) is not None and seconds < 0.01:
                raise BadValue("must be at least 10ms", key)
        if self.ttl < 2 * self.heartbeat:
            raise BadValue("must be at least two heartbeats", "ttl")

    def _check_labels(self) -> None:
        """Refuses names that `--where` cannot match, which would silently leave the node out."""
        for name in self.labels:
            if not name or "=" in name or name != name.strip().strip("!"):
                problem = "a label's name needs some text, no =, and no ! or space at either end"
                raise BadValue(problem, "labels", name)
        self.labels = {name: value.strip() for name, value in self.labels.items()}
        # Labels go into the registration, and senders skip one that is over the size limit.
        if len(json.encode(self.labels)) > limits.LABEL_BYTES:
            raise BadValue("together they are over the limit of 256 KiB", "labels")

    def _check_lists(self) -> None:
        for key in ("bindings", "queues"):
            if any("," in item for item in getattr(self, key)):
                raise BadValue('write several as a list, such as ["a", "b"]', key)
        with _about("bindings"):
            self.bindings = [
                limits.check_name("binding", it.strip(), limits.KEY_BYTES) for it in self.bindings
            ]
        with _about("queues"):
            self.queues = [limits.check_id("queue name", it) for it in dict.fromkeys(self.queues)]


class SecuritySettings(Struct):
    signing_key: Key | None = None
    trusted_keys: list[Key] = []

    @property
    def signing_file(self) -> Path | None:
        return self.signing_key if isinstance(self.signing_key, Path) else None

    @property
    def private_key(self) -> Key | None:
        """Where `signing_key` is to be read."""
        return secret_file(self.signing_file) if self.signing_file else self.signing_key


class Sections(Struct):
    register: RegisterSettings = field(default_factory=RegisterSettings)
    instance: InstanceSettings = field(default_factory=InstanceSettings)
    security: SecuritySettings = field(default_factory=SecuritySettings)
    handlers: dict[str, Table] = {}
    schedule: list[Table] = []
    stores: dict[str, str] = {}
    alerts: Table | None = None
    purges: Table | None = None
    modx: Table | None = None
    connector: Table | None = None


#: The section of each key, for the error about a key in the wrong one.
_HOMES = {
    key: f"under [{name}]"
    for name, section in (
        ("register", RegisterSettings),
        ("instance", InstanceSettings),
        ("security", SecuritySettings),
    )
    for key in section.__struct_fields__
}


class Config:
    """One file with its `conf.d`, and the environment's overrides."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = find_config(path)
        self.folder = self.path.parent if self.path else working_folder()
        table = Table({}, self.folder)
        if self.path:
            table.merge_file(self.path)
            for file in _drop_ins(self.folder / "conf.d"):
                table.merge_file(file)
        table.merge_text(read_variable(TOML_VARIABLE), TOML_VARIABLE)
        self._read(table)

    @classmethod
    def from_mapping(
        cls, settings: Mapping[str, Any], folder: str | os.PathLike[str] = "."
    ) -> Self:
        """From the tables that a file would hold. Relative paths start in `folder`."""
        if not isinstance(settings, Mapping):
            raise ConfigError('settings are a mapping, such as {"register": {"url": …}}')
        config = cls.__new__(cls)
        config.path, config.folder = None, working_folder() / folder
        config._read(Table(_as_toml(settings), config.folder))
        return config

    def _read(self, table: Table) -> None:
        sections = table.parse(Sections, _HOMES)
        self.register = sections.register
        self.instance = sections.instance
        self.security = sections.security
        self.handlers = sections.handlers
        self.schedule = sections.schedule
        self.stores = sections.stores
        self.alerts = sections.alerts
        self.purges = sections.purges
        self.modx = sections.modx
        self.connector = sections.connector
        self._table = table
        self.digest = table.digest(ignoring=("instance", "id"))

    @property
    def url(self) -> str:
        if url := read_variable("DISTRIB_URL") or self.register.url:
            if not _URL.fullmatch(url := bare_url(url)):
                raise self.url_error(MALFORMED_URL)
            return url
        if self.register.url_file:
            path = secret_file(self.register.url_file)
            if not _URL.fullmatch(url := bare_url(read_text(path))):
                raise ConfigError(f"{path} must hold the URL alone, on one line")
            return url
        if self.path:
            raise ConfigError(f"{self.path}: register.url is missing: set it, or DISTRIB_URL")
        if self._table.data:
            raise ConfigError("register.url is missing: set it, or DISTRIB_URL")
        raise ConfigError("no config found: run `distrib init`, or give --config or DISTRIB_URL")

    def url_error(self, problem: object) -> ConfigError:
        """An error about `url`, which names where that was set."""
        if read_variable("DISTRIB_URL"):
            return ConfigError(f"DISTRIB_URL: {problem}")
        if self.register.url_file:
            return ConfigError(f"{secret_file(self.register.url_file)}: {problem}")
        return self._table.error(problem, "register", "url")

    @cached_property
    def cloud(self) -> Cloud:
        return read_cloud(self.instance.cloud_data)

    @cached_property
    def labels(self) -> dict[str, str]:
        return self.cloud.labels | self.instance.labels

    @cached_property
    def instance_id(self) -> str:
        given = read_variable("DISTRIB_INSTANCE").strip() or self.instance.id
        name = given or self.cloud.id or socket.gethostname()
        try:
            return limits.check_id("instance id", name)
        except UsageError as error:
            raise ConfigError(f"{error} in instance.id or DISTRIB_INSTANCE") from None

    @property
    def state_root(self) -> Path:
        if self.instance.state_dir:
            return self.instance.state_dir
        if from_systemd := os.environ.get("STATE_DIRECTORY"):
            return Path(from_systemd.split(":")[0])
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "distrib"

    @property
    def state_folder(self) -> Path:
        name = self.instance_id
        return self.state_root / (name if name.strip(".") else f"%{name}")


def working_folder() -> Path:
    """If it has been deleted, only the use of a relative path fails."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return Path()


def read_variable(name: str) -> str:
    """One that was made from a file, as a Kubernetes secret is, may start with a BOM."""
    return os.environ.get(name, "").removeprefix("\ufeff")


def url_in_toml_variable(folder: Path) -> str | None:
    """For a folder that has no config file yet."""
    (table := Table({}, folder)).merge_text(read_variable(TOML_VARIABLE), TOML_VARIABLE)
    config = Config.from_mapping(table.data, folder)
    return config.url if config.register.url or config.register.url_file else None


def _as_toml(value: Any) -> Any:
    """A copy in the types that a TOML file gives. A key whose value is None is left out."""
    if isinstance(value, Mapping):
        return {str(key): _as_toml(it) for key, it in value.items() if it is not None}
    if isinstance(value, list | tuple):
        return [_as_toml(it) for it in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _drop_ins(folder: Path) -> list[Path]:
    """Avoids `glob`, which treats an unreadable folder as an empty one."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error.strerror}") from None
    return [folder / it for it in sorted(names) if it.endswith(".toml") and it[0] != "."]


def secret_file(path: Path) -> Path:
    """Prefers the copy from systemd's `LoadCredential=`: only root may read the original."""
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    return Path(folder, path.name) if folder and os.path.exists(f"{folder}/{path.name}") else path


def find_config(given: str | os.PathLike[str] | None) -> Path | None:
    if named := given or os.environ.get("DISTRIB_CONFIG"):
        return Path(os.path.expanduser(named)).absolute()
    # Somebody else's file in a shared folder must not decide what this user runs.
    if os.path.exists(LOCAL_FILE) and LOCAL_FILE.stat().st_uid == os.geteuid():
        return LOCAL_FILE.absolute()
    return SYSTEM_FILE if os.path.exists(SYSTEM_FILE) else None
