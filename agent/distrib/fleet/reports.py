"""From stored facts to a report and its exit code. Pure, and the same for every interface."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from msgspec import Struct

from distrib.fleet.instances import Instance, moment
from distrib.fleet.records import Record
from distrib.fleet.results import Result
from distrib.registry.store import Message


class Facts(Struct):
    """What the register held about one broadcast."""

    record: Record
    now: int
    results: Mapping[str, Result]
    #: For the targets without a result: their messages, and their registrations.
    messages: Mapping[str, Message] = {}
    instances: Mapping[str, Instance] = {}


class Report(Struct):
    id: str
    command: str
    sender: str
    sent: datetime
    expires: datetime
    #: One for each target, by instance id.
    results: dict[str, Result]
    lost: list[str]
    exit_code: int
    #: Whether every live target has answered.
    done: bool
    as_of: datetime

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def as_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "command": self.command,
            "sender": self.sender,
            "sent": self.sent.isoformat().replace("+00:00", "Z"),
            "ok": self.ok,
            "exit_code": self.exit_code,
            "done": self.done,
            "results": [result.as_dict() for result in self.results.values()],
            "lost": self.lost,
        }


def build_report(facts: Facts, ignore_late: bool = False) -> Report:
    record, command = facts.record, facts.record.command
    results = {
        target: facts.results.get(target) or _unanswered(target, facts) for target in record.targets
    }
    named = command.selector.named
    counted = [
        result
        for result in results.values()
        if not (result.node == "left" and result.instance not in named and _never_ran(result))
        and not (ignore_late and result.node in ("late", "lost") and _never_ran(result))
    ]
    return Report(
        id=command.id,
        command=command.handler,
        sender=command.sender,
        sent=moment(command.sent),
        expires=moment(command.expires),
        results=results,
        lost=record.lost,
        exit_code=_exit_code(counted, list(results.values())),
        done=not any(result.awaited for result in results.values()),
        as_of=moment(facts.now),
    )


def _never_ran(result: Result) -> bool:
    return result.status in ("queued", "expired")


def _exit_code(counted: list[Result], everyone: list[Result]) -> int:
    counted = counted or everyone  # success takes at least one node that did it
    if any(result.status != "ok" and not result.pending for result in counted):
        return 1
    return 0 if counted and not any(result.pending for result in counted) else 3


def _unanswered(target: str, facts: Facts) -> Result:
    message, instance = facts.messages.get(target), facts.instances.get(target)
    result = Result(target, "queued", node=instance.state if instance else "lost")
    if instance:
        result.last_seen = moment(instance.message.touched_at)
    if message is None:
        result.status, result.error = "interrupted", "its message is gone, and no result is stored"
    elif message.owner:
        result.status = "running"
    elif facts.now >= facts.record.command.expires:
        result.status, result.error = "expired", "it expired before the node started it"
    return result
