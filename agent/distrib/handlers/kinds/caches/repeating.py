"""Repeats purges later, for the responses that were in flight during them.

A cache does not record when a response was asked for, so any that it stores within a minute of a
purge may be stale. The last repeat removes those. The earlier ones are for the quicker pages.
"""

import math
import threading
import time
from collections.abc import Callable

from distrib.config.settings import describe
from distrib.fleet.model.scopes import EVERYTHING, Scope
from distrib.handlers import Context, Job
from distrib.handlers.runtime.deadline import Deadline

from .due_repeats import DueRepeats, due_repeats

#: Seconds from the first repeat to the others. nginx and Varnish wait 60 for a page by default.
#: One that is no longer than the first delay is left out, since it would gain little.
_LATER = 12, 60
#: A repeat may be this late, so that one serves many purges.
_SLACK = 0.2
#: Long, since nginx's helper may still be building its index, and would have to begin again.
_TIMEOUT = 300
#: A stop waits for repeats that are due this soon, and gives the last one `_STOP_GRACE` to end.
_LONGEST_STOP = 5
_STOP_GRACE = 2


class Repeater:
    """`purge` returns its error, if any. `cache` names the cache, also to the next agent.

    A repeat that fails starts over, and is a problem of the node until one succeeds.
    """

    def __init__(self, purge: Callable[[Job], str | None], delay: float, cache: str) -> None:
        self._purge = purge
        self._delay = delay
        self._delays = [delay, *(delay + it for it in _LATER if it > delay)]
        self._cache = cache
        self._due: DueRepeats | None = None
        self._deadline = Deadline(_TIMEOUT)
        self._ends_at = math.inf
        self._is_working = False
        self._has_run = False

    def start(self, context: Context) -> None:
        """Also takes up the repeats that were left at a reload, a stop or a crash."""
        if not self._delay:
            return
        due = self._due = due_repeats(context.host.state, self._cache, self._delays[-1])
        with due.changed:
            self._ends_at = math.inf
            if not self._is_working:
                context.host.finish_later(lambda: self._work(due, context))
                self._is_working = True

    def stop(self, context: Context, then: Callable[[], None] = lambda: None) -> None:
        """Still does the repeats of the next few seconds, and leaves the rest to a successor."""
        if self._due:
            with self._due.changed:
                self._ends_at = time.monotonic() + min(self._delay, _LONGEST_STOP)
                self._due.changed.notify_all()

        def finish() -> None:
            if self._due:
                self._end_work(self._due.changed)
            then()

        context.host.finish_later(finish)

    def add(self, job: Job, had_pages: bool = False) -> None:
        """Schedules the job's repeats. `had_pages` says that the cache is known to be in use."""
        if not self._due:
            return
        with self._due.changed:
            # A node that boots starts with a whole clear. Repeating that would only cool the cache.
            if had_pages or self._has_run or not job.is_join:
                self._due.add(job.scope or EVERYTHING, self._delays)
            self._has_run = True

    def _end_work(self, changed: threading.Condition) -> None:
        with changed:
            while self._is_working and self._ends_at < math.inf:  # unless it was started again
                if (left := self._ends_at + _STOP_GRACE - time.monotonic()) <= 0:
                    self._deadline.cancel(0)
                changed.wait(max(left, _SLACK))

    def _work(self, due: DueRepeats, context: Context) -> None:
        subject, error = f"repeating a purge of {self._cache}", None
        while True:
            with due.changed:
                now = time.monotonic()
                if max(due.next_at, now - _STOP_GRACE) > self._ends_at:
                    if error:
                        context.host.report(subject, None)
                    self._is_working = False
                    due.changed.notify_all()
                    return
                if (pause := due.next_at + _SLACK - now) > 0:
                    due.changed.wait(None if pause == math.inf else pause)
                    continue
                scope, self._deadline = due.take(now), Deadline(_TIMEOUT)
            if scope:
                context.host.report(subject, error := self._repeat(scope, context))
            with due.changed:
                if scope and error:
                    due.add(scope, self._delays)
                due.note_done(now)

    def _repeat(self, scope: Scope, context: Context) -> str | None:
        self._deadline.start()
        try:
            return self._purge(Job(context, "repeat", {}, {}, self._deadline, scope)) or None
        except Exception as error:  # as when there are no more threads
            return describe(error)
