"""The agent's part in tracking. It writes nothing while no table is watched.

An agent with a memory file notes its database beside that. One of them also looks at the catalog in
each heartbeat: a migration can change what a query returns, or drop a trigger, and fire none.
The catalog's digest is stored for as long as tracked values may exist.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distrib.daemon.loop.part import Part
from distrib.daemon.memory_lease import leased_steps
from distrib.daemon.pipeline.delivery import Runnable
from distrib.daemon.pipeline.pipeline import Pipeline
from distrib.errors import SetupError
from distrib.fleet.control.leases import Lease
from distrib.fleet.control.outages import GAP
from distrib.fleet.model.scopes import Scope
from distrib.fleet.send.numbering import number
from distrib.fleet.store import topics
from distrib.fleet.store.purges import TABLE_SENDER, Pending
from distrib.registry.sql.connections.link import Step
from distrib.registry.sql.purges import ReadRows
from distrib.registry.sql.statements import Statement
from distrib.registry.store import Draft
from distrib.tracking.origin import DATABASE, DatabaseOrigin, remove_origin, write_origin
from distrib.tracking.tables import catalog
from distrib.tracking.tables.definitions import PURGES_SCHEMA, any_watched
from distrib.tracking.tags import WATCHED

#: In heartbeats. `distrib watch` tells the agents at once, but a restore does not.
_ASK_EVERY = 30
_TRIES = 5
_KEY = "digest"


class TableWatch(Part):
    def __init__(self, pipeline: Pipeline) -> None:
        self._store, self._sql, self._me = pipeline.store, pipeline.store.sql, pipeline.me
        self._lease = Lease(pipeline.store, "watching", self._me.incarnation)
        self._files: list[Path] = []
        #: When to ask whether there is a duty.
        self._ask_at = math.inf
        self._is_on_duty = self._was_on_duty = False
        pipeline.on_accept.append(self._note)

    @property
    def due_at(self) -> float:
        return math.inf if self.is_stopping else self._ask_at

    def on_config(self) -> None:
        self.close()
        self._files = [it.writer.path for it in leased_steps(self._me.config)]
        self.on_join(False)

    def on_join(self, rewound: bool) -> None:
        """The URL may lead to another database by now."""
        self.close()
        self._is_on_duty = False
        self._ask_now()

    def _ask_now(self) -> None:
        is_possible = self._files and self._sql.database.address.kind == "postgres"
        self._ask_at = 0 if is_possible else math.inf

    def _note(self, runnable: Runnable) -> None:
        scope = runnable.scope
        if runnable.handler.takes_purges and (WATCHED in scope.tags or scope.is_everything):
            self._ask_now()

    def run(self) -> None:
        if time.monotonic() < self.due_at:
            return
        with self._ending_on_failure():
            if not (self._sql.get(topics.WATCHED, _KEY) or self._is_any_watched()):
                self._end()
            elif not self._is_on_duty:
                self._begin()
            else:
                self._ask_at = math.inf
            self._me.problems.set("watch", None)

    def on_heartbeat(self) -> None:
        if self._is_on_duty and not self.is_stopping:
            with self._ending_on_failure():
                if not self._look_at_catalog():
                    self._end()

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (SetupError, OSError) as error:
            self._me.problems.set("watch", f"no tracked value is cached: {error}")
            self._end()

    def _begin(self) -> None:
        ((database, schema),) = self._query(f"SELECT {DATABASE}, {PURGES_SCHEMA}")
        # The look is first, so that its purge ends no value on a new set-up.
        if not (self._look_at_catalog() and schema):
            self._end()
            return
        for it in self._files:
            write_origin(it, DatabaseOrigin(database.decode(), schema.decode(), self._sql.name))
        self._is_on_duty, self._was_on_duty, self._ask_at = True, True, math.inf

    def _end(self) -> None:
        """Where triggers have been, a restore may be about to bring them back."""
        self.close()
        self._is_on_duty = False
        pause = (1 if self._was_on_duty else _ASK_EVERY) * self._me.settings.heartbeat
        self._ask_at = time.monotonic() + pause
        self._lease.release()

    def _look_at_catalog(self) -> bool:
        """False if it has found that no table is watched."""
        if not self._lease.hold(GAP * self._me.settings.heartbeat, self._me.contention_pause):
            return True
        digest = b'"%s"' % self._query(catalog.DIGEST)[0][0]
        if (seen := self._sql.get(topics.WATCHED, _KEY)) and seen.body == digest:
            return True
        if self._is_any_watched():
            if self._purge():
                self._sql.put([Draft([topics.WATCHED], _KEY, digest)])
            return True
        if seen and self._purge():
            self._sql.remove([seen])
        return False

    def _purge(self) -> bool:
        """Straight into the log: the change may be that nobody can insert into distrib_purges."""
        store, retention = self._store, self._me.config.retention
        purge = Pending(ReadRows([], math.inf), Scope((WATCHED,)), set(), {}, TABLE_SENDER, "")
        return any(number(store, retention, purge, store.log.head()) for _ in range(_TRIES))

    def _is_any_watched(self) -> bool:
        return bool(self._query(any_watched(self._sql.name)))

    def _query(self, text: str) -> Sequence[Sequence[Any]]:
        return self._sql.database.use(lambda it: it.run([Step(Statement(text), {})]))[0].rows

    def leave(self) -> None:
        self._lease.release()

    def close(self) -> None:
        for it in self._files:
            remove_origin(it)
