"""`FleetStore`: a register, in the fleet's words. Only this package knows its topics and rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from distrib.config import Config
from distrib.fleet.model.instances import Cursor
from distrib.fleet.store import topics
from distrib.fleet.store.audit import AuditStore
from distrib.fleet.store.broadcasts import BroadcastStore
from distrib.fleet.store.forwarding import ForwardingStore
from distrib.fleet.store.instances import InstanceStore
from distrib.fleet.store.leases import LeaseStore
from distrib.fleet.store.ledger import LedgerStore
from distrib.fleet.store.messages import MessageStore
from distrib.fleet.store.outputs import OutputStore
from distrib.fleet.store.purge_log import END, LogStore, cursor_at
from distrib.fleet.store.purges import PurgeStore
from distrib.fleet.store.results import ResultStore
from distrib.fleet.store.retained import RetainedStore
from distrib.fleet.store.rollouts import RolloutStore
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.store import SqlStore
from distrib.registry.store import Listener

_GLANCED = 16


class Glance(NamedTuple):
    """What a node follows, as of one moment. Each is None if the glance does not tell."""

    #: By key: the message's version and its kill flag.
    inbox: dict[str, tuple[int | None, bool]] | None
    log: Cursor | None
    retained: set[tuple[str, int | None]] | None


class FleetStore:
    """All times are microseconds on the register's clock."""

    def __init__(self, sql: SqlStore) -> None:
        self.sql = sql
        self.name, self.now, self.fresh_now = sql.name, sql.now, sql.fresh_now
        self.assumed_now = sql.assumed_now
        self.clock_name, self.new_key = sql.clock_name, sql.new_key
        self.instances = InstanceStore(sql)
        self.broadcasts = BroadcastStore(sql)
        self.messages = MessageStore(sql)
        self.results = ResultStore(sql)
        self.retained = RetainedStore(sql)
        self.rollouts = RolloutStore(sql)
        self.purges = PurgeStore(sql)
        self.log = LogStore(sql)
        self.forwarding = ForwardingStore(sql)
        self.leases = LeaseStore(sql)
        self.ledger = LedgerStore(sql)
        self.outputs = OutputStore(sql)
        self.audit = AuditStore(sql)

    @classmethod
    def from_config(cls, config: Config, timeout: float = 30) -> Self:
        return cls(SqlStore.from_config(config, timeout))

    @property
    def clock_stepped_at(self) -> float:
        """When the register's clock was last seen to jump, by the monotonic clock."""
        return self.sql.stepped_at

    @property
    def has_broker(self) -> bool:
        return self.sql.wakeups.broker is not None

    def listen(self, instance: str, queues: Sequence[str]) -> Listener | None:
        """Wake-ups for a node, on the connection that its queries use. None if it must poll."""
        wanted = [topics.inbox(instance), topics.COMMANDS, topics.LOG, *map(topics.queue, queues)]
        return self.sql.listen(wanted, shared=True)

    def glance(self, instance: str, with_retained: bool) -> Glance:
        wanted = [topics.inbox(instance), topics.LOG, *[topics.RETAINED] * with_retained]
        inbox, log, *retained = self.sql.glance(wanted, _GLANCED, END)
        return Glance(
            {it.key: (it.version, it.kill) for it in inbox} if len(inbox) < _GLANCED else None,
            cursor_at(log),
            {(it.key, it.version) for it in retained[0]} if retained else None,
        )

    def prune(self, limit: int) -> int:
        """Deletes expired rows. Inboxes are spared: an agent must learn what it has missed."""
        return self.sql.prune(limit, spare=topics.COMMANDS)

    def close(self) -> None:
        self.sql.close()


def sqlite_file(config: Config) -> Path | None:
    return Address.from_config(config).file
