"""The agent's loop. Its thread owns the connection, the journal and all state."""

import math
import os
import time
from functools import partial

from distrib import __version__
from distrib.config import Config
from distrib.daemon.admission import Admission
from distrib.daemon.connection import Connection
from distrib.daemon.delivery import Delivery
from distrib.daemon.inbox import Inbox
from distrib.daemon.journal import Journal
from distrib.daemon.lanes import Lanes
from distrib.daemon.mailbox import Mailbox
from distrib.daemon.membership import Membership
from distrib.daemon.outbox import Outbox
from distrib.daemon.policy import Policy
from distrib.daemon.state import lock_state_folder
from distrib.daemon.timers import Timers
from distrib.errors import ConfigError, RegisterError, SetupError
from distrib.fleet import topics
from distrib.fleet.housekeeping import Housekeeper
from distrib.fleet.instances import MISSED_HEARTBEATS
from distrib.handlers import Host
from distrib.logs import Logger
from distrib.registry.sql.store import SqlStore
from distrib.text import printable

#: After the drain, how long handlers get to die and their results to be stored.
_LAST_WORDS = 5


class Agent:
    def __init__(self, config: Config, log: Logger) -> None:
        self._log = log = log.bind(instance=config.instance_id)
        heartbeat = config.instance.heartbeat
        # With the heartbeat that meets it, a stall is noticed within three.
        self._store = store = SqlStore.from_config(config, timeout=min(max(2 * heartbeat, 2), 10))
        folder = config.state_folder
        self._lock = lock_state_folder(folder)
        self.mailbox = Mailbox()
        self._host = Host(config.folder, folder, config.instance_id, [], self._report, self._lock)
        policy = Policy(config, self._host)
        self._host.protected = policy.protected
        self._journal = journal = Journal(folder)
        self._me = me = Membership(store, policy)
        self._connection = Connection(store, log)
        self._outbox = Outbox(store, me, journal, log)
        self._lanes = Lanes(store, me, journal, self.mailbox, self._on_done)
        self._inbox = Inbox(store, me, Admission(store, me, journal), self._lanes, self._outbox)
        self._housekeeper = Housekeeper(store, me.incarnation)
        self._timers = Timers(self.mailbox)
        self._beat_due = self._sweep_due = True
        self._has_registered = False
        #: When what is still running gets killed; None until a stop is asked for.
        self._stop_at: float | None = None

    def run(self) -> None:
        """Until it has been stopped."""
        self._me.policy.handlers.start()
        self._timers.every("heartbeat", self._config.instance.heartbeat, self._on_heartbeat)
        try:
            while not self._has_stopped():
                self._turn()
            self._leave()
        finally:
            self._close()

    def stop(self) -> None:
        """An event. The first lets running commands finish; the second ends them."""
        drain = self._config.instance.drain if self._stop_at is None else 0
        self._stop_at = min(self._stop_at or math.inf, time.monotonic() + drain)
        self._log.info("stopping", drain=drain if self._lanes.busy else None)

    @property
    def _config(self) -> Config:
        return self._me.policy.config

    def _turn(self) -> None:
        connection = self._connection
        if time.monotonic() >= connection.retry_at:
            try:
                self._work()
                connection.succeeded()
            except Exception as error:
                self._on_failure(error)
        self._outbox.log()
        self.mailbox.wait(self._next_turn() - time.monotonic(), connection.fileno())
        self._timers.follow_clock()

    def _work(self) -> None:
        inbox, stopping = self._inbox, self._stop_at is not None
        if self._beat_due:
            self._beat()
        self._take_hints()
        if not stopping:
            if inbox.read_at <= time.monotonic():
                inbox.read()
            self._lanes.start()
        self._lanes.claim_slow_ones()
        if self._outbox.waiting:
            for delivery, settled in self._outbox.flush():
                inbox.forget(delivery)
                if not settled:
                    inbox.expect_mail()
        if self._sweep_due and not stopping:
            lease = MISSED_HEARTBEATS * self._config.instance.heartbeat
            leads = self._housekeeper.lead(lease)
            self._sweep_due = leads and self._housekeeper.sweep(self._config.register.retention)
        # Wake-ups that came during a query have left the socket already.
        self._take_hints()

    def _beat(self) -> None:
        me, connection = self._me, self._connection
        if not self._journal.memory.born:
            self._journal.memory.born = self._store.now()
            self._journal.save()
        # Listening comes first, so that nothing sent to the new registration goes unheard.
        if connection.listen([me.inbox, topics.COMMANDS]):
            if connection.wakes:
                self._timers.cancel("poll")
            else:
                self._timers.every("poll", self._config.instance.poll, self._inbox.expect_mail)
        me.beat()
        self._beat_due = False
        self._inbox.expect_mail()
        if not self._has_registered:
            self._has_registered = True
            register = str(self._store.database.address)
            self._log.info(
                "ready", version=__version__, register=register, wakeups=connection.wakes
            )

    def _take_hints(self) -> None:
        for hint in self._connection.drain():
            self._inbox.take_hint(hint)

    def _next_turn(self) -> float:
        now = time.monotonic()
        latest = now + self._config.instance.heartbeat
        if self._stop_at is not None:
            latest = min(latest, now + 0.1)
        if self._connection.problem:
            return min(latest, self._connection.retry_at)
        if self._outbox.waiting or self._beat_due:
            return now
        if self._stop_at is not None:
            return min(latest, self._lanes.next_claim) if self._lanes.busy else now
        if self._lanes.startable or self._sweep_due:
            return now
        return min(latest, self._inbox.read_at, self._lanes.next_claim)

    def _on_heartbeat(self) -> None:
        self._beat_due = self._sweep_due = True

    def _on_done(self, delivery: Delivery) -> None:
        if delivery.result:
            self._outbox.add(delivery)
        else:
            self._inbox.forget(delivery)
            self._inbox.expect_mail()

    def _on_failure(self, error: Exception) -> None:
        if isinstance(error, SetupError | ConfigError) and not self._has_registered:
            raise error
        if not isinstance(error, RegisterError) and str(error) != self._connection.problem:
            self._log.error("unexpected error", exc_info=error)
        self._connection.failed(error)
        self._beat_due = True

    def _report(self, subject: str, problem: str | None) -> None:
        self.mailbox.post(partial(self._set_problem, printable(subject), problem))

    def _set_problem(self, subject: str, problem: str | None) -> None:
        if problem is None:
            self._me.problems.pop(subject, None)
        elif self._me.problems.get(subject) != (problem := printable(problem)[:500]):
            self._me.problems[subject] = problem
            self._log.warning("problem", subject=subject, problem=problem)

    def _has_stopped(self) -> bool:
        if self._stop_at is None:
            return False
        overdue = time.monotonic() - self._stop_at
        if overdue >= 0:
            self._lanes.abandon()
        if self._lanes.busy:
            return overdue > _LAST_WORDS
        # Results that the register will not take now are in the journal for the next agent.
        return not self._outbox.waiting or overdue > (
            0 if self._connection.problem else _LAST_WORDS
        )

    def _leave(self) -> None:
        if self._has_registered and not self._connection.problem:
            try:
                self._housekeeper.resign()
                self._me.beat(leaving=True)
            except RegisterError as error:
                self._log.warning("could not leave", error=str(error))
        self._log.info("stopped")

    def _close(self) -> None:
        self._timers.close()
        self._connection.close()
        self._lanes.close()
        self._host.close()
        self._journal.close()
        os.close(self._lock)
