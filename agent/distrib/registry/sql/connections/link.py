"""One connection. SQLAlchemy compiles each statement once; the driver runs it from then on."""

import select
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, NamedTuple, cast

from msgspec import Struct
from sqlalchemy import ColumnElement, Dialect, Insert
from sqlalchemy.sql import ClauseElement
from sqlalchemy.sql.compiler import SQLCompiler

from distrib.errors import ConfigError
from distrib.registry.sql import schema
from distrib.registry.sql.connections.address import Address
from distrib.registry.store import Draft

Params = dict[str, Any]
Query = Callable[..., ClauseElement]

#: The columns that a put writes, and overwrites if the key exists.
STORED = [column.name for column in schema.messages.c if not column.primary_key]
#: After this many seconds of silence the server ends a transaction, and so frees its locks.
ABANDONED_AFTER = 5


class Statement(NamedTuple):
    text: str
    names: Sequence[str]
    constants: Params
    writes: bool

    def values(self, params: Params) -> list[Any]:
        given = self.constants | params if self.constants else params
        return list(map(given.__getitem__, self.names))


class Step(Struct, gc=False):
    statement: Statement
    #: A list inserts one row for each item.
    params: Params | list[Params]


class Reply(Struct, gc=False):
    #: Text columns come as bytes. Pass numbers through `int`: PostgreSQL sends them as bytes too.
    rows: Sequence[Sequence[Any]]
    changed: int


class Link(ABC):
    dialect: ClassVar[Dialect]
    engine_url: ClassVar[str]
    #: The SQL expression for the database's time, in microseconds.
    now: ClassVar[ColumnElement[int]]
    #: The first statement of a migration. It takes a lock, so that only one runs at a time.
    migration_lock: ClassVar[str]

    closed = False
    listening = False
    #: False behind a pooler such as PgBouncer, where session state ends with each transaction.
    direct = True
    on_close: Callable[[], object] | None = None

    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self.timeout = timeout
        self.driver = self.connect(address, timeout)

    @staticmethod
    @abstractmethod
    def connect(address: Address, timeout: float) -> Any:
        """The driver's own connection."""

    @classmethod
    @abstractmethod
    def upsert(cls) -> Insert:
        """An insert that replaces the row of the same key."""

    @abstractmethod
    def begin(self, step: Step) -> Reply:
        """Open a transaction with this step. The next `run` commits it."""

    @abstractmethod
    def run(self, steps: Sequence[Step], durable: bool = True) -> list[Reply]:
        """Run the steps as one transaction. One that is not durable may be lost in a crash."""

    def fileno(self) -> int | None:
        return None

    def connection_use(self) -> list[tuple[int, int]]:
        """Connections in use and allowed, for each limit that applies to this login."""
        return []

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.driver.close()
            if self.on_close:
                self.on_close()

    def is_usable(self) -> bool:
        """An idle connection has something to read only if the server has hung up."""
        if self.closed or self.listening or (fd := self.fileno()) is None:
            return not self.closed
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        return not poller.poll(0)

    def one(self, query: Query, *variant: Hashable, durable: bool = True, **params: Any) -> Reply:
        return self.run([Step(self.compile(query, *variant), params)], durable)[0]

    @classmethod
    @cache
    def compile(cls, query: Query, *variant: Hashable) -> Statement:
        element = query(cls, *variant)
        compiled = element.compile(dialect=cls.dialect)
        assert isinstance(compiled, SQLCompiler)
        constants = {
            name: bind.value for bind, name in compiled.bind_names.items() if not bind.required
        }
        return Statement(compiled.string, compiled.positiontup or (), constants, element.is_dml)

    def put_step(self, register: str, rows: list[tuple[Draft, Params]], replace: bool) -> Step:
        params = [
            {**row, "register": register, "topic": topic, "body": draft.body}
            for draft, row in rows
            for topic in draft.topics
        ]
        return Step(self.compile(_insert_rows, replace), params)

    def wake_steps(self, channels: Sequence[str], hint: bytes) -> list[Step]:
        """Wake-ups that the database itself delivers at commit."""
        return []


def _insert_rows(link: type[Link], replace: bool) -> Insert:
    return link.upsert() if replace else schema.messages.insert()


def on_conflict_replace(insert: Any) -> Insert:
    """The upsert of PostgreSQL and SQLite, given the dialect's own insert."""
    key, new = schema.messages.primary_key, {name: insert.excluded[name] for name in STORED}
    return cast(Insert, insert.on_conflict_do_update(index_elements=key, set_=new))


def link_class(address: Address) -> type[Link]:
    """Imports only the driver that this address needs."""
    try:
        return cast(type[Link], import_module(f"{__package__}.drivers.{address.kind}").LINK)
    except ImportError as error:
        raise ConfigError(
            f"the driver is missing ({str(error).splitlines()[0]}): install distrib with "
            f"its [{address.kind}] extra, as in pip install '.[{address.kind}]'"
        ) from None
