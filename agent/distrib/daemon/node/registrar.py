"""This node's registration: how it joins, keeps its id or yields it, and heartbeats."""

import secrets
import socket
import time
from typing import Literal

from distrib import __version__
from distrib.common import limits
from distrib.common.durations import micros
from distrib.config.machine import boot_token
from distrib.daemon.node.heartbeat import Heartbeat
from distrib.daemon.node.identity import ThisNode
from distrib.daemon.node.journal import Journal
from distrib.daemon.node.uptime import uptime
from distrib.fleet.control.outages import close_gap
from distrib.fleet.model import instances
from distrib.fleet.model.instances import Instance, Registration
from distrib.fleet.store import FleetStore

Departure = Literal["left", "stopped"]
Join = Literal["joined", "rewound"]

_REPLACED_KEPT = 16


class Registrar:
    def __init__(
        self, store: FleetStore, me: ThisNode, journal: Journal, heartbeat: Heartbeat
    ) -> None:
        self._store = store
        self._me = me
        self._journal = journal
        self._heartbeat = heartbeat
        self._boot = boot_token(me.config.parsed.state_folder)
        self._predecessor = journal.state.incarnation
        self.has_registered = False
        #: Set until the register has confirmed it, so that a join whose reply is lost is repeated.
        self._join: Join | None = None
        self._was_cut_off = self._has_restored = False
        self._beat_at = 0.0

    @property
    def is_due(self) -> bool:
        return self._me.heartbeat_due or self._store.clock_stepped_at > self._beat_at

    @property
    def registered_until(self) -> float:
        """The uptime from which the registration may have expired."""
        return self._heartbeat.sent_at + self._me.settings.ttl

    def on_outage(self) -> None:
        self._was_cut_off = self._me.heartbeat_due = True
        self._heartbeat.on_outage()

    def renew(self, departure: Departure | None = None) -> bool:
        """For an agent that is stopping, and so does not join again if this fails."""
        if not self._was_cut_off and self._send(None, departure):
            return True
        self._restore_results()
        self._was_cut_off = False
        return self._send_late(departure)

    def _restore_results(self) -> None:
        """After a rewind. It cannot leave that to the next agent, since there may be none."""
        if not self.has_registered or self._has_restored:
            return
        if self._join == "rewound" or self._has_gone_back(self._store.instances.get(self._me.id)):
            self._store.results.restore(self._me.id, self._journal.broadcast_results())
            self._has_restored = True

    def _send_late(self, departure: Departure | None = None) -> bool:
        """Tries twice: the heartbeat fails if another agent has just made up for an outage."""
        return any(self._send(self._close_gap(), departure) for _ in range(2))

    def _close_gap(self) -> int:
        """Extends all registrations past an outage. It must come before a join or a late heartbeat,
        because the outage is measured from the newest heartbeat of any node."""
        settings = self._me.settings
        return close_gap(self._store, settings.heartbeat, settings.ttl, self.has_registered)

    def _send(self, as_of: int | None = None, departure: Departure | None = None) -> bool:
        self._beat_at = time.monotonic()
        return self._heartbeat.send(self._describe(departure), as_of, durable=bool(departure))

    def beat(self) -> Join | None:
        """Renews the registration, or joins anew if the node may have missed commands."""
        may_renew = self.has_registered and not self._join and uptime() < self.registered_until
        if may_renew and not self._was_cut_off and self._send():
            return None
        found = self._store.instances.get(self._me.id)
        if self._has_gone_back(found):
            self._join = "rewound"
        self._was_cut_off = False
        if self.has_registered:
            is_intact = found and not found.lapsed and not self._join
            if may_renew and is_intact and self._send_late():
                return None
            self._yield_id(found)
        elif self._resume(found):
            self.has_registered = True
            return None
        self._join = join = self._join or "joined"
        self._register()
        self._join = None
        return join

    def _has_gone_back(self, found: Instance | None) -> bool:
        """The first agent to notice tells all others, also those whose own writes have survived."""
        if not (found and found.message.version == 0):
            if self._join or not self._has_lost_writes(found):
                # If its row is missing it was forgotten, or the register is older than its join.
                return self.has_registered and found is None
            self._store.instances.announce_rewind()
        self._me.log.warning("register went back in time")
        return True

    def _has_lost_writes(self, found: Instance | None) -> bool:
        state, owner = self._journal.state, found and found.message.owner
        if found:
            least = self._heartbeat.version if self.has_registered else state.version
            is_older = owner == state.incarnation and (found.message.version or 0) < least
            if is_older or owner in state.replaced:
                return True
        return self._heartbeat.has_lost_a_landmark(is_registered=owner == self._me.incarnation)

    def _yield_id(self, found: Instance | None) -> None:
        me = self._me
        ours = me.incarnation, *self._journal.state.replaced
        if found and found.message.owner not in ours and found.state in ("live", "late"):
            problem = f"another machine has taken the id {me.id}: give each its own instance.id"
            me.id = f"{me.configured_id[: limits.ID_LENGTH - 5]}-{secrets.token_hex(2)}"
            me.log.error("displaced", problem=problem, new_id=me.id)

    def _resume(self, found: Instance | None) -> bool:
        """After a plain restart, take over the last agent's registration, which never expired."""
        me, state, ttl = self._me, self._journal.state, micros(self._me.settings.ttl)
        state.born = state.born or self._store.now()
        if found is None or found.lapsed:
            me.id = me.configured_id
        if found is None:
            return False
        # Keep publishing which retained commands it has applied, until it has read them again.
        me.retained = sorted(found.registration.applied)
        if found.registration.boot == self._boot and not state.incarnation:  # a wiped journal
            for handler, (attempted, succeeded) in found.registration.applied.items():
                self._journal.note_applied(handler, attempted, succeeded)
            state.last = {name: it.after_a_crash() for name, it in found.registration.last.items()}
        # A journal from a running agent of another boot may be a copy that lacks its newest runs.
        is_current = state.stopped or state.boot == self._boot
        # Another agent may have extended the registration, so its expiry does not show the absence.
        has_lapsed = found.lapsed or self._store.now() > found.message.touched_at + ttl
        if self._join or has_lapsed or found.message.owner != state.incarnation or not is_current:
            return False
        self._record_start()
        as_of, began = self._close_gap(), uptime()
        if not self._store.instances.take_over(found, me.incarnation):
            return False
        self._took_over(None, began)
        return self._send(as_of)

    def _register(self) -> None:
        """Journal the on_join handlers before registering, so that they run after a crash too."""
        me = self._me
        self._journal.owe(it.name for it in me.config.handlers.values() if it.on_join)
        self._record_start()
        self._close_gap()
        began, self._beat_at, registration = uptime(), time.monotonic(), self._describe()
        self._store.instances.register(*me.holder, registration, micros(me.settings.ttl))
        self._took_over(registration, began)
        self.has_registered = True
        me.log.info("joined", id=me.id)

    def _took_over(self, stored: Registration | None, began: float) -> None:
        self._heartbeat.start_over(stored, began)
        state = self._journal.state
        if self._predecessor and self._predecessor not in state.replaced:
            state.replaced = [*state.replaced, self._predecessor][-_REPLACED_KEPT:]
            self._journal.save()

    def _record_start(self) -> None:
        me, state = self._me, self._journal.state
        state.boot, state.incarnation, state.stopped = self._boot, me.incarnation, False
        state.alias, state.version = me.id if me.clone_of else None, 0
        self._journal.save()

    def record_stop(self) -> None:
        if self.has_registered:
            state = self._journal.state
            state.stopped, state.version = True, self._heartbeat.flushed_version
            self._journal.save()

    def _describe(self, departure: Departure | None = None) -> Registration:
        me, config = self._me, self._me.config
        return Registration(
            v=instances.FORMAT,
            heartbeat=me.settings.heartbeat,
            cursor=me.cursor,
            since=me.since,
            logs_in=bool(me.fleet_size) and not me.keeps_connection,
            labels=me.labels,
            bindings=me.bindings,
            queues=me.settings.queues,
            handlers=sorted(config.handlers),
            timeouts={it.name: it.longest for it in config.handlers.values() if it.longest > 300},
            lanes={it.name: it.lane for it in config.handlers.values() if it.lane},
            host=socket.gethostname(),
            version=__version__,
            config=config.parsed.digest,
            keys=sorted({key for keys in config.keys.values() for key in keys.fingerprints}),
            left=departure == "left",
            stopped=departure == "stopped",
            ephemeral=me.settings.ephemeral,
            signed_purges=any(it.signed for it in config.handlers.values() if it.takes_purges),
            problems=me.problems.listed(),
            clone_of=me.clone_of,
            boot=self._boot,
            started=me.started,
            applied={name: self._journal.applied(name) for name in me.retained},
            last=dict(self._journal.state.last),
            scheduled=dict(self._journal.state.scheduled),
            blocking=[it.name for it in config.handlers.values() if it.block_traffic],
            unready=not me.is_ready,
            serving=me.is_serving,
        )
