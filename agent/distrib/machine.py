"""Which machine this is. Only local files are read, never a cloud's metadata address."""

import os
import socket
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Struct, field

from distrib import limits
from distrib.errors import ConfigError

CLOUD_DATA = Path("/run/cloud-init/instance-data.json")
_PLACEHOLDERS = (None, "", "iid-datasource-none", "none", "unknown")


class Cloud(Struct):
    instance_id: str | None = None
    cloud_name: str | None = None
    region: str | None = None
    availability_zone: str | None = None

    @property
    def id(self) -> str | None:
        name = self.instance_id
        return name if name and name not in _PLACEHOLDERS and limits.is_id(name) else None

    @property
    def labels(self) -> dict[str, str]:
        found = {"cloud": self.cloud_name, "region": self.region, "zone": self.availability_zone}
        return {key: value for key, value in found.items() if value and value not in _PLACEHOLDERS}


class _InstanceData(Struct):
    v1: Cloud = field(default_factory=Cloud)


def read_cloud(path: Path) -> Cloud:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_InstanceData).v1
    except FileNotFoundError:
        return Cloud()
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        # Going on without it would give the node another id, and lose its labels.
        raise ConfigError(f"cannot read {path} (instance.cloud_data): {error}") from None


def machine_token(cloud: Cloud) -> str:
    """Differs between machines made from one image, as far as they can tell."""
    return _digest(cloud.id, _read("/etc/machine-id"))


def boot_token(state_folder: Path) -> str:
    """The same only for agents of one state folder, in one boot of one machine or container."""
    container = ""
    with suppress(OSError):
        container = os.readlink("/proc/self/ns/pid")
    boot = _read("/proc/sys/kernel/random/boot_id") or os.urandom(8).hex()
    return _digest(boot, container, socket.gethostname(), state_folder)


def _read(path: str) -> bytes:
    with suppress(OSError):
        return Path(path).read_bytes()
    return b""


def _digest(*parts: object) -> str:
    return sha256(ascii(parts).encode()).hexdigest()[:16]
