"""Registrations, and the state of the nodes behind them."""

import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from distrib.registry.store import Message

FORMAT = 1
MISSED_HEARTBEATS = 3
#: An owner has 64 bytes: a name of up to 47, a slash and 16 random digits.
NAME_IN_OWNER, CUT_NAME = 47, 38
#: Of a text in a registration, which must stay small.
_TEXT_LENGTH = 200

State = Literal["live", "late", "left", "lost"]


class LastRun(Struct, omit_defaults=True, frozen=True):
    """A node's newest run of a handler."""

    id: str
    status: str
    started: int
    #: Large ones are cut. The digest is of the whole.
    args: dict[str, Any] = {}
    digest: str = ""
    #: When its command was due, and that command's first id if it was sent to be retained.
    due: int = 0
    release: str = ""
    error: str | None = None
    #: Of the output of one that has gone wrong. It often names the cause.
    last_line: str = ""

    def ended(self, status: str, error: str | None, output: str) -> "LastRun":
        lines = [] if status == "ok" else output[-4 * _TEXT_LENGTH :].strip().splitlines()
        last_line = lines[-1].strip()[:_TEXT_LENGTH] if lines else ""
        error = error and error[:_TEXT_LENGTH]
        return replace(self, status=status, error=error, last_line=last_line)

    def after_a_crash(self) -> "LastRun":
        if self.status != "running":
            return self
        return replace(self, status="interrupted", error="the agent stopped while it ran")


class ScheduledRun(Struct, omit_defaults=True, frozen=True):
    """A node's newest run of one entry of its schedule."""

    handler: str
    run: LastRun
    #: When its newest ok run started, or 0.
    succeeded: int = 0


class Cursor(Struct, array_like=True, frozen=True, gc=False):
    """An entry of the purge log."""

    number: int
    digest: str


class Registration(Struct, omit_defaults=True, gc=False):
    v: int
    heartbeat: float
    #: Up to where it has applied the purge log; None if it does not read it. This field comes
    #: early, since a query tells the readers by the start of their registrations.
    cursor: Cursor | None = None
    #: The number of the last entry from before it began to read.
    since: int = 0
    #: It logs in for each poll, which takes more of the fleet's budget. A query counts these too.
    logs_in: bool = False
    labels: dict[str, str] = {}
    bindings: list[str] = []
    queues: list[str] = []
    handlers: list[str] = []
    #: The handlers' timeouts that are longer than the default. A rollout's ttl allows for them.
    timeouts: dict[str, float] = {}
    #: By handler, its lane, unless that is the shared one.
    lanes: dict[str, str] = {}
    host: str = ""
    version: str = ""
    #: A digest of its settings.
    config: str = ""
    #: Fingerprints of the keys that it trusts.
    keys: list[str] = []
    left: bool = False
    #: Its agent was stopped, and the machine may go on serving.
    stopped: bool = False
    #: The agent's end is the node's end.
    ephemeral: bool = False
    #: Its `clearCache` needs a signature, which no purge from the table has.
    signed_purges: bool = False
    #: What is wrong on the node, for `nodes` to show.
    problems: list[str] = []
    #: The id that its config gives it, if another machine has taken that.
    clone_of: str | None = None
    #: A copy of `NodeState.boot` and `NodeState.applied`, for an agent whose journal is wiped.
    boot: str = ""
    applied: dict[str, tuple[int, int]] = {}
    #: When each of its running tasks started. Their rows cannot tell, since leases renew them.
    started: dict[str, int] = {}
    last: dict[str, LastRun] = {}
    #: By the key of each entry of its schedule.
    scheduled: dict[str, ScheduledRun] = {}
    #: The handlers that take it out of the load balancer.
    blocking: list[str] = []
    #: Whether `distrib ready` fails there.
    unready: bool = False
    #: Whether its serving file exists; None if it has none.
    serving: bool | None = None


class ArgumentFacts(Struct, omit_defaults=True):
    """Without its default, which may be a secret."""

    type: str
    required: bool
    pattern: str | None = None
    choices: list[str] | None = None


class ScheduleFacts(Struct, frozen=True):
    command: str
    cron: str
    on: str
    timezone: str | None
    #: Both are empty for an agent of 0.1.0.
    key: str = ""
    arguments: str = ""


class Catalog(Struct):
    """What a config declares. Nodes with equal configs share one."""

    #: By handler, its arguments.
    arguments: dict[str, dict[str, ArgumentFacts]]
    #: The handlers that also take arguments which they do not declare.
    open_ended: list[str]
    schedules: list[ScheduleFacts]


class Instance(Struct, gc=False):
    """A registration as it was read."""

    id: str
    state: State
    #: Whether it has expired.
    lapsed: bool
    registration: Registration
    message: Message

    @property
    def is_old(self) -> bool:
        """Whether its agent knows nothing of newest runs, or of rollouts that gain waves."""
        return self.registration.version == "0.1.0"

    @property
    def is_gone(self) -> bool:
        """Whether it can no longer serve, and so is no target. Silence alone does not show that."""
        return self.lapsed and self.state == "left"


def new_incarnation(name: str) -> str:
    """Names one agent process. It starts with the id, so a claim shows which node made it."""
    return f"{_abbreviate(name)}/{secrets.token_hex(8)}"


def _abbreviate(name: str) -> str:
    if len(name) <= NAME_IN_OWNER:
        return name
    return f"{name[:CUT_NAME]}~{sha256(name.encode()).hexdigest()[:8]}"


def is_incarnation_of(incarnation: str, name: str) -> bool:
    return incarnation.rpartition("/")[0] == _abbreviate(name)


def as_instance(message: Message, registration: Registration, now: int) -> Instance:
    lapsed = message.expires_at <= now
    # A heartbeat from the future was made before the clock was set back, and proves nothing.
    is_silent = abs(now - message.touched_at) > MISSED_HEARTBEATS * registration.heartbeat * 1e6
    state: State = "live"
    if registration.left:
        state = "left"
    elif lapsed:
        state = "lost"
    elif is_silent or registration.stopped:
        state = "late"
    return Instance(message.key, state, lapsed, registration, message)


def served_queues(instances: Iterable[Instance]) -> set[str]:
    return {name for it in instances if it.state == "live" for name in it.registration.queues}


def moment(register_time: int) -> datetime:
    # Clamped to the year 9999: a row can hold any number.
    return datetime.fromtimestamp(min(max(register_time, 0) / 1e6, 253_400_000_000), UTC)
