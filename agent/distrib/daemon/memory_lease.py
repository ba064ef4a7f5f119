"""Keeps the lease in the memory files of `clearCache`, without which no `Cache` serves.

A lease that starts at T says that every clear and purge sent to this node before T has reached the
file. T is the time before a heartbeat that was followed by complete reads of the table of purges,
the log and the inbox. T does not pass a clear that has arrived until that has reached the file.

While the table is slow to read, the draining agent's read of it stands in for this node's. T is
then the time before an earlier heartbeat, after which that read is known to have begun.

T stands still while one of these lasts:

pending   A clear has been admitted, and has not reached the files.
failed    The newest clear failed before its memory step.
owed      The node may have missed a clear, and the whole one that makes up for it is yet to come.

It relies on the log and the inbox running before it in each turn, in that order, and reading after
each heartbeat.
"""

from collections.abc import Callable
from functools import partial

from distrib.cache.writer import Writer
from distrib.daemon.loop.part import Part
from distrib.daemon.node.config import NodeConfig
from distrib.daemon.pipeline.delivery import Answered, Delivery, Runnable
from distrib.daemon.pipeline.lanes import Execution
from distrib.daemon.pipeline.pipeline import Pipeline
from distrib.daemon.sources.inbox import InboxSource
from distrib.daemon.sources.purge_log.source import LogSource
from distrib.errors import ConfigError, SetupError
from distrib.fleet.model.commands import CLEAR_CACHE
from distrib.fleet.model.instances import MISSED_HEARTBEATS
from distrib.fleet.model.scopes import EVERYTHING
from distrib.fleet.store.purges import GRANT, Passes
from distrib.handlers.defaults import built_in
from distrib.handlers.kinds.memory import Memory

_FAILED = f"{CLEAR_CACHE} failed before its memory step, so no Cache serves until a run gets there"
#: In heartbeats: after so long, the draining agent should have made a pass.
_PASS_DUE = 0.75


def leased_steps(config: NodeConfig) -> list[Memory]:
    handler = next((it for it in config.handlers.values() if it.takes_purges), None)
    return [it for it in handler.actions() if isinstance(it, Memory)] if handler else []


