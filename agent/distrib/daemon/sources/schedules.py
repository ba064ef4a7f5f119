"""Fires the config's `[[schedule]]` entries. Only here does the host's wall clock decide."""

import math
import time
from collections import defaultdict, deque
from itertools import takewhile

from distrib.common.durations import DAY, micros
from distrib.daemon.loop.timers import CLOCK_STEP, Timers
from distrib.daemon.node.schedule import Schedule
from distrib.daemon.pipeline.lanes import Execution
from distrib.daemon.pipeline.pipeline import Pipeline
from distrib.daemon.sources.inbox import InboxSource
from distrib.daemon.sources.local import LocalSource
from distrib.fleet.model.instances import ScheduledRun, moment
from distrib.fleet.model.results import Result
from distrib.fleet.store.broadcasts import Tick

_STALE = DAY
#: Longer than a node may keep a tick waiting, so that a latecomer finds it taken.
_TAKEN_FOR = 2 * DAY
#: Two days of a line that fires every minute.
_REMEMBERED = 2880


class ScheduleSource(LocalSource):
    def __init__(self, pipeline: Pipeline, inbox: InboxSource, timers: Timers) -> None:
        super().__init__(pipeline, inbox)
        self._timers = timers
        # All by the entry's key, which a reload keeps.
        self._entries: dict[str, Schedule] = {}
        self._due: dict[str, int] = {}
        #: The ticks that this node has tried to take, without learning whether it did.
        self._unconfirmed: dict[str, int] = {}
        #: The ticks that have come, since a clock that is set back brings them again.
        self._past: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._looked = time.time(), time.monotonic()
        self._next = math.inf
        pipeline.lanes.on_end.append(self._note_end)

    def _note_end(self, execution: Execution, result: Result) -> None:
        """Several entries may run one handler, whose newest run would hide the failing one."""
        state, name = self.journal.state, execution.runnables[-1].handler.name
        for key, run in self.runs.items():
            if any(it is run.runnable for it in execution.runnables) and name in state.last:
                last, before = state.last[name], state.scheduled.get(key)
                since = before.succeeded if before else 0
                succeeded = last.started if result.status == "ok" else since
                state.scheduled[key] = ScheduledRun(name, last, succeeded)
                self.journal.save(flush=False)

    def on_config(self) -> None:
        self._look()  # ticks from before the reload belong to the old entries
        self._entries = self.me.config.schedules
        for by_key in (self._due, self._past, self.runs, self.journal.state.scheduled):
            for key in by_key.keys() - self._entries.keys():
                del by_key[key]
        self._arm(self._looked[0])
        super().on_config()

    def _look(self) -> None:
        """Notes the newest tick of each entry since the last look."""
        before, began = self._looked
        self._looked = now, ended = time.time(), time.monotonic()
        since = now - (ended - began)  # the last look, by the clock as it is set now
        set_back = since < before - CLOCK_STEP
        if not set_back and now < self._next:
            return
        after = max(since if set_back else before, now - _STALE)
        for key, entry in self._entries.items():
            come = takewhile(lambda tick: tick <= now, entry.cron.ticks(after, entry.zone))
            if (tick := max(come, default=None)) and tick not in self._past[key]:
                self._past[key].append(tick)
                self._due[key] = tick
        self._arm(now)

    def after_turn(self) -> None:
        if self._entries:
            self._look()

    def run(self) -> None:
        """If the register fails, the tick stays due."""
        self.after_turn()
        for run in self.runs.values() if self.is_stopping else ():
            # A run is claimed from the start, so the next agent would report it as interrupted.
            self.inbox.cancel_waiting(
                run.runnable.delivery.id, "the agent stopped before it started"
            )
        for key, tick in [] if self.is_stopping else list(self._due.items()):
            entry = self._entries[key]
            if time.time() - tick >= _STALE:
                self._skip(entry, tick, "it is a day old")
            elif self.is_under_way(key):
                self._skip(entry, tick, "the run before it has not ended")
            else:
                self._fire(key, entry, tick)
            del self._due[key]

    def _fire(self, key: str, entry: Schedule, when: int) -> None:
        tick = None
        if entry.on == "one":
            tick = Tick(f"{key}-{when}", self.store.now() + micros(_TAKEN_FOR))
            # If the last try committed and only its reply was lost, it is ours and has not run.
            if (
                self._unconfirmed.get(key) == when
                and self.store.broadcasts.taker(tick) == self.me.id
            ):
                tick = None
        self._unconfirmed[key] = when
        schedule = entry.facts.cron, micros(when)
        self.start(key, entry.handler, entry.args, "schedule", tick=tick, schedule=schedule)
        del self._unconfirmed[key]

    def _arm(self, now: float) -> None:
        ticks = (entry.cron.next_tick(now, entry.zone) for entry in self._entries.values())
        self._next = min(filter(None, ticks), default=math.inf)
        if self._next < math.inf:
            self._timers.at("schedule", self._next, self._look)

    def _skip(self, entry: Schedule, tick: int, reason: str) -> None:
        when = moment(micros(tick)).isoformat()
        self.me.log.warning("tick skipped", command=entry.handler.name, tick=when, reason=reason)
