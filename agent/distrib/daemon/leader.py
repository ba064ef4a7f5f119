"""The housekeeping, the rollouts and the totals, while this agent holds the fleet's lease."""

import math
import time

from distrib.daemon.loop.part import Part
from distrib.daemon.node.identity import ThisNode
from distrib.fleet.control.housekeeping import Housekeeper
from distrib.fleet.control.leases import Lease
from distrib.fleet.control.rollouts import Rollouts
from distrib.fleet.control.tallying import Tallier
from distrib.fleet.model.instances import MISSED_HEARTBEATS
from distrib.fleet.store import FleetStore
from distrib.fleet.store.leases import HOUSEKEEPING

_ROLLOUT_POLL = 0.25
_REST = 10


class LeaderDuties(Part):
    def __init__(self, store: FleetStore, me: ThisNode) -> None:
        self._store = store
        self._me = me
        self._lease = Lease(store, HOUSEKEEPING, me.incarnation)
        self._housekeeper = Housekeeper(store)
        self._rollouts = Rollouts(store)
        #: Each with the time of its next step.
        self._talliers = {Tallier(store, is_bulk): math.inf for is_bulk in (False, True)}
        self._sweep_due = False
        self._advance_at = math.inf
        self._heartbeat_at = -math.inf

    @property
    def due_at(self) -> float:
        return 0 if self._sweep_due else min(self._advance_at, *self._talliers.values())

    def on_heartbeat(self) -> None:
        # A busy agent heartbeats more often than its timer says, and need not sweep as often.
        now = time.monotonic()
        self._sweep_due |= now - self._heartbeat_at > self._me.settings.heartbeat / 2
        self._heartbeat_at = now if self._sweep_due else self._heartbeat_at

    def run(self) -> None:
        if self.is_stopping:
            return
        if self._sweep_due:
            seconds = MISSED_HEARTBEATS * self._me.settings.heartbeat
            retry_after = max(seconds, self._me.contention_pause)
            leads = self._lease.hold(seconds, retry_after)
            self._advance_at = 0 if leads else math.inf
            self._talliers = dict.fromkeys(self._talliers, self._advance_at)
            retention, heartbeat = self._me.config.retention, self._me.settings.heartbeat
            self._sweep_due = leads and self._housekeeper.sweep(retention, heartbeat)
        if self._advance_at <= time.monotonic():
            moving = self._rollouts.advance()
            self._advance_at = time.monotonic() + _ROLLOUT_POLL if moving else math.inf
        for tallier, due_at in self._talliers.items():
            if due_at <= (began := time.monotonic()):
                counted, now = tallier.step(), time.monotonic()
                # Commands that are still open cannot be counted. Resting keeps a pass over many
                # cheap.
                pause = 0 if counted else _REST * (now - began)
                self._talliers[tallier] = now + pause if tallier.after else math.inf

    def leave(self) -> None:
        self._lease.release()
