"""Runs `[purges] after` once for the fleet. Of the nodes that have it, a lease picks one."""

import time

import msgspec

from distrib.daemon.node.hooks import AFTER_PURGES, AfterPurges
from distrib.daemon.pipeline.pipeline import Pipeline
from distrib.daemon.sources.inbox import InboxSource
from distrib.daemon.sources.local import RetryingSource
from distrib.fleet.control.forwarding import Batch, Forwarding
from distrib.fleet.control.leases import Lease
from distrib.fleet.model.instances import MISSED_HEARTBEATS
from distrib.fleet.model.scopes import Scope
from distrib.fleet.store.leases import FORWARDING
from distrib.handlers.runtime.job import Notice

_KEY = AFTER_PURGES
_IDLE_POLL = 1
#: In seconds. Each round has every node write a heartbeat, so a larger fleet gets fewer rounds.
_SHORTEST_ROUND, _ROUND_PER_NODE = 0.5, 0.02
_LOOKS_PER_ROUND = 5


class AfterPurgesSource(RetryingSource):
    def __init__(self, pipeline: Pipeline, inbox: InboxSource) -> None:
        super().__init__(pipeline, inbox)
        self._lease = Lease(self.store, FORWARDING, self.me.incarnation)
        self._forwarding = Forwarding(self.store)
        self._is_holder = self._has_state = False
        #: The one that was started last, and one that has succeeded and is yet to be stored.
        self._batch: Batch | None = None
        self._finished: Batch | None = None
        self._look_at = self._not_before = 0.0

    @property
    def due_at(self) -> float:
        is_free = self._is_holder and self.may_start(_KEY)
        return max(self._look_at, self._not_before) if is_free else super().due_at

    def before_heartbeat(self) -> None:
        """Before the node is known, so that no purge is sent to it and not forwarded."""
        if self.me.config.after_purges and (self._is_holder or not self._has_state):
            self._forwarding.keep_alive(self.me.config.retention)
            self._has_state = True

    def on_heartbeat(self) -> None:
        if self._is_holder and _KEY not in self.runs and not self.may_start(_KEY):
            return  # it has failed here, so the lease may run out and another node may try
        heartbeat = self.me.settings.heartbeat
        retry_after = max(MISSED_HEARTBEATS * heartbeat, self.me.contention_pause)
        may = self.me.config.after_purges is not None and not self.is_stopping
        self._is_holder = may and self._lease.hold(MISSED_HEARTBEATS * heartbeat, retry_after)
        if not self._is_holder:
            self.me.problems.set(_KEY, None)

    def on_hint(self, hint: bytes) -> None:
        self._look_at = 0

    def run(self) -> None:
        if result := self.collect(_KEY):
            error = result.error or result.status
            self.me.problems.set(_KEY, None if result.status == "ok" else error)
            self._finished = self._batch if result.status == "ok" else None
        if self._finished:
            self._forwarding.finish(self._finished, self.me.config.retention)
            self._finished = None
        after = self.me.config.after_purges
        if after and self.due_at <= time.monotonic():
            self._look(after)

    def _look(self, after: AfterPurges) -> None:
        batch, now = self._forwarding.next_batch(after.wait), time.monotonic()
        pause = max(_SHORTEST_ROUND, self.me.fleet_size * _ROUND_PER_NODE)
        if batch and batch.scope:
            notice = _notice(batch.scope)
            self.start(_KEY, after.handler, {}, _KEY, scope=batch.scope, notice=notice)
            self._batch, self._not_before = batch, now + pause
            return
        if batch:
            self._forwarding.finish(batch, self.me.config.retention)
        self._not_before = now + pause / _LOOKS_PER_ROUND
        self._look_at = now if self._forwarding.is_waiting else now + max(_IDLE_POLL, pause)

    def leave(self) -> None:
        self._lease.release()


def _notice(scope: Scope) -> Notice:
    content = {"tags": [*scope.tags], "urls": [*scope.urls], "everything": scope.is_everything}
    return Notice(msgspec.json.encode(content), content)
