"""Chooses how a register's readers are woken: by NOTIFY, through pipes, by a broker, or not."""

from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from distrib.errors import ConfigError
from distrib.registry.fifos import FifoListener, wake_fifos
from distrib.registry.sql.address import Address
from distrib.registry.sql.database import Database
from distrib.registry.sql.link import Link, Step
from distrib.registry.store import Listener

if TYPE_CHECKING:
    from distrib.registry.broker import Broker
    from distrib.registry.sql.postgres import PostgresLink

#: Small enough for one atomic write to a pipe, and for a NOTIFY.
_HINT_BYTES = 2000


class Wake(NamedTuple):
    topics: Sequence[str]
    hint: bytes = b""


class Wakeups:
    def __init__(self, database: Database, setting: str = "auto") -> None:
        self._off = setting == "off"
        self._pipes = Path(f"{file}-wake") if (file := database.address.file) else None
        #: Where NOTIFY is listened for: the register's own database, or a way past its pooler.
        self.server = database
        self.broker: Broker | None = None
        if setting.startswith(("amqp://", "amqps://")):
            self.broker = _open_broker(setting)
        elif setting.startswith("postgres") and database.address.kind == "postgres":
            self.server = Database(Address(setting), database.timeout)
        elif setting not in ("auto", "off"):
            raise ConfigError(
                'register.wakeup must be "auto", "off", an amqp:// URL, or for PostgreSQL a direct '
                "postgresql:// URL"
            )

    def close(self) -> None:
        self.server.close()
        if self.broker:
            self.broker.close()

    def in_transaction(self, link: Link, register: str, wake: Wake) -> list[Step]:
        if self._off or not wake.topics:
            return []
        return link.wake_steps(_channels(register, wake.topics), _hint(wake))

    def after_commit(self, register: str, wake: Wake) -> None:
        if self._off or not wake.topics:
            return
        if self.broker:
            self.broker.publish(_channels(register, wake.topics), _hint(wake))
        if self._pipes:
            wake_fifos(self._pipes, set(_channels(register, wake.topics)), _hint(wake))

    def listen(self, register: str, topics: Sequence[str], shared: bool) -> Listener | None:
        """A `shared` listener uses the connection that its thread, the only one, queries on."""
        channels = _channels(register, topics)
        if self.broker:
            return self.broker.listen(channels)
        if self._off or self.server.address.kind == "mysql":
            return None
        if self._pipes:
            try:
                return FifoListener(self._pipes, channels)
            except OSError:
                return None
        if shared:
            return self.server.use(lambda link: _listen_on(link, channels))
        link = self.server.connect()
        try:
            return _listen_on(link, channels)
        finally:
            if not link.listening:
                link.close()


def _open_broker(url: str) -> "Broker":
    try:
        from distrib.registry.broker import Broker
    except ImportError:
        raise ConfigError(
            "an amqp:// wake-up needs pika: install distrib with its [amqp] extra, as in "
            "pip install '.[amqp]'"
        ) from None
    return Broker(url)


def _listen_on(link: Link, channels: Sequence[str]) -> Listener | None:
    postgres = cast("PostgresLink", link)
    if not postgres.direct:
        return None
    postgres.listen(channels)
    return postgres


def _channels(register: str, topics: Sequence[str]) -> list[str]:
    names = (f"{register}\0{topic}".encode() for topic in dict.fromkeys(topics))
    return [f"distrib_{blake2b(name, digest_size=12).hexdigest()}" for name in names]


def _hint(wake: Wake) -> bytes:
    return wake.hint if len(wake.hint) <= _HINT_BYTES else b""
