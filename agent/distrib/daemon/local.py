"""Runs that a node gives itself. They have a record and a result, like any other command."""

import time
from collections.abc import Sequence
from typing import Any

from distrib.daemon.delivery import Delivery
from distrib.daemon.inbox import Inbox
from distrib.daemon.membership import Membership
from distrib.durations import micros
from distrib.fleet import commands, records
from distrib.fleet.commands import Command
from distrib.fleet.records import Record
from distrib.fleet.results import Result
from distrib.handlers import Handler
from distrib.registry.keys import make_key
from distrib.registry.sql.store import SqlStore
from distrib.registry.store import Draft

_LONGEST_PAUSE = 60


class LocalRuns:
    def __init__(self, store: SqlStore, membership: Membership, inbox: Inbox) -> None:
        self._store = store
        self._membership = membership
        self.inbox = inbox

    def start(
        self,
        handler: Handler,
        args: dict[str, Any],
        origin: str,
        retained_due: int = 0,
        along: Sequence[Draft] = (),
        recorded: dict[str, Any] | None = None,
    ) -> Delivery | None:
        """`along` are new messages to store with it: if one exists already, nothing starts.

        `recorded` are the arguments that the history shows, without the handler's defaults.
        """
        store, me = self._store, self._membership
        now = store.now()
        keep_until = now + micros(me.policy.config.register.retention)
        command = Command(store.name, make_key(now), "local", handler.name, now, keep_until)
        command.sender, command.keep_until, command.retain = origin, keep_until, bool(retained_due)
        # Claimed from the start, and of a kind that no agent runs from an inbox. After a crash
        # it is answered as interrupted.
        body = commands.seal(command, None)
        message = Draft([me.inbox], command.id, body, expires_at=keep_until, owner=me.incarnation)
        command.args = recorded or {}
        record = Record(records.FORMAT, command, [me.id]).draft()
        if not store.put_new([*along, record, message]):
            return None
        stored = store.get(me.inbox, command.id)
        if stored is None:
            return None
        delivery = Delivery(
            stored, me.id, time.monotonic(), handler.name, command, handler, args, retained_due
        )
        self.inbox.accept(delivery)
        return delivery


class Retries:
    """One local run at a time, with growing pauses after those that fail."""

    def __init__(self) -> None:
        self.delivery: Delivery | None = None
        self._failures = 0
        self.retry_at = 0.0

    def collect(self, inbox: Inbox) -> Result | None:
        """The run's result, once, when it has been stored."""
        if self.delivery is None or inbox.has(self.delivery):
            return None
        result, self.delivery = self.delivery.result, None
        self.retry_at = time.monotonic() + min(2**self._failures, _LONGEST_PAUSE)
        self._failures = min(self._failures + 1, 10)
        return result

    @property
    def may_start(self) -> bool:
        return self.delivery is None and time.monotonic() >= self.retry_at
