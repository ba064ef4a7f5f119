"""The view of one broadcast."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from distrib.common.text import grouped, natural_order
from distrib.connector.ui import steering
from distrib.connector.ui.rendering import tone
from distrib.connector.ui.visit import Cut, Screen, Visit, address
from distrib.errors import UsageError
from distrib.fleet.model.commands import read_command
from distrib.fleet.model.records import Record
from distrib.fleet.model.reports import Report
from distrib.fleet.model.results import Result
from distrib.fleet.store import FleetStore
from distrib.fleet.watch.history import describe
from distrib.fleet.watch.logs import MOST_FOLLOWED, Log, read_logs, results_of

_GROUPS, _NAMES, _WAVES, _WAVE_NAMES, _FOLLOWED, _DEEDS = 20, 24, 40, 6, 12, 10
#: Of each output, unless the page shows one node.
_OUTPUT = 4000
_TONE_ORDER = "bad", "busy", "warn", "idle", "good"


class Answer(NamedTuple):
    """What some nodes have answered alike."""

    first: Result
    names: Cut[str]
    output: Cut[str]
    median: float | None
    is_followed: bool
    #: Whether it still runs, and has written more than its node passes on meanwhile.
    is_tail: bool


class Wave(NamedTuple):
    number: int
    names: Cut[str]
    statuses: Counter[str]


def show(visit: Visit) -> Screen:
    access, node = visit.access, visit.text("node")
    found, store = access.find(visit.given["id"]), access.fleet.store
    record = found.record
    # Read before the report, so that a form never acts on more than the page has shown.
    position = steering.position_of(store, record)
    report = found.report()
    results = results_of(report, node)
    followed = visit.cut([it for it in results if it.status == "running"], _FOLLOWED, "followed")
    followed = followed._replace(shown=followed.shown[:MOST_FOLLOWED])
    logs = {it.instance: it for it in read_logs(store, record, list(followed.shown))}
    entry = describe(store, record, report.results)
    retry = access.find(position.attempt).report() if position.attempt != found.id else None
    remaining = report.rollback.remaining if report.rollback else {}
    reasons = grouped((why, name) for name, why in remaining.items())
    may_steer = found.command in access.token.handlers
    context = {
        "report": report,
        "command": record.command,
        "entry": entry,
        "args": _whole_args(store, record) or entry.args,
        "node": node,
        "verdict": _verdict(report),
        "retry": retry and {"id": retry.id, "verdict": _verdict(retry)},
        "answers": _answers(visit, results, logs),
        "followed": followed,
        "may_follow_more": len(followed.shown) < MOST_FOLLOWED,
        "waves": _waves(visit, report),
        "deeds": visit.cut(entry.actions[::-1], _DEEDS, "actions"),
        "meanwhile": entry.actions[-1] if entry.actions else None,
        "remaining": visit.cut(list(reasons.items()), _GROUPS, "reasons"),
        "names": partial(_names, visit),
        "position": position,
        "actions": steering.offered(record, report, position) if may_steer else [],
        "has_failures": steering.has_failures(record, report),
        "is_pending": not report.done
        or not entry.statuses.keys().isdisjoint(("queued", "running")),
    }
    return Screen("broadcast", context)


def _whole_args(store: FleetStore, record: Record) -> dict[str, Any]:
    """A record holds only the start of a large argument."""
    if record.command.args and not record.command.scope:
        with suppress(UsageError):  # the rest of the view is still of use
            return read_command(store.broadcasts.envelope(record)).args
    return {}


def _names(visit: Visit, names: Sequence[str], list_name: str, limit: int = _NAMES) -> Cut[str]:
    cut = visit.cut(names, limit, list_name)
    return cut._replace(shown=sorted(cut.shown, key=natural_order))


def _answers(visit: Visit, results: list[Result], logs: dict[str, Log]) -> Cut[Answer]:
    def likeness(it: Result) -> tuple[object, ...]:
        log = logs.get(it.instance)
        return it.status, it.node, it.error, it.warning, (log or it).output, log is None

    groups = sorted(
        grouped((likeness(it), it) for it in results).values(),
        key=lambda group: (_TONE_ORDER.index(tone(group[0].status)), -len(group)),
    )
    shown, total, rest = visit.cut(groups, _GROUPS, "answers")
    return Cut([_answer(visit, it, logs.get(it[0].instance)) for it in shown], total, rest)


def _answer(visit: Visit, results: list[Result], log: Log | None) -> Answer:
    first = results[0]
    names = _names(visit, [it.instance for it in results], f"names-{first.instance}")
    durations = sorted(it.duration for it in results if it.duration)
    median = durations[len(durations) // 2] if durations else None
    end = whole = (log or first).output
    if len(whole) > _OUTPUT and not visit.text("node"):
        end = whole[-_OUTPUT:]
        rest = end.partition("\n")[2]
        end = rest if len(rest) > _OUTPUT // 2 else end  # from the start of a line, if one is near
    output = Cut(end, len(whole), address(visit.path, node=first.instance))
    return Answer(first, names, output, median, log is not None, bool(log and log.offset))


def _verdict(report: Report) -> str:
    statuses = {it.status for it in report.results.values()}
    if report.rollout and report.rollout.state != "over":
        return report.rollout.state
    if report.exit_code == 3:
        return "running" if "running" in statuses else "queued"
    return "ok" if report.ok else "cancelled" if statuses - {"ok"} == {"cancelled"} else "failed"


def _waves(visit: Visit, report: Report) -> Cut[Wave]:
    """Of many, those around the newest that has begun."""
    waves, results = report.rollout.waves if report.rollout else [], report.results
    idle = "queued", "skipped", "cancelled"
    begun = sum(any(results[name].status not in idle for name in it) for it in waves)
    shown, total, rest = visit.cut(waves, _WAVES, "waves")
    start = max(min(begun - len(shown) // 2, total - len(shown)), 0)
    cards = [
        Wave(
            number,
            _names(visit, names, f"wave-{number}", _WAVE_NAMES),
            Counter[str](results[name].status for name in names),
        )
        for number, names in enumerate(waves[start : start + len(shown)], start + 1)
    ]
    return Cut(cards, total, rest)
