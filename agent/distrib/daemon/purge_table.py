"""Moves the rows of the purges table into the log, while this agent holds that lease.

An application's insert cannot wake anybody: a NOTIFY would slow its commit. So one agent polls.

Rows that are uncommitted, or kept for a long snapshot, make each read slow. The agent then polls
less often, and counts its passes, so that other nodes need not read the table for their leases.
"""

import math
import time
from contextlib import suppress

from distrib.config import USUAL_POLL
from distrib.daemon.loop.part import Part
from distrib.daemon.node.identity import ThisNode
from distrib.errors import SetupError
from distrib.fleet.control.leases import Lease
from distrib.fleet.control.outages import GAP
from distrib.fleet.model.purge_log import HINT, digest_of
from distrib.fleet.send.numbering import number, number_when_due
from distrib.fleet.store import FleetStore
from distrib.fleet.store.leases import DRAINING
from distrib.fleet.store.purges import GRANT, Pending

_BUSY_POLL, _IDLE_POLL = 0.05, 0.1
#: For this long after it has found a row, it polls as if it were busy.
_STAYS_BUSY = 10
#: In heartbeats. A whole counted pass must lie between any node's two, however slow the table is.
_COUNT_EVERY, _LONGEST_REST = 0.25, 0.6


class PurgeDrain(Part):
    def __init__(self, store: FleetStore, me: ThisNode) -> None:
        self._store = store
        self._me = me
        self._lease = Lease(store, DRAINING, me.incarnation)
        self._drain_at = math.inf
        self._busy_until = self._refused_until = self._count_at = 0.0
        #: The digest of the newest entry that is known to have had a wake-up.
        self._announced, self._was_unannounced = "", False

    @property
    def due_at(self) -> float:
        return self._drain_at

    def on_heartbeat(self) -> None:
        heartbeat = self._me.settings.heartbeat
        may = not self.is_stopping and time.monotonic() > self._refused_until
        holds = (
            may
            and self._store.purges.has_table()
            and self._lease.hold(GAP * heartbeat, self._me.contention_pause)
        )
        self._drain_at = 0 if holds else math.inf
        if may and not holds:  # another agent drains it now
            self._me.problems.set("purges", None)

    def on_hint(self, hint: bytes) -> None:
        if hint.startswith(HINT) and hint != HINT:
            self._announced = digest_of(hint.removeprefix(HINT))

    def _announce_for_others(self) -> None:
        """A sender that numbers its own rows may lack the broker, and has then woken nobody."""
        head = self._store.log.head().cursor.digest
        # Only at the second look, since a wake-up comes a little after its entry.
        if head != self._announced and self._was_unannounced:
            self._store.log.announce()
            self._announced = head
        self._was_unannounced = head != self._announced

    def run(self) -> None:
        if self.is_stopping or (began := time.monotonic()) < self._drain_at:
            return
        try:
            if self._store.purges.rest and began >= self._count_at:
                pending, rest = self._make_counted_pass(), 0.0
            else:
                pending = self._store.purges.pending()
                rest = number_when_due(self._store, self._me.config.retention, pending)
        except SetupError as error:  # a missing grant must stop nothing else
            self._me.problems.set("purges", f"{error}. {GRANT}")
            self._number_without_deleting()
            self._lease.release()
            self._drain_at, self._refused_until = math.inf, began + 3 * self._me.settings.heartbeat
            return
        self._me.problems.set("purges", None)
        if self._store.has_broker:
            self._announce_for_others()
        now = time.monotonic()
        self._busy_until = now + _STAYS_BUSY if pending.taken.ids else self._busy_until
        idle = (
            _IDLE_POLL
            if self._me.keeps_connection
            else max(self._me.settings.poll or USUAL_POLL, _IDLE_POLL)
        )
        # In a large fleet an entry takes long, and most of the time must be left to other work.
        pause = max(_BUSY_POLL, 2 * (now - began)) if now < self._busy_until else idle
        least = min(self._store.purges.rest, _LONGEST_REST * self._me.settings.heartbeat)
        self._drain_at = 0 if pending.is_full else now + max(rest or pause, least)

    def _number_without_deleting(self) -> None:
        """If only DELETE is refused, the rows are better purged again and again than never."""
        store = self._store
        with suppress(SetupError):
            if (pending := store.purges.pending()).scope is not None:
                kept = pending._replace(taken=pending.taken._replace(ids=[]))
                number(store, self._me.config.retention, kept, store.log.head())

    def _make_counted_pass(self) -> Pending:
        store, began = self._store, time.monotonic()
        begun = store.purges.begin_pass()
        pending = store.purges.pending()
        if pending.scope is None:
            store.purges.finish(pending)
        elif not number(store, self._me.config.retention, pending, store.log.head()):
            return pending
        if begun and not pending.is_full:
            store.purges.end_pass(begun)
            self._count_at = began + _COUNT_EVERY * self._me.settings.heartbeat
        return pending

    def leave(self) -> None:
        self._lease.release()
