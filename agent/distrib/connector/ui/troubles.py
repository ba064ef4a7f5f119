"""What is wrong with each node now. A trouble lasts until the node itself has recovered."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from distrib.common.text import call_text
from distrib.connector.tokens import Token
from distrib.fleet.model.commands import Command
from distrib.fleet.model.instances import Instance, LastRun
from distrib.fleet.model.releases import describe_last
from distrib.fleet.model.results import Result
from distrib.fleet.model.totals import FAILURES
from distrib.fleet.watch.nodes import Survey

Tone = Literal["bad", "warn", "busy"]
TONES = "bad", "warn", "busy"
_VERBS = {"timeout": "timed out", "interrupted": "was interrupted", "rejected": "was rejected"}
#: A node's problems with these subjects say again that a handler's newest run has failed.
_ECHOES = "last", "retained", "on_join"


class Trouble(NamedTuple):
    tone: Tone
    what: str
    cause: str = ""
    #: The id of the command that tells more.
    command_id: str = ""

    @property
    def without_id(self) -> tuple[str, ...]:
        """Each node's own run has another id, which must not split a group of equal troubles."""
        return self[:3]


_LOST = Trouble("bad", "Lost", "no heartbeat for long, and it may still serve stale pages")
_STOPPED = Trouble("warn", "Its agent is stopped", "commands and purges wait for it")
_SILENT = Trouble("warn", "Late", "no heartbeat lately, so its agent or its machine may be down")
_STALE = Trouble("bad", "Behind on purges", "its caches may be stale")
_OUT = Trouble("warn", "Out of the load balancer", "its agent has taken it out")
_UNREADY = Trouble("warn", "Not ready", "it has no serving file, so it may still get traffic")


def failure(token: Token, handler: str, run: LastRun) -> Trouble:
    verb = _VERBS.get(run.status, run.status)
    if not token.sees(handler):
        name = handler if token.monitor else "A command"
        return Trouble("bad", f"{name} {verb}", "this token may not see more")
    cause = f"{run.last_line} ({run.error})" if run.last_line and run.error else run.error
    return Trouble("bad", f"{call_text(handler, run.args)} {verb}", cause or "", run.id)


def as_run(command_id: str, result: Result) -> LastRun:
    return LastRun(command_id, result.status, 0).ended(result.status, result.error, result.output)


class Troubles:
    def __init__(self, token: Token, survey: Survey, since: float) -> None:
        """A failure from before `since` no longer counts, unless the node is behind for it."""
        self._token, self._survey, self._since = token, survey, since

    def of(self, node: Instance) -> list[Trouble]:
        """The worst first."""
        found = [] if node.state == "left" else list(dict.fromkeys(self._find(node)))
        return sorted(found, key=lambda it: TONES.index(it.tone)) if found[1:] else found

    def _find(self, node: Instance) -> Iterator[Trouble]:
        it, behind = node.registration, self._survey.behind.get(node.id, {})
        if node.state != "live":
            yield _LOST if node.state == "lost" else _STOPPED if it.stopped else _SILENT
        failed, is_running = {}, False
        for name, run in it.last.items():
            if run.status in FAILURES and (run.started > self._since or name in behind):
                failed[name] = run
                yield failure(self._token, name, run)
            is_running |= run.status == "running"
        for entry in it.scheduled.values():
            if entry.run.status in FAILURES and failed.get(entry.handler) != entry.run:
                yield failure(self._token, entry.handler, entry.run)
        for name, wanted in behind.items():
            if name not in failed and not (name in it.last and it.last[name].status == "running"):
                yield self._behind(node, wanted)
        if node.state == "live":
            if (lag := self._survey.lags.get(node.id)) and lag.is_overdue(it.heartbeat):
                yield _STALE
            if it.serving is False or it.unready:
                out = _OUT if it.serving is False else _UNREADY
                yield out._replace(tone="busy", cause="while a command runs") if is_running else out
        if it.clone_of:
            yield Trouble("warn", f"Another machine has its id, {it.clone_of}")
        for problem in it.problems:
            subject, _, cause = problem.partition(": ")
            kind, _, name = subject.partition(" ")
            if kind not in _ECHOES or name not in failed:
                yield Trouble("warn", subject, cause)

    def _behind(self, node: Instance, wanted: Command) -> Trouble:
        release, cause = call_text(wanted.handler, wanted.args), ""
        if self._token.sees(wanted.handler):
            cause = f"{describe_last(node, wanted.handler)}, while new nodes get {release:.200}"
        return Trouble("warn", "On another release", cause)
