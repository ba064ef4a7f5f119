"""`clear`: empties folders. Entries are renamed into a trash folder, and deleted later."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import field

from distrib.handlers import Action, Context, Job, Outcome, templates
from distrib.handlers.folders.keeping import parse_globs
from distrib.handlers.folders.protocol import HelperReply, Request
from distrib.handlers.folders.refusals import holders
from distrib.handlers.folders.trash import FOLDER
from distrib.handlers.kinds.shell_syntax import expansion_in
from distrib.handlers.runtime.helper import Route, ask_once, route_to


class Clear(Action):
    folders: list[Path] = field(name="clear")
    keep: list[str] = []
    missing_ok: bool = False

    stops_itself = True

    def __post_init__(self) -> None:
        if not self.folders:
            raise ValueError('clear is empty: write clear = ["/path/to/cache"]')
        for folder in self.folders:
            # With missing_ok, an unexpanded glob would always succeed and clear nothing.
            for part in (folder, *folder.parents):
                what = "an argument" if templates.names(part.name) else expansion_in(part.name)
                if what and not os.path.lexists(part):
                    raise ValueError(
                        f"{part.name} is {what}, which clear does not expand: list each folder, "
                        f"or create {part} if that is its name"
                    )
        parse_globs(self.keep)

    def run(self, job: Job) -> Outcome:
        problems, removed = self._work(job, check=False)
        if problems and job.stopped:
            return job.deadline.verdict()
        output = f"removed {removed} {'entry' if removed == 1 else 'entries'}"
        return Outcome("failed" if problems else "ok", output, error="; ".join(problems) or None)

    def check(self, context: Context) -> list[str]:
        return self._work(Job.for_check(context), check=True)[0]

    def start(self, context: Context) -> None:
        if context.account and context.account.unit:  # a unit leaves no trash
            return
        for folder in (_depot(context), *self.folders):
            context.host.sweeper.add(str(folder), context.account)

    def _work(self, job: Job, check: bool) -> tuple[list[str], int]:
        """Returns the problems, and how many entries were removed."""
        context, host = job.context, job.context.host
        held = holders(map(str, (*host.protected, host.state)))
        request = {
            "keep": self.keep,
            "missing_ok": self.missing_ok,
            "held": [(*identity, path) for identity, path in held.items()],
        }
        routes: dict[Route, list[str]] = {}
        for folder in self.folders:
            routes.setdefault(route_to(folder, context.account), []).append(str(folder))
        # If trash cannot be deleted, more would pile up unseen. Delete in place instead, so that
        # the run fails with the cause.
        is_stuck = host.sweeper.is_stuck([_depot(context), *self.folders])
        problems, removed = list[str](), 0
        for route, folders in routes.items():
            asked, task = request | {"folders": folders}, f"clear {', '.join(folders)}"
            if check or is_stuck or route.unit:  # nothing would delete the unit's trash
                asked |= {"verb": "clear", "check": check}
                reply = ask_once(asked, route, task, job.deadline.has_passed)
            else:
                reply = _set_aside(asked, route, task, job)
            problems, removed = problems + reply.problems, removed + reply.removed
        if not check and (is_stuck or problems):  # a child that failed may have left trash anywhere
            self.start(context)
        return problems, removed


def _set_aside(request: Request, route: Route, task: str, job: Job) -> HelperReply:
    account, path = job.context.account, _depot(job.context)
    depot = None
    with ExitStack() as stack:
        with suppress(OSError):  # without a depot, the trash waits in the cache
            if account:
                path.mkdir(0o700, exist_ok=True)
            descriptor = os.open(path, FOLDER if account else os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            depot = descriptor, str(path)
            if account:
                os.fchown(descriptor, account.uid, account.gid)
        request = {**request, "verb": "set_aside", "depot": depot}
        reply = ask_once(request, route, task, job.deadline.has_passed, depot[:1] if depot else ())
    for folder in reply.littered:
        job.context.host.sweeper.add(folder, account)
    return reply


def _depot(context: Context) -> Path:
    """Where trash waits. Each user has its own, so that it is deleted with that user's rights."""
    state, account = context.host.state, context.account
    return state / f"trash-{account.uid}" if account else state
