"""The note, beside a memory file, of the database whose writes reach that file.

An application may be connected to another database with the same tables, such as a copy.
"""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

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
    fd, draft = tempfile.mkstemp(prefix=f".{memory_file.name}.", dir=memory_file.parent)
    try:
        with open(fd, "wb") as file:
            os.fchmod(fd, 0o644)
            file.write(msgspec.json.encode(origin))
        os.replace(draft, _beside(memory_file))
    except OSError:
        os.unlink(draft)
        raise


def remove_origin(memory_file: Path) -> None:
    with suppress(OSError):  # where it cannot be removed, the agent grants no lease either
        _beside(memory_file).unlink()
