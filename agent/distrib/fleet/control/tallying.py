"""Adds each command's results to the totals once they are all in, and raises alerts."""

from collections import Counter

from distrib.fleet.control.facts import gather_facts
from distrib.fleet.model.reports import Report, build_report
from distrib.fleet.model.totals import Alert, Opening, Series, Total, has_failed, is_worth_an_alert
from distrib.fleet.store import FleetStore
from distrib.fleet.store.results import Tally

_PAGE = 500
#: A command that is not ok on all targets needs a full report. A step builds at most this many.
_REPORTED = 50
#: Microseconds that are added to the time of a failure. So if a schedule's tick succeeds on one
#: node and fails on another, the schedule counts as failing.
_TIE_BREAK = 1000


class Tallier:
    def __init__(self, store: FleetStore, is_bulk: bool) -> None:
        self._store, self._is_bulk = store, is_bulk
        #: The command id after which the next step continues. Empty once a pass is complete.
        self.after = ""

    def step(self) -> int:
        """Goes through one page of uncounted commands. Returns how many it has counted."""
        ledger, after, self.after = self._store.ledger, self.after, ""
        if not ledger.openings(self._is_bulk, after, 1):
            return 0
        # The totals are read before the page. If another agent counts a command of the page
        # meanwhile, the totals change and `close` stores nothing, so none is counted twice.
        totals = ledger.totals()
        page = ledger.openings(self._is_bulk, after, _PAGE)
        tallies = self._store.results.tallies(list(page))
        entry = _Entry(self._store, totals.by_series, ledger.failed_among(list(page)))
        for number, (command_id, opening) in enumerate(page.items(), start=1):
            entry.add(command_id, opening, tallies.get(command_id, Tally()))
            if number == _PAGE or entry.reports >= _REPORTED:
                self.after = command_id
                break
        if entry.counted or entry.failures or entry.has_success:
            alerts = list(entry.alerts.values())
            ledger.close(totals, self._is_bulk, entry.counted, entry.failures, alerts)
        return len(entry.counted)


class _Entry:
    """The counts, failures and alerts that one step stores."""

    def __init__(self, store: FleetStore, totals: dict[Series, Total], known: set[str]) -> None:
        self._store, self._totals, self._known_failures = store, totals, known
        self._now = store.now()
        self.counted: list[str] = []
        self.failures: dict[str, int] = {}
        self.alerts: dict[Series, Alert] = {}
        self.reports = 0
        self.has_success = False

    def add(self, command_id: str, opening: Opening | None, tally: Tally) -> None:
        if opening is None or not opening.expected:
            self.counted.append(command_id)
            return
        is_known = command_id in self._known_failures
        at = opening.tick or tally.last_at or self._now
        if opening.series.origin == "broadcast":  # if delayed, it can end before it is due
            at = min(at, self._now)
        if tally.ok == tally.answered >= opening.expected and not opening.is_partial:
            total = self._count(command_id, opening.series, Counter(ok=tally.ok))
            total.succeeded_at = max(total.succeeded_at, at)
        elif (
            tally.answered >= opening.expected
            or self._now >= opening.expires
            or (tally.ok < tally.answered and not is_known)
            or (tally.ok and not is_known and self._would_recover(opening.series, at))
        ):
            self._add_reported(command_id, opening.series, is_known, at)

    def _would_recover(self, series: Series, at: int) -> bool:
        """Whether a success at this time would end the series' failure.

        Such a command gets a report before all its results are in, since the missing ones may be
        of targets that have left.
        """
        total = self._totals.get(series)
        return total is not None and total.is_failing and at > total.failed_at

    def _add_reported(self, command_id: str, series: Series, is_known: bool, at: int) -> None:
        self.reports += 1
        if not (record := self._store.broadcasts.find(command_id)):
            self.counted.append(command_id)
            return
        report = build_report(gather_facts(self._store, record))
        if has_failed(report) and not is_known:
            self.failures[command_id] = record.command.keep_until
            self._note_failure(command_id, series, at + _TIE_BREAK)
            if is_worth_an_alert(report):
                self._alert(command_id, series)
        # A logged purge never expires on a silent node, so it is counted without that one.
        if _is_over(report) or (record.entry and self._now >= record.command.expires):
            statuses = Counter[str](it.status for it in report.results.values() if not it.pending)
            self._count(command_id, series, statuses)
        if report.ok and at > (total := self._total(series)).succeeded_at:
            total.succeeded_at, self.has_success = at, True

    def _note_failure(self, command_id: str, series: Series, at: int) -> None:
        total = self._total(series)
        if at >= total.failed_at:
            total.failed_at, total.failed_id = at, command_id

    def _alert(self, command_id: str, series: Series) -> None:
        if series in self.alerts:
            self.alerts[series].similar += 1
        elif series.origin != "node":  # a node reports its own runs' failures as problems
            self.alerts[series] = Alert(command_id)

    def _count(self, command_id: str, series: Series, statuses: Counter[str]) -> Total:
        self.counted.append(command_id)
        self._store.results.summarise(command_id, statuses)
        total = self._total(series)
        for status, count in statuses.items():
            total.statuses[status] = total.statuses.get(status, 0) + count
        return total

    def _total(self, series: Series) -> Total:
        total = self._totals.get(series) or self._totals.setdefault(series, Total(series))
        total.counted_at = self._now
        return total


def _is_over(report: Report) -> bool:
    return not report.is_rolling and not any(it.pending for it in report.results.values())
