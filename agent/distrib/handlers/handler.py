"""One entry of the handler table, and one run of it."""

import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from msgspec import Struct

from distrib.common.text import did_you_mean
from distrib.config.settings import Duration, Key, Table, Text, describe
from distrib.fleet.model.instances import ArgumentFacts
from distrib.fleet.model.scopes import EVERYTHING, Scope
from distrib.handlers import arguments, templates
from distrib.handlers.action import Action
from distrib.handlers.defaults import PING, built_in
from distrib.handlers.outcome import Outcome
from distrib.handlers.runtime.deadline import GRACE, Deadline
from distrib.handlers.runtime.host import Host
from distrib.handlers.runtime.job import Context, Job, Notice
from distrib.handlers.runtime.life import Event, Life
from distrib.handlers.step import BoundAction

PONG = Outcome(output="pong")


class HandlerOptions(Struct):
    args: dict[str, Table] = {}
    timeout: Duration = 300
    repeatable: bool = False
    coalesce: bool = False
    on_join: bool = False
    signed: bool = True
    trusted_keys: list[Key] | None = None
    lane: Text = ""
    attempts: int = 3
    block_traffic: Duration | None = None
    restarts_agent: bool = False


class Ping(Action):
    stops_itself = is_instant = True

    def run(self, job: Job) -> Outcome:
        return PONG


class Invocation(Struct, eq=False):
    action: BoundAction
    job: Job
    life: Life | None
    #: Seconds from its start to the end of `run`.
    duration: float = 0
    #: By the monotonic clock. The timeout does not count the wait.
    not_before: float = 0
    #: Why it must fail without running.
    refusal: str = ""

    def run(self) -> Outcome:
        """Blocks, and never raises. The timeout counts from here."""
        if self.refusal:
            return Outcome("failed", error=self.refusal)
        job, deadline, began_at = self.job, self.job.deadline, time.monotonic()
        if self.life:
            self.life.acquire(self)
        if self.not_before > began_at:
            deadline.wait(lambda: min(self.not_before, deadline.stop_at))
        deadline.start()
        outcome = self.action.run(job)
        if job.tree.exists and outcome.status in ("timeout", "cancelled"):
            job.tree.end(lambda: deadline.kill_at)  # what earlier steps left in the background
        if self.life:
            self.life.release(self)
        self.duration = round(time.monotonic() - began_at, 6)
        return job.output.onto(outcome).storable()

    def cancel(self, grace: float = GRACE) -> None:
        """From any thread, without blocking: TERM now, and KILL after `grace` seconds."""
        self.job.deadline.cancel(grace)


