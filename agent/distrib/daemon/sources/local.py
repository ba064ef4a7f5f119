"""The base of the sources whose commands come from the node itself."""

import math
import time
from contextlib import suppress
from typing import Any

from msgspec import Struct

from distrib.common.backoff import backoff
from distrib.common.durations import micros
from distrib.daemon.loop.part import Part
from distrib.daemon.node.journal import Release
from distrib.daemon.pipeline.delivery import Delivery, Runnable
from distrib.daemon.pipeline.pipeline import Pipeline
from distrib.daemon.sources.inbox import InboxSource
from distrib.errors import UsageError
from distrib.fleet.model import records
from distrib.fleet.model.commands import Command
from distrib.fleet.model.records import Record
from distrib.fleet.model.results import Result
from distrib.fleet.model.scopes import EVERYTHING, Scope
from distrib.fleet.store.broadcasts import Tick
from distrib.handlers import Handler
from distrib.handlers.runtime.job import Notice

_LONGEST_PAUSE = 60

JOIN_SENDER = "on_join"


class LocalRun(Struct):
    runnable: Runnable
    args: dict[str, Any]

    @property
    def result(self) -> Result | None:
        return self.runnable.delivery.answer


class LocalSource(Part):
    """A subclass calls `start` from its `run`, and says in `due_at` when it next wants to run.

    `start` puts an already claimed message into the node's own inbox. That gives the run a record,
    a result and a place in its handler's lane. The inbox is the `Source` that finishes it.
    """

    def __init__(self, pipeline: Pipeline, inbox: InboxSource) -> None:
        self.store, self.me, self.journal = pipeline.store, pipeline.me, pipeline.journal
        self.lanes, self.inbox = pipeline.lanes, inbox
        #: The newest run that was started under each key.
        self.runs: dict[str, LocalRun] = {}

    def start(
        self,
        key: str,
        handler: Handler,
        args: dict[str, Any],
        sender: str,
        *,
        release: Release | None = None,
        tick: Tick | None = None,
        scope: Scope = EVERYTHING,
        schedule: tuple[str, int] = ("", 0),
        notice: Notice | None = None,
    ) -> None:
        """Runs a handler with no signature, so the source must be as trusted as the config.

        `key` is any name by which the subclass finds the run in `runs`. The history shows `sender`.
        `release` is the retained command that this run applies. Nothing
        starts if another node has taken `tick`. Raises UsageError for wrong arguments.
        """
        me, now, bound = self.me, self.store.now(), handler.bind(args)
        keep_until = now + micros(me.config.retention)
        # No agent admits this kind from an inbox, so after a crash it is answered as interrupted.
        command_id = self.store.new_key(now)
        command = Command(self.store.name, command_id, "local", handler.name, now, keep_until)
        command.sender, command.keep_until = sender, keep_until
        command.args, command.retain = args, release is not None
        command.scope = None if scope.is_everything else scope
        record = Record(records.FORMAT, command, [me.id])
        record.schedule, record.tick = schedule
        if message := self.store.broadcasts.commit_local(record, me.incarnation, tick):
            delivery = Delivery(self.inbox, message, me.id, name=handler.name, command=command)
            due, is_join = release.due if release else 0, sender == JOIN_SENDER
            runnable = Runnable(
                delivery, handler, bound, due, scope, notice, is_join, release=release
            )
            self.runs[key] = LocalRun(runnable, args)
            self.inbox.accept(runnable)

    def is_under_way(self, key: str) -> bool:
        return key in self.runs and self.inbox.has(self.runs[key].runnable.delivery)

    def on_config(self) -> None:
        """The inbox drops all waiting commands now, to admit them again. It cannot admit ours, so
        those that the new config allows are put back here. The others end as cancelled."""
        for key, run in self.runs.items():
            handler = self.me.config.handlers.get(run.runnable.handler.name)
            if handler and run.result is None and not self.is_under_way(key):
                with suppress(UsageError):
                    run.runnable.handler, run.runnable.args = handler, handler.bind(run.args)
                    self.inbox.accept(run.runnable)

    def on_join(self, rewound: bool) -> None:
        LocalSource.on_config(self)


class RetryingSource(LocalSource):
    """For runs that are repeated until they succeed, with growing pauses.

    Its `run` first calls `collect`, and then `start` if `may_start`. It needs no other `due_at`.
    """

    def __init__(self, pipeline: Pipeline, inbox: InboxSource) -> None:
        super().__init__(pipeline, inbox)
        #: By key: how many runs have failed in a row, and when the next may start.
        self._failures: dict[str, tuple[int, float]] = {}

    def collect(self, key: str) -> Result | None:
        """Returns the result of a run that is over, and forgets that run."""
        if key not in self.runs or self.is_under_way(key):
            return None
        result, (failures, _) = self.runs.pop(key).result, self._failures.pop(key, (0, 0))
        if result and result.status != "ok":
            pause = backoff(failures, 1, _LONGEST_PAUSE)
            self._failures[key] = failures + 1, time.monotonic() + pause
        return result

    def may_start(self, key: str) -> bool:
        _, retry_at = self._failures.get(key, (0, 0))
        return not (self.is_stopping or key in self.runs) and time.monotonic() >= retry_at

    def start_over(self, key: str) -> None:
        """A run that is under way no longer counts, and the next need not wait."""
        self.runs.pop(key, None)
        self._failures.pop(key, None)

    def on_config(self) -> None:
        """A dropped run is not put back, since another starts. The config may fix a failure."""
        self._failures.clear()

    def on_join(self, rewound: bool) -> None:
        self.on_config()

    @property
    def due_at(self) -> float:
        if not self._failures:
            return math.inf
        now = time.monotonic()
        return min((at for _, at in self._failures.values() if at > now), default=math.inf)
