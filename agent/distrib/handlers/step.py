"""An action with its `user`, `cwd` and `env`: a whole handler's work, or one of its steps."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct, convert, to_builtins
from msgspec.structs import replace

from distrib.config.settings import Table, Text, describe
from distrib.errors import UsageError
from distrib.handlers.action import Action
from distrib.handlers.outcome import ERROR_LENGTH, Outcome
from distrib.handlers.plugins import parse_action
from distrib.handlers.runtime import units
from distrib.handlers.runtime.accounts import find_account
from distrib.handlers.runtime.helper import check_as
from distrib.handlers.runtime.job import Context, Job
from distrib.handlers.runtime.life import Event


class Surroundings(Struct):
    user: Text | None = None
    cwd: Path | None = None
    env: dict[str, Text] = {}
    on_purge: Literal["run", "skip"] | None = None
    #: The folders that it changes, for `distrib join` to open and `distrib doctor` to check.
    writes: list[Path] = []


_INHERITED = Surroundings()


class BoundAction:
    def __init__(
        self, table: Table, options: tuple[str, ...] = (), action: Action | None = None
    ) -> None:
        """`options` are other valid keys, for hints. A given `action` replaces the table's kind."""
        own, rest = table.split(Surroundings.__struct_fields__)
        self._own = own.parse(Surroundings)
        for name, value in self._own.env.items():
            if not name or "=" in name or "\0" in name + value:
                raise table.error("a name must not be empty or hold =, and NUL is refused", "env")
            if found := re.match(rf"(?:\S*:)?(\$\{{?(HOME|PATH|{re.escape(name)})\b\}}?)", value):
                problem = f"no shell expands {found[1]} here: write out its value"
                raise table.error(problem, "env", name)
        with table.checking("user"):
            self._account = None if self._own.user is None else find_account(self._own.user)
        if action is None:
            self.kind, self.action = parse_action(rest, (*options, *Surroundings.__struct_fields__))
        else:
            rest.parse(type(action))
            self.kind, self.action = "", action
        if self._own.on_purge == "run" and any(
            it is not self.action and it.skips_purges for it in self.action.actions()
        ):
            raise table.error(
                "it does not reach the steps: set it on those that need it", "on_purge"
            )
        #: The last outer context, and this action's within it.
        self._contexts: tuple[Context, Context] | None = None

    def templates(self) -> Iterator[tuple[str, str]]:
        """Pairs of a config key and a value that may hold `{name}`."""
        yield from ((self.kind, template) for template in self.action.templates())
        yield from (("env", template) for template in self._own.env.values())

    def vet(self, texts: Mapping[str, str], free: frozenset[str]) -> None:
        """Raises only UsageError, whatever a plug-in does: the agent's main thread calls this."""
        try:
            self.action.vet(texts, free)
        except UsageError:
            raise
        except BaseException as error:
            problem = f"{self.kind} could not check the arguments: {describe(error)}"
            raise UsageError(problem[:ERROR_LENGTH]) from None

    def _within(self, outer: Context) -> Context:
        """The outer context, overridden by this action's own keys."""
        if self._own == _INHERITED:
            return outer
        if not (contexts := self._contexts) or contexts[0] is not outer:
            account = outer.account if self._own.user is None else self._account
            cwd, env = self._own.cwd or outer.cwd, {**outer.env, **self._own.env}
            contexts = self._contexts = outer, Context(outer.host, account, cwd, env)
        return contexts[1]

    def check(self, outer: Context) -> list[str]:
        context = self._within(outer)
        if self._account and self._account.unit and (why := units.missing(self._account.unit)):
            return [why]
        try:
            return self._check_writes(context) + convert(self.action.check(context), list[str])
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return [f"cannot be checked: {describe(error)}"]

    def _check_writes(self, context: Context) -> list[str]:
        account = context.account
        if not self._own.writes or (account and not account.unit):
            return []
        fix = "give the agent's user or a group of it that folder"
        if account:
            fix = f"give {account.name} that folder, and run `sudo distrib join`"
        request = {"verb": "check_writes", "folders": list(map(str, self._own.writes)), "fix": fix}
        return check_as(account, request, Job.for_check(context).deadline.has_passed)

    def tell(self, event: Event, outer: Context) -> None:
        (self.action.start if event == "start" else self.action.stop)(self._within(outer))

    def run(self, outer: Job) -> Outcome:
        """Never raises. Output that the action returned is moved to `outer.output`."""
        on_purge = self._own.on_purge
        if outer.scope and (on_purge == "skip" if on_purge else self.action.skips_purges):
            return Outcome()
        job = replace(outer, context=self._within(outer.context))
        if job.stopped:
            return job.deadline.verdict()
        outcome = self._attempt(job) if self.action.stops_itself else self._supervise(job)
        return job.output.take_from(outcome)

    def _attempt(self, job: Job) -> Outcome:
        try:
            outcome = self.action.run(job)
            if not isinstance(outcome, Outcome):
                raise TypeError(f"{self.kind} returned {type(outcome).__name__}, not an Outcome")
            return convert(to_builtins(outcome.storable()), Outcome)  # checks the fields' types
        except BaseException as error:
            return Outcome("failed", error=describe(error)).storable()

    def _supervise(self, job: Job) -> Outcome:
        """Python cannot stop a thread, so the action gets another, which can be left behind."""
        deadline, outcomes = job.deadline, []

        def work() -> None:
            outcomes.append(self._attempt(job))
            deadline.notify()

        try:
            job.context.host.threads.start(work)
        except RuntimeError as error:  # no more threads
            return Outcome("failed", error=str(error))
        deadline.wait(lambda: deadline.kill_at, lambda: outcomes)
        if not outcomes:
            return deadline.verdict(remark=f", and {self.kind} may still be running")
        return deadline.verdict(outcomes[0]) if deadline.has_passed() else outcomes[0]
