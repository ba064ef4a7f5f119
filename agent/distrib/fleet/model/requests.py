"""What a sender asks for, and to which nodes it would go."""

from collections.abc import Iterable, Mapping
from enum import Enum
from hashlib import sha256
from typing import Any, TypedDict

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from distrib.common import limits
from distrib.common.durations import DurationLike, parse_duration
from distrib.common.text import counted, did_you_mean, natural_order
from distrib.errors import NoTargetsError, UsageError
from distrib.fleet.model import selector_checks
from distrib.fleet.model.commands import CLEAR_CACHE
from distrib.fleet.model.instances import Instance
from distrib.fleet.model.plans import Pace, Plan, Share, make_pace, make_plan
from distrib.fleet.model.scopes import Scope, merge
from distrib.fleet.model.selector import Patterns, Selector, Where, make_selector
from distrib.registry.messages.bodies import encode_body


class OptionError(UsageError):
    """An option does not suit the targets. It is named, so that a form can mark its field."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


class BroadcastOptions(TypedDict, total=False):
    """Each means what the CLI's option of that name does. The HTTP body is derived from these."""

    to: Patterns | None
    exclude: Patterns | None
    where: Where | None
    any: bool
    topic: str | None
    exclude_self: bool
    allow_unmatched: bool
    expect: int | None
    ttl: DurationLike | None
    delay: DurationLike | None
    retain: bool
    rollback: bool
    batch: Share | None
    canary: int | None
    pause: DurationLike | None
    max_failures: Share | None


class TaskOptions(TypedDict, total=False):
    ttl: DurationLike | None
    delay: DurationLike | None
    key: str | None
    sender: str | None


class Retry(Struct, omit_defaults=True):
    #: The id of the first command, and when that was due.
    of: str
    first_due: int
    #: It goes only to these, of the nodes that its selector matches.
    targets: list[str]
    #: Those that it leaves out because their outcome is unknown.
    left_out: list[str]
    #: By the id of an earlier command of its chain, the targets that have yet to answer that one.
    unanswered: dict[str, list[str]] = {}


class Request(Struct, omit_defaults=True):
    """A checked request to send a command.

    Its digest is stored with the idempotency key, to detect a key that is reused for another
    request. So the names and defaults of these fields must not change.
    """

    handler: str
    args: dict[str, Any]
    selector: Selector = field(default_factory=Selector)
    ttl: float | None = None
    delay: float = 0
    retain: bool = False
    expect: int | None = None
    pace: Pace | None = None
    queue: str | None = None
    scope: Scope | None = None
    retry: Retry | None = None
    rollback: bool = False
    #: These only guide checks, so they are not in the digest.
    has_batch: bool = False
    allow_unmatched: bool = False
    own_id: str | None = None

    def __post_init__(self) -> None:
        limits.check_id("command name", self.handler)
        if not all(isinstance(name, str) for name in self.args):
            raise UsageError("the names of arguments must be text")
        encode_body(self.args, "the arguments")
        if self.ttl == 0:
            raise UsageError("a ttl of 0 would expire the command at once")
        if self.expect is not None and (type(self.expect) is not int or self.expect < 1):
            raise UsageError("expect must be a whole number from 1 up")
        if self.retain and self.delay:
            raise UsageError("a retained command is in force at once, so it cannot have a delay")
        if self.rollback and not self.retain:
            raise UsageError("rollback goes back to the retained command, so it needs retain")

    @property
    def is_purge_of_all(self) -> bool:
        """Whether it is a purge with no selector, waves or timing, which the log can carry."""
        return self.scope is not None and self == Request(self.handler, {}, scope=self.scope)

    def exclude_self(self, own_id: str) -> None:
        self.selector.exclude.append(own_id)
        self.own_id = own_id

    def digest(self) -> str:
        has_checks = self.allow_unmatched or self.own_id or self.has_batch
        plain = {"allow_unmatched": False, "own_id": None, "has_batch": False}
        content = replace(self, **plain) if has_checks else self
        try:
            return sha256(msgspec.json.encode(content, order="deterministic")).hexdigest()
        except (TypeError, UnicodeError) as error:
            raise UsageError(f"the command cannot be stored as JSON: {error}") from None


def make_request(
    name: str, args: Mapping[str, Any] | None, options: BroadcastOptions, queue: str | None = None
) -> Request:
    _refuse_unknown(options, BroadcastOptions.__optional_keys__)
    given: dict[str, Any] = dict.fromkeys(BroadcastOptions.__optional_keys__) | dict(options)
    if not isinstance(args or {}, Mapping):
        raise UsageError(f"the arguments are a mapping of names to values, not {args!r:.60}")
    pace = make_pace(given["batch"], given["canary"], given["pause"], given["max_failures"])
    return Request(
        _plain_name("command name", name),
        dict(args or {}),
        make_selector(
            given["to"], given["exclude"], given["where"], bool(given["any"]), given["topic"]
        ),
        ttl=None if given["ttl"] is None else parse_duration(given["ttl"]),
        delay=parse_duration(given["delay"]) if given["delay"] else 0.0,
        retain=bool(given["retain"]),
        expect=given["expect"],
        # Only a rollout can stop, so one wave is the least.
        pace=pace or (Pace() if given["rollback"] else None),
        rollback=bool(given["rollback"]),
        has_batch=given["batch"] is not None,
        queue=queue,
        allow_unmatched=bool(given["allow_unmatched"]),
    )


