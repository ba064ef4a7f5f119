"""The note, beside a memory file, of the database whose writes reach that file.

An application may be connected to another database with the same tables, such as a copy.
"""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from distrib.common.files import publish_file

#: The same on a primary and on its replicas.
DATABASE = (
    "(SELECT concat(s.system_identifier, '/', d.oid)"
    " FROM pg_catalog.pg_control_system() s, pg_catalog.pg_database d"
    " WHERE d.datname = pg_catalog.current_database())"
)


class DatabaseOrigin(Struct, frozen=True):
    database: str
    #: Where the table of purges is.
    schema: str
    register: str


def _beside(memory_file: str | Path) -> Path:
    return Path(f"{memory_file}.database")


def read_origin(memory_file: str) -> DatabaseOrigin | None:
    try:
        return msgspec.json.decode(_beside(memory_file).read_bytes(), type=DatabaseOrigin)
    except (OSError, ValueError):
        return None


def write_origin(memory_file: Path, origin: DatabaseOrigin) -> None:
    memory_file.parent.mkdir(parents=True, exist_ok=True)
    publish_file(_beside(memory_file), msgspec.json.encode(origin))


def remove_origin(memory_file: Path) -> None:
    with suppress(OSError):  # where it cannot be removed, the agent grants no lease either
        _beside(memory_file).unlink()