class MemoryLease(Part):
    def __init__(self, pipeline: Pipeline, inbox: InboxSource, log: LogSource) -> None:
        self._pipeline, self._me, self._inbox, self._log = pipeline, pipeline.me, inbox, log
        self._steps: list[Memory] = []
        #: Uptimes: of the newest heartbeat that a read of the table has followed, of the newest
        #: that all reads have followed, and of the start of the lease that is in the files.
        self._beat_at = self._read_after = self._granted = 0.0
        #: While the table is slow: a heartbeat's uptime, and the count of passes just after it.
        self._awaited: tuple[float, Passes] | None = None
        #: The clears that have not reached the files, each with the latest start that it allows.
        self._pending: dict[Delivery, float] = {}
        #: The newest run of a clear. It is kept until its results have been seen.
        self._execution: Execution | None = None
        self._has_failed = False
        #: Whether the clear that the node owes has yet to reach the files. It may then fail in a
        #: later step and stay owed, which is no reason to withhold the lease.
        self._awaits_clear = False
        #: Whether the newest run is such a clear: a whole one that began after the last miss.
        self._is_making_up = False
        pipeline.on_accept.append(self._note)
        pipeline.on_answer.append(self._conclude)
        pipeline.lanes.on_start.append(self._note_start)

    def on_config(self) -> None:
        steps = leased_steps(self._me.config)
        for writer in self._writers() - {it.writer for it in steps}:
            writer.end_lease(allow_stale=False)  # purges will now be `ok` without reaching it
            writer.close()
        self._steps, self._has_failed = steps, False
        self._me.reads_table, self._awaited = bool(steps), None
        self._me.problems.set("memory", None)
        self._note_miss()

    def on_join(self, rewound: bool) -> None:
        """It may have missed purges, whether or not `on_join` is set."""
        self._read_after, self._awaited = 0, None
        self._note_miss()
        for writer in self._writers():
            writer.end_lease(allow_stale=False)

    def on_heartbeat(self) -> None:
        problem = None
        if self._steps and not self.is_stopping:
            try:
                self._beat_at = self._cover_table(self._pipeline.heartbeat.sent_at)
                self._pipeline.lookout.look_anew()
            except SetupError as error:  # purges may wait there unseen
                problem = f"no Cache serves: {error}. {GRANT}"
        self._me.problems.set("lease", problem)

    def _cover_table(self, sent_at: float) -> float:
        """Returns the newest heartbeat that a complete read of the table has followed."""
        purges = self._pipeline.store.purges
        passes = purges.passes() if purges.was_slow else None
        if passes and self._awaited:
            earlier, passes_then = self._awaited
            if passes.has_whole_pass_since(passes_then):
                self._awaited = sent_at, passes
                return earlier
            if sent_at - earlier < _PASS_DUE * self._me.settings.heartbeat:
                return self._beat_at
        self._apply_table()
        self._awaited = (sent_at, passes) if passes else None
        return sent_at

    def _apply_table(self) -> None:
        """The agent that drains the table of purges may be dead, so its rows cannot be waited for.

        The log is read after this. A row that has gone by now is there, or in the inbox.
        """
        purges = self._pipeline.store.purges
        if not purges.has_table():
            return
        pending = purges.pending()
        if (scope := EVERYTHING if pending.is_full else pending.scope) is not None:
            self._each(partial(Writer.purge, tags=scope.tags, urls=scope.urls))

    def _note(self, runnable: Runnable) -> None:
        if self._steps and runnable.handler.takes_purges:
            self._pending.setdefault(runnable.delivery, self._read_after)

    def _conclude(self, answered: Answered) -> None:
        """Called before the result is stored, so no result is `ok` while the files are stale."""
        delivery = answered.delivery
        if not self._steps or not built_in(delivery.name).takes_purges:
            return
        self._pending.pop(delivery, None)
        if delivery in self._reached():
            self._has_failed = False
            self._awaits_clear &= not self._is_making_up
        else:
            self._each(Writer.purge)
            self._has_failed |= answered.result.status in ("failed", "timeout")
            if answered.result.status != "ok":
                self._note_miss()

    def _note_miss(self) -> None:
        """The steps before `memory` may have missed a purge, and would refill a `Cache`."""
        self._awaits_clear, self._is_making_up = self._owes_clear(), False

    def _owes_clear(self) -> bool:
        return any(built_in(it).takes_purges for it in self._pipeline.journal.state.owed)

    def _note_start(self, execution: Execution) -> None:
        if execution.runnables[0].handler.takes_purges:
            self._execution = execution
            self._is_making_up = execution.invocation.job.scope is None

    def _reached(self) -> set[Delivery]:
        execution = self._execution
        if execution and all(it.was_reached_by(execution.invocation.job) for it in self._steps):
            return {it.delivery for it in execution.runnables}
        return set()

    def run(self) -> None:
        if not self._steps or self.is_stopping:
            return
        if self._log.is_complete and self._inbox.is_complete and not self._has_postponed():
            self._read_after = self._beat_at
        if self._pending:
            self._review_pending()
        if self._has_failed:
            self._me.problems.set("memory", _FAILED)
            return
        start = min([self._read_after, *self._pending.values()])
        self._awaits_clear = self._awaits_clear and self._owes_clear()
        if start > self._granted and not self._awaits_clear:
            self._granted = start
            end = start + MISSED_HEARTBEATS * self._me.settings.heartbeat
            self._each(partial(Writer.grant, start=start, end=end))

    def _review_pending(self) -> None:
        for delivery in self._reached():
            self._pending.pop(delivery, None)
        # Withdrawn without an answer: it was cancelled, or a reload will admit it again.
        if withdrawn := [
            it for it in self._pending if not (self._inbox.has(it) or self._log.has(it))
        ]:
            self._each(Writer.purge)
            for delivery in withdrawn:
                del self._pending[delivery]

    def _has_postponed(self) -> bool:
        lane = self._me.config.handlers[CLEAR_CACHE].lane or ""
        return bool(self._inbox.backlog.lanes[lane].postponed)

    def _writers(self) -> set[Writer]:
        return {it.writer for it in self._steps}

    def _each(self, write: Callable[[Writer], None]) -> None:
        """A writer that fails has no open file. It purges everything when it next opens one."""
        problem = None
        for writer in self._writers():
            try:
                write(writer)
            except ConfigError as error:
                problem = str(error)
        self._me.problems.set("memory", problem)

    def leave(self) -> None:
        """Before the node says that it has left, since senders then stop waiting for it."""
        for writer in self._writers():
            writer.end_lease(allow_stale=True)

    def close(self) -> None:
        self.leave()
        for writer in self._writers():
            writer.close()