def task_requests(
    name: str, each_args: Iterable[Mapping[str, Any] | None], queue: str, options: TaskOptions
) -> list[Request]:
    _refuse_unknown(options, TaskOptions.__optional_keys__)
    queue = limits.check_id("queue name", _plain_name("queue name", queue))
    timing = BroadcastOptions(ttl=options.get("ttl"), delay=options.get("delay"))
    return [make_request(name, args, timing, queue) for args in each_args]


def _refuse_unknown(options: Mapping[str, object], known: frozenset[str]) -> None:
    for option in options.keys() - known:
        raise UsageError(f"no option {option!r}{did_you_mean(option, known)}")


def _plain_name(what: str, name: object) -> str:
    """An enum's member stands for its value."""
    if not isinstance(plain := name.value if isinstance(name, Enum) else name, str):
        raise UsageError(f"a {what} is text, not {name!r:.60}")
    return plain


def purge_request(scope: Scope, options: BroadcastOptions) -> Request:
    if options.get("retain") or options.get("rollback"):
        raise UsageError("a purge cannot be retained: a node that joins clears its whole cache")
    request = make_request(CLEAR_CACHE, None, options)
    request.scope = merge([scope])
    return request


class Audience(Struct):
    #: In the order in which a rollout takes them.
    targets: list[Instance]
    #: The targets whose registration has expired.
    lost: list[str] = []
    plan: Plan | None = None
    live: int = 0
    #: How many nodes are registered. 0 if unknown, because only the named nodes were read.
    fleet_size: int = 0

    def waves(self) -> list[list[str]]:
        names = [it.id for it in self.targets]
        return self.plan.waves(names) if self.plan else [names]

    def digest(self) -> str:
        """It changes with the targets, and with the wave that any of them is in."""
        return sha256(msgspec.json.encode([sorted(it) for it in self.waves()])).hexdigest()


class Preview(Struct):
    """What a broadcast would do if it were sent now."""

    command: str
    targets: list[str]
    waves: list[list[str]]
    lost: list[str]
    #: The targets that lack the handler. `hint` suggests a handler of a similar name.
    without_handler: list[str]
    hint: str | None


def preview(request: Request, audience: Audience) -> Preview:
    names, waves = [it.id for it in audience.targets], audience.waves()
    lacking = [it for it in audience.targets if request.handler not in it.registration.handlers]
    known = {name for it in lacking for name in it.registration.handlers}
    hint = did_you_mean(request.handler, known).removeprefix("; ") or None
    return Preview(request.handler, names, waves, audience.lost, [it.id for it in lacking], hint)


def pick_audience(request: Request, instances: list[Instance]) -> Audience:
    """Only a retained command may have no targets, because nodes that join later run it too."""
    present, plan = [it for it in instances if not it.is_gone], None
    if request.retry:
        targets = _still_there(request.retry, request.selector, present)
    else:
        if instances or request.retain:
            _check_selector(request, instances)
        targets = _pick_targets(request, present)
        _check_paced(request, targets)
    lost = [it.id for it in targets if it.state == "lost"]
    live = sum(it.state == "live" for it in targets)
    # A rollout to nodes that have all left could never succeed, and so never be retained.
    is_for_later_nodes = (
        request.retain and not request.retry and all(it.state == "left" for it in targets)
    )
    if request.pace and targets and not is_for_later_nodes:
        targets.sort(key=lambda it: (it.state != "live", natural_order(it.id)))
        plan = make_plan(request.pace, live, len(targets))
    return Audience(targets, lost, plan, live, 0 if request.selector.names_few else len(present))


def _still_there(retry: Retry, selector: Selector, present: list[Instance]) -> list[Instance]:
    names, matches = set(retry.targets), selector.matcher()
    if targets := [it for it in present if it.id in names and matches(it.id, it.registration)]:
        return targets
    raise NoTargetsError(
        "the nodes that it failed on are gone, or no longer match. Nothing was sent"
    )


def _check_selector(request: Request, known: list[Instance]) -> None:
    selector = request.selector
    selector_checks.check_literal(selector, known)
    if selector.spares and not request.allow_unmatched:
        selector_checks.check_exclusions(
            [it for it in selector.exclude if it != request.own_id], known
        )
        selector_checks.check_negations(selector, known)
        if request.own_id:
            selector_checks.check_own_id(request.own_id, known)


def _check_paced(request: Request, targets: list[Instance]) -> None:
    name = request.handler
    blocked = sum(name in it.registration.blocking and it.state != "left" for it in targets)
    if blocked > 1 and not request.has_batch:
        raise OptionError(
            f"{name} takes a node out of its load balancer, and would go to {blocked:,} nodes at "
            "once: give --batch, such as --batch 25%. Nothing was sent",
            "batch",
        )


def _pick_targets(request: Request, instances: list[Instance]) -> list[Instance]:
    selector, expect = request.selector, request.expect or 0
    if not instances and not request.retain:
        raise NoTargetsError("no node is registered: start `distrib agent`. Nothing was sent")
    registered = {it.id for it in instances}
    if unknown := selector.named - registered:
        name = min(unknown)
        hint = did_you_mean(name, registered).rstrip("?")
        raise NoTargetsError(f"no node is registered as {name}{hint}. Nothing was sent")
    matches = selector.matcher()
    targets = [it for it in instances if matches(it.id, it.registration)]
    if not targets and not request.retain:
        raise NoTargetsError("no node matches: see `distrib nodes`. Nothing was sent")
    if (present := sum(it.state in ("live", "late") for it in targets)) < expect:
        raise NoTargetsError(
            f"expected {counted(expect, 'node')}, and found {present}. Nothing was sent"
        )
    if len(targets) > limits.TARGETS:
        raise UsageError(f"{len(targets):,} targets are over the limit of {limits.TARGETS:,}")
    return targets