class Handler:
    def __init__(self, name: str, table: Table, host: Host) -> None:
        own, rest = table.split(HandlerOptions.__struct_fields__)
        defaults = dict(built_in(name).options)
        if "trusted_keys" in own.data:
            defaults["signed"] = True
        if own.data.get("repeatable") is False and built_in(name).reruns:
            del defaults["lane"]  # it may not rerun, so it must not overtake earlier commands
        options = replace(own, data=defaults | own.data).parse(HandlerOptions)
        ping = Ping() if name == PING else None
        if ping and (key := next(iter(rest.data), None)) is not None:
            hint = did_you_mean(key, HandlerOptions.__struct_fields__)
            raise table.error(f"ping is built in and takes only options{hint}", key)
        self._action = BoundAction(rest, HandlerOptions.__struct_fields__, ping)
        self._life: Life | None = None  # only a running agent starts kinds
        self._context = Context(host, None, host.folder, {})
        self._declared = {key: arguments.declare(keys) for key, keys in options.args.items()}
        self._free = frozenset(key for key, argument in self._declared.items() if argument.free)
        self.name = name
        self.timeout: float = options.timeout
        self.repeatable = options.repeatable
        self.coalesce = options.coalesce
        self.on_join = options.on_join
        self.signed = options.signed
        self.trusted_keys = options.trusted_keys
        self.lane: str | None = options.lane or None
        self.attempts = options.attempts
        #: For how long the node is out of its load balancer before a run starts. None if it stays.
        self.block_traffic = options.block_traffic
        self.restarts_agent = options.restarts_agent
        self.longest = self.timeout + (self.block_traffic or 0)
        self.takes_purges = built_in(name).takes_purges
        self.reruns = built_in(name).reruns and self.repeatable and self.lane is not None
        self.is_instant = not self.block_traffic and all(it.is_instant for it in self.actions())
        self._validate(table)

    def _validate(self, table: Table) -> None:
        if self.timeout <= 0:
            raise table.error('must be more than 0, such as "5m"', "timeout")
        if self.block_traffic is not None and built_in(self.name).options:
            problem = f"anybody may send {self.name}, so it must not take a node out of service"
            raise table.error(problem, "block_traffic")
        if self.block_traffic == 0:
            problem = 'give the time that the load balancer takes to notice, such as "15s"'
            raise table.error(problem, "block_traffic")
        if self.attempts < 1:
            raise table.error("must be at least 1", "attempts")
        for name, argument in self._declared.items():
            if not re.fullmatch(templates.NAME, name):
                raise table.error("start with a letter; use letters, digits, _ and -", "args", name)
            if self.on_join and argument.required:
                problem = "on_join runs without arguments: add a default, or set on_join = false"
                raise table.error(problem, "args", name)
        for key, template in self._action.templates():
            for name in templates.required_names(template):
                if name not in self._declared:
                    fix = f": add args.{name} = {{}}, or write '\\{{{name}}}' for the braces"
                    hint = did_you_mean(name, self._declared) or fix
                    raise table.error(f"{{{name}}} is no declared argument{hint}", key)
        if self.on_join:  # an on_join run has no sender to see a rejection, so check it now
            with table.checking("args"):
                self.bind({})

    def bind(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """The typed arguments with their defaults, or UsageError."""
        if not (args or self._declared):
            return {}
        if self.takes_any_argument:
            args = arguments.as_declared(self._declared, args)
        passed_on = args.keys() - self._declared.keys() if self.takes_any_argument else set()
        bound = arguments.bind(self._declared, {k: args[k] for k in args if k not in passed_on})
        if bound:
            self._action.vet(self._texts(bound), self._free.intersection(args))
        return bound | {name: args[name] for name in passed_on}

    def invoke(
        self,
        args: Mapping[str, Any],
        command_id: str,
        scope: Scope = EVERYTHING,
        notice: Notice | None = None,
        is_join: bool = False,
        is_task: bool = False,
    ) -> Invocation:
        """`args` is what `bind` returned."""
        job = Job(
            self._context,
            command_id,
            args,
            self._texts(args),
            Deadline(self.timeout),
            None if scope.is_everything else scope,
            notice,
            is_join,
            is_task,
        )
        return Invocation(self._action, job, self._life)

    def arguments(self) -> dict[str, ArgumentFacts]:
        return {
            name: ArgumentFacts(
                it.type,
                it.required,
                it.pattern,
                it.choices and [str(it.text(one)) for one in it.choices],
            )
            for name, it in self._declared.items()
        }

    @property
    def takes_any_argument(self) -> bool:
        return self._action.action.judges_arguments

    def actions(self) -> Iterable[Action]:
        return self._action.action.actions()

    def check(self) -> list[str]:
        """Why it could not do its work here, each with its fix. Changes nothing."""
        return self._action.check(self._context)

    def start(self) -> None:
        self._life = self._life or Life(self._tell, self._context.host.started)
        self._life.acquire(self)

    def stop(self) -> None:
        if self._life:
            self._life.release(self)

    def _tell(self, event: Event) -> None:
        try:
            self._action.tell(event, self._context)
        except BaseException as error:
            problem = f"could not {event}: {describe(error)}"
            self._context.host.report(f"handler {self.name}", problem)

    def _texts(self, args: Mapping[str, Any]) -> dict[str, str]:
        return {key: self._declared[key].text(args[key]) for key in self._declared if key in args}
