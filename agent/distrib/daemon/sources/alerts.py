"""Runs `[alerts] on_failure` once for the fleet. Of the nodes that have it, a lease picks one."""

import math
from typing import Any

import msgspec

from distrib.common.text import counted, list_names, printable
from distrib.daemon.pipeline.pipeline import Pipeline
from distrib.daemon.sources.inbox import InboxSource
from distrib.daemon.sources.local import RetryingSource
from distrib.errors import UsageError
from distrib.fleet.control.leases import Lease
from distrib.fleet.model.instances import MISSED_HEARTBEATS
from distrib.fleet.model.reports import Report
from distrib.fleet.model.totals import FAILURES, Alert
from distrib.fleet.store.leases import ALERTING
from distrib.fleet.watch.broadcast import Broadcast
from distrib.handlers import Handler
from distrib.handlers.runtime.job import Notice

_KEY = "alert"
_BETWEEN_ATTEMPTS = 5
#: An alert holds so many results, the failures first, and so much of the end of each output.
_RESULTS, _OUTPUT = 50, 2000


class AlertSource(RetryingSource):
    def __init__(self, pipeline: Pipeline, inbox: InboxSource) -> None:
        super().__init__(pipeline, inbox)
        self._lease = Lease(self.store, ALERTING, self.me.incarnation)
        self._may_have_more = False
        #: The key of the alert that this node has taken, its content, and how often it has started.
        self._taken = ""
        self._content: dict[str, Any] | None = None
        self._attempts = 0

    @property
    def due_at(self) -> float:
        is_free = self._may_have_more and not self._content and not self.is_stopping
        return 0 if is_free else super().due_at if self._content else math.inf

    def on_heartbeat(self) -> None:
        heartbeat = self.me.settings.heartbeat
        retry_after = max(MISSED_HEARTBEATS * heartbeat, self.me.contention_pause)
        may = self.me.config.on_failure is not None and not self.is_stopping
        self._may_have_more = may and self._lease.hold(MISSED_HEARTBEATS * heartbeat, retry_after)

    def run(self) -> None:
        if self._taken:
            self._go_on()
        elif self._may_have_more and not self.is_stopping:
            self._take()

    def _take(self) -> None:
        handler = self.me.config.on_failure
        # If this agent dies with it, another takes it after all attempts would have been made.
        seconds = handler and handler.attempts * (handler.timeout + _BETWEEN_ATTEMPTS)
        if not (seconds and (found := self.store.ledger.take_alert(seconds))):
            self._may_have_more = False
            return
        self._taken, alert = found
        self._content, self._attempts = self._describe(alert) if alert else None, 0
        self.start_over(_KEY)
        self._go_on()

    def _go_on(self) -> None:
        """An alert that fails is tried again, since nobody else would learn of it."""
        handler, result = self.me.config.on_failure, self.collect(_KEY)
        if result:
            self.me.problems.set(_KEY, None if result.status == "ok" else result.error)
        if not handler:
            self._taken, self._content = "", None
        elif result and (result.status == "ok" or self._attempts >= handler.attempts):
            self._content = None
        elif self._content and self.may_start(_KEY):
            self._start(handler, self._content)
        if self._taken and not self._content:
            self.store.ledger.remove_alert(self._taken)
            self._taken = ""

    def _start(self, handler: Handler, content: dict[str, Any]) -> None:
        args, data = {"summary": content["summary"]}, msgspec.json.encode(content)
        try:
            self.start(_KEY, handler, args, _KEY, notice=Notice(data, {"alert": content}))
            self._attempts += 1
        except UsageError as error:
            self.me.problems.set(_KEY, str(error))
            self._content = None

    def _describe(self, alert: Alert) -> dict[str, Any] | None:
        if alert.lost:
            summary = (
                f"Lost {counted(len(alert.lost), 'node')}: {list_names(alert.lost, fold=True)}"
            )
            return {"event": "lost", "summary": summary, "nodes": alert.lost}
        if behind := alert.behind:
            names = list_names(list(behind), fold=True)
            summary = f"Behind the retained command: {names}. {min(behind)}: {behind[min(behind)]}"
            return {
                "event": "behind",
                "summary": printable(summary),
                "nodes": list(behind),
                "reasons": behind,
            }
        if "\0" in alert.command_id or not (record := self.store.broadcasts.find(alert.command_id)):
            return None
        report = Broadcast(self.store, record).report()
        return {
            "event": "failed",
            "summary": _summary(report, alert.similar),
            "similar": alert.similar,
            "schedule": record.schedule or None,
            "report": _brief(report),
        }

    def leave(self) -> None:
        self._lease.release()


def _summary(report: Report, similar: int) -> str:
    """It starts with a word, so that no command's name can make it an option of a program."""
    # A node that fell silent during its run has no final status.
    failed = [name for name, it in report.results.items() if it.status in (*FAILURES, "running")]
    text = f"Failed: {report.command} {report.id}"
    text += f" on {list_names(failed, fold=True)}" if failed else ""
    text += ". The rollout has stopped" if report.rollout and report.rollout.reason else ""
    if report.rollback:
        names = list_names(list(report.rollback.remaining), fold=True)
        text += f". Not rolled back: {names}" if names else ", and is rolled back"
    return printable(text + f". So have {similar:,} more" * bool(similar))


def _brief(report: Report) -> dict[str, Any]:
    order = sorted(report.results.values(), key=lambda it: it.status not in FAILURES)
    results = [it.as_dict() for it in order[:_RESULTS]]
    for result in results:
        result["truncated"] |= len(result["output"]) > _OUTPUT
        result["output"] = result["output"][-_OUTPUT:]
    return report.as_dict() | {"results": results}
