"""The agent's part in tracking. It does nothing until a table is watched.

An agent with a memory file notes its database beside that. One of them also looks at the catalog in
each heartbeat: a migration can change what a query returns, or drop a trigger, and fire none.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from distrib.daemon.loop.part import Part
from distrib.daemon.pipeline.delivery import Runnable
from distrib.daemon.pipeline.pipeline import Pipeline
from distrib.errors import SetupError
from distrib.fleet.control.leases import Lease
from distrib.fleet.control.outages import GAP
from distrib.fleet.store import topics
from distrib.handlers.kinds.memory import Memory
from distrib.registry.sql.connections.link import Step
from distrib.registry.sql.purges import PurgeRow
from distrib.registry.sql.statements import Statement
from distrib.registry.store import Draft
from distrib.tracking.origin import DATABASE, DatabaseOrigin, remove_origin, write_origin
from distrib.tracking.tables import catalog
from distrib.tracking.tables.definitions import FUNCTION_PREFIX, PURGES_SCHEMA
from distrib.tracking.tags import WATCHED

#: In heartbeats. `distrib watch` tells the agents at once, but a restore does not.
_ASK_EVERY = 30
_CONTENDERS = 10
_KEY = "digest"
_ANY_WATCHED = (
    f"SELECT 1 FROM pg_catalog.pg_proc WHERE proname > '{FUNCTION_PREFIX}'"
    f" AND proname < '{FUNCTION_PREFIX}g' LIMIT 1"
)


class TableWatch(Part):
    def __init__(self, pipeline: Pipeline) -> None:
        self._sql, self._me = pipeline.store.sql, pipeline.me
        self._lease = Lease(pipeline.store, "watching", self._me.incarnation)
        self._files: list[Path] = []
        #: When to ask whether any table is watched. Once one is, the duty lasts until a reload.
        self._ask_at = math.inf
        self._is_on_duty = False
        pipeline.on_accept.append(self._note)

    @property
    def due_at(self) -> float:
        return math.inf if self.is_stopping else self._ask_at

    def on_config(self) -> None:
        self.close()
        handlers = (it for it in self._me.config.handlers.values() if it.takes_purges)
        steps = (it for handler in handlers for it in handler.actions())
        self._files = [it.writer.path for it in steps if isinstance(it, Memory)]
        self.on_join(False)

    def on_join(self, rewound: bool) -> None:
        """The URL may lead to another database by now."""
        self.close()
        is_possible = self._files and self._sql.database.address.kind == "postgres"
        self._is_on_duty, self._ask_at = False, 0 if is_possible else math.inf

    def _note(self, runnable: Runnable) -> None:
        scope = runnable.scope
        if runnable.handler.takes_purges and (WATCHED in scope.tags or scope.is_everything):
            self._ask_at = 0 if self._ask_at < math.inf else math.inf

    def run(self) -> None:
        if time.monotonic() < self.due_at:
            return
        problem = None
        try:
            if self._query(_ANY_WATCHED):
                self._begin()
        except (SetupError, OSError) as error:
            problem = f"no tracked value is cached: {error}"
        self._me.problems.set("watch", problem)
        later = time.monotonic() + _ASK_EVERY * self._me.settings.heartbeat
        self._ask_at = math.inf if self._is_on_duty else later

    def _begin(self) -> None:
        ((database, schema),) = self._query(f"SELECT {DATABASE}, {PURGES_SCHEMA}")
        if schema:
            self._look_at_catalog()  # first, so that its purge ends no value on a new set-up
            for it in self._files:
                write_origin(it, DatabaseOrigin(database.decode(), schema.decode(), self._sql.name))
            self._is_on_duty = True

    def on_heartbeat(self) -> None:
        if self._is_on_duty and not self.is_stopping:
            self._look_at_catalog()

    def _look_at_catalog(self) -> None:
        heartbeat = self._me.settings.heartbeat
        if not self._lease.hold(GAP * heartbeat, heartbeat * (self._me.fleet_size // _CONTENDERS)):
            return
        with suppress(SetupError):  # without the table of purges, no node has a lease
            digest = b'"%s"' % sha256(self._query(catalog.QUERY)[0][0]).hexdigest().encode()
            if not (seen := self._sql.get(topics.WATCHED, _KEY)) or seen.body != digest:
                self._sql.purges.add([PurgeRow(WATCHED)])
                self._sql.put([Draft([topics.WATCHED], _KEY, digest)])

    def _query(self, text: str) -> Sequence[Sequence[Any]]:
        return self._sql.database.use(lambda it: it.run([Step(Statement(text), {})]))[0].rows

    def leave(self) -> None:
        self._lease.release()

    def close(self) -> None:
        for it in self._files:
            remove_origin(it)
