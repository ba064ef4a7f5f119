"""Follows a broadcast until its live targets have answered."""

import math
import time
from collections.abc import Callable

from distrib.durations import DurationLike, parse_duration
from distrib.errors import RegisterError, SetupError
from distrib.fleet import topics
from distrib.fleet.instances import read_instances
from distrib.fleet.records import Record
from distrib.fleet.reports import Facts, Report, build_report
from distrib.fleet.results import Result, read_results
from distrib.registry.sql.store import SqlStore

#: How long a wait rides out a register that is away.
_PATIENCE = 15
_LONGEST_PAUSE = 0.1


def gather_facts(store: SqlStore, record: Record) -> Facts:
    command_id = record.command.id
    results = read_results(store, command_id)
    silent = [target for target in record.targets if target not in results]
    if not silent:
        return Facts(record, store.now(), results)
    instances = {instance.id: instance for instance in read_instances(store)}
    now = store.now()
    found = store.get_each([topics.inbox(target) for target in silent], command_id, most_bytes=0)
    messages = {target: message for target, message in zip(silent, found, strict=True) if message}
    if len(messages) < len(silent):  # they answered between the two reads
        results = read_results(store, command_id)
    return Facts(record, now, results, messages, instances)


class Broadcast:
    """A command that has been stored."""

    def __init__(self, store: SqlStore, record: Record, live: int | None = None) -> None:
        self._store = store
        self.record = record
        self._live = live
        self.id = record.command.id
        self.command = record.command.handler
        self.targets = record.targets

    def as_sent(self) -> Report:
        """How it stood when it was stored. This needs no register."""
        queued = {target: Result(target, "queued") for target in self.targets}
        return build_report(Facts(self.record, self.record.command.sent, queued))

    def report(self, ignore_late: bool = False) -> Report:
        """How it stands now."""
        return build_report(gather_facts(self._store, self.record), ignore_late)

    def wait(
        self,
        timeout: DurationLike | None = None,
        *,
        ignore_late: bool = False,
        progress: Callable[[Report], None] | None = None,
    ) -> Report:
        """Until every live target has answered, or for `timeout`. The report tells which."""
        started = heard = time.monotonic()
        deadline = math.inf if timeout is None else started + parse_duration(timeout)
        expected, self._live = self._live or 0, None
        gap = 0.1 if progress else 0.25
        while True:
            try:
                self._await_count(expected, started, min(deadline, time.monotonic() + gap))
                before = time.monotonic()
                report = self.report(ignore_late)
            except RegisterError as error:
                if isinstance(error, SetupError) or time.monotonic() > min(
                    deadline, heard + _PATIENCE
                ):
                    raise RegisterError(
                        f"{error}. It was sent: follow it with `distrib status {self.id}`"
                    ) from None
                time.sleep(0.25)
                continue
            heard = time.monotonic()
            if progress:
                progress(report)
            if report.done or heard >= deadline:
                return report
            # A report on a large fleet is dear: keep it to a fifth of the time.
            gap = max(gap, 4 * (heard - before))
            expected = sum(not it.pending or it.awaited for it in report.results.values())

    def _await_count(self, expected: int, started: float, until: float) -> None:
        """A wake-up for each result would wake every agent too, so the sender polls a count."""
        while expected and (now := time.monotonic()) < until:
            time.sleep(min(max(0.0005, (now - started) / 8), _LONGEST_PAUSE, until - now))
            if self._store.count(topics.results(self.id)) >= expected:
                return
