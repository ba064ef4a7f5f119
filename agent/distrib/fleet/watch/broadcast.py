"""The handle that a sender gets for a stored command."""

import time
from collections.abc import Callable

from distrib.common.durations import DurationLike, parse_duration
from distrib.common.users import this_user
from distrib.fleet.control.facts import ask_for_results, gather_facts
from distrib.fleet.control.rollouts import Rollout
from distrib.fleet.model.plans import FORMAT, Progress
from distrib.fleet.model.records import Record
from distrib.fleet.model.reports import Facts, Report, build_report
from distrib.fleet.model.results import Result
from distrib.fleet.store import FleetStore
from distrib.fleet.watch.logs import Log, LogReader, read_logs, results_of
from distrib.fleet.watch.watch import Watch


class Broadcast:
    """A command that has been stored."""

    #: Whether its idempotency key had been used, so that nothing was sent this time.
    was_sent_before = False

    def __init__(self, store: FleetStore, record: Record, live: int = 0) -> None:
        self._store = store
        self._live = live
        self.record = record

    @property
    def id(self) -> str:
        return self.record.command.id

    @property
    def command(self) -> str:
        return self.record.command.handler

    @property
    def targets(self) -> list[str]:
        return self.record.targets

    def as_sent(self) -> Report:
        """How it stood when it was stored. This needs no register."""
        record = self.record
        queued = {target: Result(target, "queued") for target in record.addressees}
        progress = Progress(FORMAT) if record.plan else None
        report = build_report(Facts(record, record.command.sent, queued, progress=progress))
        report.done = False
        return report

    def report(self, ignore_late: bool = False) -> Report:
        """How it stands now."""
        report = build_report(gather_facts(self._store, self.record), ignore_late)
        if self._live and not report.done:  # its sender is likely to look again
            self.ask_for_results()
        return report

    def pause(self, by: str | None = None) -> None:
        """Release no further wave of this rollout."""
        if Rollout(self._store, self.record).pause():
            self._store.audit.note(self.record.command, "paused", by or this_user())

    def resume(self, by: str | None = None) -> None:
        """Let this rollout go on, at once."""
        rollout = Rollout(self._store, self.record)
        if self._store.rollouts.get(self.id):
            self._store.audit.note(self.record.command, "resumed", by or this_user())
        rollout.resume()

    def ask_for_results(self) -> None:
        """For a caller that will look at a purge again soon, but does not `wait` for it."""
        ask_for_results(self._store, self.record, self._live)

    def retries(self) -> list[str]:
        """The ids of the retries that followed it directly."""
        return [it.retry for it in self._store.audit.acts(self.id) if it.retry]

    def logs(self, node: str | None = None) -> list[Log]:
        """Each target's output so far. That of a running one comes from the second call on."""
        return read_logs(self._store, self.record, results_of(self.report(), node))

    def log_reader(self, node: str | None = None) -> LogReader:
        """For the `progress` of `wait`: its `read` takes each report, and gives the new lines."""
        return LogReader(self._store, self.record, node)

    def wait(
        self,
        timeout: DurationLike | None = None,
        *,
        ignore_late: bool = False,
        progress: Callable[[Report], None] | None = None,
    ) -> Report:
        """Until every live target has answered, or for `timeout`. The report tells which.

        Meanwhile it moves a rollout on, and it returns when one is paused.
        """
        watch = self.watch(timeout, ignore_late, progress)
        while (pause := watch.step()) is not None:
            time.sleep(pause)
        return watch.report

    def watch(
        self,
        timeout: DurationLike | None,
        ignore_late: bool = False,
        progress: Callable[[Report], None] | None = None,
    ) -> Watch:
        """`wait`, for a caller that does its own sleeping."""
        self._store.broadcasts.bursts.interrupt()
        seconds = None if timeout is None else parse_duration(timeout)
        expected, self._live = self._live, 0
        return Watch(self._store, self.record, expected, seconds, ignore_late, progress)
