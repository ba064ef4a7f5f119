"""Pause, Resume, Retry and Cancel: which of them apply, and how each happens only once."""

from typing import NamedTuple

import msgspec

from distrib.connector.ui.visit import Redirect, Visit, address
from distrib.errors import NoTargetsError, UsageError
from distrib.fleet.control.chains import read_chain
from distrib.fleet.model.records import Record
from distrib.fleet.model.reports import Report
from distrib.fleet.store import FleetStore


class Position(NamedTuple):
    """How a broadcast stood when a form was shown. Each form sends this back."""

    #: The id of the newest attempt, which is the broadcast itself until it is retried.
    attempt: str
    #: The version of a rollout's progress, which changes with each wave and each pause.
    progress: int
    #: How many times people had steered it.
    acts: int


def position_of(store: FleetStore, record: Record) -> Position:
    command_id = record.command.id
    found = store.rollouts.get(command_id) if record.plan else None
    version = (found[0].version or 0) if found else 0
    return Position(_newest(store, record), version, len(store.audit.acts(command_id)))


def _newest(store: FleetStore, record: Record) -> str:
    return read_chain(store, record)[-1].command.id


def offered(record: Record, report: Report, position: Position) -> list[str]:
    rollout, results = report.rollout, report.results.values()
    state = rollout.state if rollout else "over"
    has_next_wave = rollout is not None and (rollout.wave or 0) < len(rollout.waves)
    is_open = position.attempt == report.id and not (report.is_rolling or report.rollback)
    is_unknown = bool(report.left_out) or any(it.status == "interrupted" for it in results)
    applies = {
        "pause": state in ("running", "waiting") and has_next_wave,
        "resume": state in ("paused", "waiting"),
        "retry": is_open
        and record.command.kind != "local"
        and report.exit_code == 1
        and (is_unknown or has_failures(record, report)),
        "cancel": report.is_rolling or bool(report.retained) or any(it.pending for it in results),
    }
    return [action for action, it in applies.items() if it]


def has_failures(record: Record, report: Report) -> bool:
    """Whether a retry has targets besides those whose outcome is unknown."""
    return bool(record.command.retry_of and report.behind) or any(
        not it.pending and it.status not in ("ok", "interrupted") for it in report.results.values()
    )


def steer(visit: Visit) -> Redirect:
    access, store = visit.access, visit.access.fleet.store
    found = access.steerable(visit.given["id"])
    try:
        seen = msgspec.convert([visit.text(it) for it in Position._fields], Position, strict=False)
    except msgspec.ValidationError:
        raise UsageError("this form does not say what it acts on: reload the page") from None
    since = {it.verb for it in store.audit.acts(found.id)[seen.acts :]}
    shown, is_stale = found.id, False
    match visit.text("action"):
        case "pause":
            # Whichever wave has begun meanwhile, whoever wants a pause wants the next one held.
            if not (is_stale := bool(since)):
                access.pause(found.id)
                is_stale = len(store.audit.acts(found.id)) == seen.acts
        case "resume":
            is_stale = not access.resume_from(found.id, seen.progress)
        case "cancel":
            is_retried = _newest(store, found.record) != seen.attempt
            if not (is_stale := is_retried or bool(since & {"cancelled", "killed"})):
                access.cancel(found.id, kill="kill" in visit.given)
        case "retry":
            try:
                retry = access.retry(found.id, "interrupted" in visit.given, once=True)
                shown, is_stale = retry.id, retry.was_sent_before
            except (UsageError, NoTargetsError):
                if not (is_stale := _newest(store, found.record) != found.id):
                    raise
        case _:
            raise UsageError("the action is pause, resume, cancel or retry")
    return Redirect(address(f"/activity/{found.id if is_stale else shown}", stale=int(is_stale)))
