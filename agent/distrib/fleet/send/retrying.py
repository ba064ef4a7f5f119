"""Sends a command again to the targets on which it has not ended ok."""

from collections.abc import Callable
from typing import NamedTuple

from distrib.common import limits
from distrib.common.text import counted, grouped
from distrib.errors import NoTargetsError, UsageError
from distrib.fleet.control.chains import read_chain, retry_key
from distrib.fleet.model.commands import Command, read_command
from distrib.fleet.model.plans import Pace, Plan
from distrib.fleet.model.prepared import rollback_key
from distrib.fleet.model.records import Record
from distrib.fleet.model.requests import Request, Retry
from distrib.fleet.model.results import EXPIRED, Result
from distrib.fleet.model.signing import TrustedKeys
from distrib.fleet.send.release_checks import check_not_superseded
from distrib.fleet.store import FleetStore
from distrib.fleet.watch.broadcast import Broadcast


class RetryOrder(NamedTuple):
    request: Request
    key: str
    #: False if the first had no signature. A retry must not give it one.
    is_signed: bool
    #: The command that it follows.
    last: Command


def plan_retry(
    store: FleetStore,
    command_id: str,
    interrupted: bool,
    keys: Callable[[], TrustedKeys],
    once: bool,
) -> RetryOrder:
    chain = read_chain(store, store.broadcasts.get(command_id))
    first, last = chain[0], chain[-1]
    # The order's key follows from this same chain, so two senders that pass here send one retry.
    if once and last.command.id != command_id.strip().upper():
        raise UsageError(f"it has been retried already, as {last.command.id}. Nothing was sent")
    if first.command.undoes or store.broadcasts.receipt(rollback_key(first.command.id)):
        raise UsageError(
            "a rollout that was rolled back cannot go on, nor can its rollback: broadcast the "
            "version that you want. Nothing was sent"
        )
    command, is_signed = _authentic(store, first, keys)
    results, sent_by = _latest_results(store, chain)
    unanswered = grouped((sent_by[name], name) for name, it in results.items() if it.pending)
    unknown = [
        name for name, it in results.items() if it.status == "interrupted" and not interrupted
    ]
    due = [name for name, it in results.items() if it.status != "ok" and not it.pending]
    if not (targets := [name for name in due if name not in unknown]):
        raise NoTargetsError(f"{_why_nothing(results, unknown)}. Nothing was sent")
    if command.retain:
        check_not_superseded(store, command, targets)
    for record in chain:  # it has expired by the clock alone, which may be set back
        if store.now() >= record.command.expires:
            store.messages.withdraw(record, "expired", EXPIRED)
    has_succeeded = any(it.status == "ok" for it in results.values())
    request = Request(
        command.handler,
        command.args,
        command.selector,
        retain=command.retain,
        pace=_pace(first.plan, has_succeeded) if first.plan else None,
        queue=limits.check_id("queue name", command.queue) if command.queue else None,
        scope=command.scope,
        retry=Retry(command.first_id, command.release_due, sorted(targets), unknown, unanswered),
    )
    return RetryOrder(
        request, retry_key(command.first_id, last.attempt + 1), is_signed, last.command
    )


def _authentic(
    store: FleetStore, record: Record, keys: Callable[[], TrustedKeys]
) -> tuple[Command, bool]:
    """Anybody who can write to the database may have made the record, and must get no signature."""
    if record.command.kind == "local":
        raise UsageError(
            f"a node ran {record.command.id} by itself: to run it again, broadcast "
            f"{record.command.handler}. Nothing was sent"
        )
    envelope = store.broadcasts.envelope(record)
    command = read_command(envelope)
    if (command.id, command.register) != (record.command.id, store.name):
        raise UsageError(
            f"the record of {record.command.id} is another command's. Nothing was sent"
        )
    if envelope.signature is None and not command.args:
        return command, False
    if envelope.signature is None:
        problem = "its record holds no signature"
    elif not (trusted := keys()).fingerprints:
        raise UsageError(f"{command.id} is signed: set security.signing_key. Nothing was sent")
    elif envelope.key not in trusted.fingerprints:
        problem = f"its key {envelope.key!s:.16} is not this sender's, nor in security.trusted_keys"
    elif trusted.refusal(bytes(envelope.command), envelope.key, envelope.signature):
        problem = "its record does not match its signature"
    else:
        return command, True
    raise UsageError(
        f"{command.id} cannot be signed again, since {problem}: broadcast it anew. Nothing was sent"
    )


def _latest_results(
    store: FleetStore, chain: list[Record]
) -> tuple[dict[str, Result], dict[str, str]]:
    """By target: its newest result, and the id of the command that this belongs to."""
    results: dict[str, Result] = {}
    sent_by: dict[str, str] = {}
    for record in chain:
        report = Broadcast(store, record).report()
        if report.is_rolling:
            raise UsageError(
                f"the rollout {report.id} is not over: resume or cancel it first. Nothing was sent"
            )
        # A task has one outcome, whichever worker has it.
        results = report.results if report.queue else results | report.results
        sent_by |= dict.fromkeys(report.results, report.id)
    return results, sent_by


def _why_nothing(results: dict[str, Result], unknown: list[str]) -> str:
    if unknown:
        return (
            f"its outcome on {counted(len(unknown), 'node')} is unknown, and nothing else has "
            "failed: add --interrupted if it may run there again"
        )
    if any(it.pending for it in results.values()):
        return "nothing has failed so far, and it is still queued or running"
    return "it is ok everywhere"


def _pace(plan: Plan, has_succeeded: bool) -> Pace:
    """The canary is repeated only if no node has succeeded yet."""
    canary = plan.start_of(1) if plan.canary and plan.ends and not has_succeeded else 0
    return Pace(str(plan.wave_size), canary, plan.pause, plan.manual, str(plan.max_failures))
