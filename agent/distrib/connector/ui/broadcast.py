"""The view of one broadcast, and the forms that steer it."""

from collections import Counter
from typing import NamedTuple

from distrib.common.text import grouped, natural_order
from distrib.connector.ui.rendering import tone
from distrib.connector.ui.visit import Redirect, Screen, Visit
from distrib.errors import UsageError
from distrib.fleet.model.reports import Report
from distrib.fleet.model.results import Result
from distrib.fleet.watch.history import describe
from distrib.fleet.watch.logs import read_logs, results_of

_GROUPS, _NAMES, _WAVES, _FOLLOWED = 20, 24, 40, 12
#: Of each output, unless the page shows one node.
_OUTPUT = 4000
_TONE_ORDER = "bad", "busy", "warn", "idle", "good"


class Answer(NamedTuple):
    """What some nodes have answered alike."""

    first: Result
    output: str
    is_cut: bool
    #: The first of the nodes, and how many there are.
    names: list[str]
    size: int
    median: float | None


def show(visit: Visit) -> Screen:
    access, node = visit.access, visit.text("node")
    found, store = access.find(visit.given["id"]), access.fleet.store
    report = found.report()
    results = results_of(report, node)
    running = [it for it in results if it.status == "running"][:_FOLLOWED]
    live = {it.instance: it.output for it in read_logs(store, found.record, running)}
    groups = grouped(
        ((it.status, it.node, it.error, it.warning, live.get(it.instance, it.output)), it)
        for it in results
    )
    order = sorted(groups, key=lambda key: (_TONE_ORDER.index(tone(key[0])), -len(groups[key])))
    entry = describe(store, found.record, report.results)
    context = {
        "report": report,
        "entry": entry,
        "node": node,
        "verdict": _verdict(report),
        "answers": [_answer(groups[key], key[-1], bool(node)) for key in order[:_GROUPS]],
        "more_answers": max(len(order) - _GROUPS, 0),
        "waves": _waves(report),
        "actions": _actions(report, found.record.command.kind)
        if found.command in access.token.handlers
        else [],
        "is_pending": not report.done
        or not entry.statuses.keys().isdisjoint(("queued", "running")),
    }
    return Screen("broadcast", context)


def _answer(results: list[Result], output: str, whole: bool) -> Answer:
    names = sorted((it.instance for it in results[: 20 * _NAMES]), key=natural_order)[:_NAMES]
    durations = sorted(it.duration for it in results if it.duration)
    median = durations[len(durations) // 2] if durations else None
    is_cut = len(output) > _OUTPUT and not whole
    return Answer(
        results[0], output[-_OUTPUT:] if is_cut else output, is_cut, names, len(results), median
    )


def _verdict(report: Report) -> str:
    statuses = {it.status for it in report.results.values()}
    if report.rollout and report.rollout.state != "over":
        return report.rollout.state
    if report.exit_code == 3:
        return "running" if "running" in statuses else "queued"
    return "ok" if report.ok else "cancelled" if statuses - {"ok"} == {"cancelled"} else "failed"


def _waves(report: Report) -> list[tuple[int, list[str], Counter[str]]]:
    """Of many, those around the newest that has begun."""
    waves = report.rollout.waves if report.rollout else []
    tallies = [Counter[str](report.results[name].status for name in it) for it in waves]
    begun = sum(bool(it.keys() - {"queued", "skipped", "cancelled"}) for it in tallies)
    start = max(min(begun - _WAVES // 2, len(waves) - _WAVES), 0)
    return [(n + 1, waves[n], tallies[n]) for n in range(len(waves))[start : start + _WAVES]]


def _actions(report: Report, kind: str) -> list[str]:
    state, results = report.rollout.state if report.rollout else "over", report.results.values()
    offered = {
        "pause": state in ("running", "waiting"),
        "resume": state in ("paused", "waiting"),
        "retry": not report.is_rolling and kind != "local" and report.exit_code == 1,
        "cancel": report.is_rolling or bool(report.retained) or any(it.pending for it in results),
    }
    return [action for action, is_offered in offered.items() if is_offered]


def steer(visit: Visit) -> Redirect:
    access, command_id = visit.access, visit.given["id"]
    match visit.text("action"):
        case "pause":
            shown = access.pause(command_id)
        case "resume":
            shown = access.resume(command_id)
        case "cancel":
            shown = access.cancel(command_id, kill="kill" in visit.given)
        case "retry":
            shown = access.retry(command_id, interrupted="interrupted" in visit.given)
        case _:
            raise UsageError("the action is pause, resume, cancel or retry")
    return Redirect(f"/activity/{shown.id}")
