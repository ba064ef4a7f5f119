"""What an action is given: where it runs, and for which command."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import IO, Any, NamedTuple, Self

from msgspec import Struct, field, json, structs

from distrib.fleet.model.scopes import Scope
from distrib.handlers import templates
from distrib.handlers.outcome import Outcome, Output
from distrib.handlers.runtime.context import Context as Context
from distrib.handlers.runtime.deadline import Deadline
from distrib.handlers.runtime.guard import anonymous_file
from distrib.handlers.runtime.process import CannotStart, Child
from distrib.handlers.runtime.process_tree import ProcessTree

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CHECK_TIMEOUT = 30


class Notice(NamedTuple):
    """What the agent tells a hook, such as an alert."""

    #: A program reads it, and a request sends it.
    json: bytes
    #: A function gets those that it names.
    arguments: Mapping[str, Any]


class Job(Struct, frozen=True):
    """One run. `args` holds typed values, and `texts` the text that replaces each `{name}`."""

    context: Context
    command_id: str
    args: Mapping[str, Any]
    texts: Mapping[str, str]
    deadline: Deadline
    #: For a purge, the tags and URLs that are stale. None if everything is.
    scope: Scope | None = None
    notice: Notice | None = None
    #: Whether it runs only because of `on_join`, and for no command.
    is_join: bool = False
    #: Whether it came from a queue.
    is_task: bool = False
    is_step: bool = False
    tree: ProcessTree = field(default_factory=ProcessTree)
    output: Output = field(default_factory=Output)

    @classmethod
    def for_check(cls, context: Context) -> Self:
        """A job for a `check` that starts children or may hang. Its timeout has begun."""
        job = cls(context, "check", {}, {}, Deadline(_CHECK_TIMEOUT))
        job.deadline.start()
        return job

    @property
    def stopped(self) -> bool:
        """Whether it has timed out or was cancelled."""
        return self.deadline.has_passed()

    def sleep(self, seconds: float) -> bool:
        """False if the job was stopped meanwhile."""
        end = time.monotonic() + seconds
        self.deadline.wait(lambda: min(end, self.deadline.stop_at))
        return not self.stopped

    def fill(self, template: str, escape: Callable[[str], str] = str) -> str:
        return templates.fill(template, self.texts, escape)

    def environment(self) -> dict[str, str]:
        """A child's variables, except for the command's id and scope."""
        context, account = self.context, self.context.account
        return {
            "PATH": PATH,
            "HOME": account.home if account else context.host.home,
            "LANG": "C.UTF-8",
            "DISTRIB_INSTANCE_ID": context.host.instance,
            **{name: self.fill(value) for name, value in context.env.items()},
        }

    def spawn(
        self,
        argv: Sequence[str],
        stdin: IO[bytes] | None = None,
        pass_fds: Sequence[int] = (),
        output: Output | None = None,
    ) -> Outcome:
        """Runs a program to its end, with the handler's user, folder, environment and timeout.

        What it prints is written to `output` as it comes, or else returned in the outcome.
        """
        env = {"DISTRIB_COMMAND_ID": self.command_id, **self.environment()}
        sink = output or Output()
        with ExitStack() as stack:
            if self.scope is not None:  # as a file, since a scope can be larger than an environment
                scope = stack.enter_context(anonymous_file(json.encode(structs.asdict(self.scope))))
                env["DISTRIB_SCOPE"] = f"/dev/fd/{scope.fileno()}"
                pass_fds = [*pass_fds, scope.fileno()]
            try:
                child = Child(self.context, self.tree.mark, argv, env, stdin, pass_fds)
            except CannotStart as error:
                return Outcome("failed", error=str(error))
            stack.callback(child.close)
            outcome = child.supervise(self.tree, self.deadline, sink)
        assert outcome
        return outcome if output else sink.onto(outcome)
