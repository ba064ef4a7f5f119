"""The configuration: where it is found, and what its sections hold."""

import os
import socket
from functools import cached_property
from pathlib import Path

from msgspec import Struct, field

from distrib import limits
from distrib.durations import DAY
from distrib.errors import ConfigError, UsageError
from distrib.machine import CLOUD_DATA, Cloud, read_cloud
from distrib.settings import Duration, Table, Text, read_text

LOCAL_FILE = Path("distrib.toml")
SYSTEM_FILE = Path("/etc/distrib/distrib.toml")


class RegisterSettings(Struct):
    url: str | None = None
    url_file: Path | None = None
    name: Text = "remotes"
    wakeup: str = "auto"
    retention: Duration = 7 * DAY

    def __post_init__(self) -> None:
        limits.check_name("register name", self.name, limits.REGISTER_BYTES)
        if self.url and self.url_file:
            raise ValueError("give url or url_file, not both")
        if self.retention < 1:
            raise ValueError("retention must be at least 1s")

    def __repr__(self) -> str:
        return f"RegisterSettings(name={self.name!r})"  # the URLs hold passwords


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
    poll: Duration = 1
    drain: Duration = 20

    def __post_init__(self) -> None:
        if self.id is not None:
            limits.check_id("id", self.id)
        if len(self.labels) > limits.LABELS:
            raise ValueError(f"{len(self.labels)} labels are over the limit of {limits.LABELS}")
        if max(len(self.bindings), len(self.queues)) > limits.LABELS:
            raise ValueError(f"a node has at most {limits.LABELS} bindings, and as many queues")
        for binding in self.bindings:
            limits.check_name("binding", binding, limits.KEY_BYTES)
        self.queues = [limits.check_id("queue name", name) for name in dict.fromkeys(self.queues)]
        if not 1 <= self.concurrency <= limits.CONCURRENCY:
            raise ValueError(f"concurrency must be from 1 to {limits.CONCURRENCY}")
        if min(self.heartbeat, self.poll) < 0.01:
            raise ValueError("heartbeat and poll must be at least 10ms")
        if self.ttl < 2 * self.heartbeat:
            raise ValueError("ttl must be at least two heartbeats")


class SecuritySettings(Struct):
    signing_key: Path | None = None
    trusted_keys: list[Path] = []


class Sections(Struct):
    register: RegisterSettings = field(default_factory=RegisterSettings)
    instance: InstanceSettings = field(default_factory=InstanceSettings)
    security: SecuritySettings = field(default_factory=SecuritySettings)
    handlers: dict[str, Table] = {}
    schedule: list[Table] = []
    stores: dict[str, str] = {}
    modx: Table | None = None
    connector: Table | None = None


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
        self.folder = self.path.parent if self.path else Path.cwd()
        table = Table({}, self.folder)
        if self.path:
            for file in (self.path, *sorted(self.folder.glob("conf.d/[!.]*.toml"))):
                table.merge_file(file)
        sections = table.parse(Sections, _HOMES)
        self.register = sections.register
        self.instance = sections.instance
        self.security = sections.security
        self.handlers = sections.handlers
        self.schedule = sections.schedule
        self.stores = sections.stores
        self.modx = sections.modx
        self.connector = sections.connector
        self.digest = table.digest(ignoring=("instance", "id"))

    @property
    def url(self) -> str:
        if url := os.environ.get("DISTRIB_URL") or self.register.url:
            return url.strip()
        if self.register.url_file:
            return read_text(secret_file(self.register.url_file)).strip()
        if self.path:
            raise ConfigError(f"{self.path}: register.url is missing: set it, or DISTRIB_URL")
        raise ConfigError("no config found: run `distrib init`, or give --config or DISTRIB_URL")

    @cached_property
    def cloud(self) -> Cloud:
        return read_cloud(self.instance.cloud_data)

    @cached_property
    def labels(self) -> dict[str, str]:
        return self.cloud.labels | self.instance.labels

    @cached_property
    def instance_id(self) -> str:
        given = os.environ.get("DISTRIB_INSTANCE") or self.instance.id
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


def secret_file(path: Path) -> Path:
    """systemd's `LoadCredential=` hands a service its own copy of a file that only root reads."""
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    return Path(folder, path.name) if folder and os.path.exists(f"{folder}/{path.name}") else path


def find_config(given: str | os.PathLike[str] | None) -> Path | None:
    if named := given or os.environ.get("DISTRIB_CONFIG"):
        return Path(named).expanduser().absolute()
    # Somebody else's file in a shared folder must not decide what this user runs.
    if os.path.exists(LOCAL_FILE) and LOCAL_FILE.stat().st_uid == os.geteuid():
        return LOCAL_FILE.absolute()
    return SYSTEM_FILE if os.path.exists(SYSTEM_FILE) else None
