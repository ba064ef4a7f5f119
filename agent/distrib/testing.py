"""For an application's tests: a `Fleet` that needs no database and no agent."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from inspect import iscoroutinefunction
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import msgspec

from distrib.cache import purge_process, serve_without_agent
from distrib.common import limits
from distrib.config import Config
from distrib.errors import NotFoundError, UsageError
from distrib.fleet.client import Fleet
from distrib.fleet.model.commands import CLEAR_CACHE
from distrib.fleet.model.prepared import Prepared, Sender, prepare
from distrib.fleet.model.reports import Facts, Report, build_report
from distrib.fleet.model.requests import Audience, Request, purge_request
from distrib.fleet.model.results import Result
from distrib.fleet.model.scopes import EVERYTHING, Scope
from distrib.fleet.send.broadcaster import Broadcaster
from distrib.fleet.send.purging import Purger
from distrib.fleet.store import FleetStore
from distrib.fleet.watch.broadcast import Broadcast
from distrib.fleet.watch.logs import Log, results_of
from distrib.fleet.watch.watch import Watch

__all__ = ["FakeFleet", "SentCommand"]

_NODE = "fake"


@dataclass
class SentCommand:
    """A broadcast, a task or a purge. A purge's `command` is clearCache."""

    command: str
    #: As a handler would get them, after their trip through JSON.
    args: dict[str, Any] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)
    queue: str | None = None
    #: Whether it was given `within=`. It is recorded at once, whatever becomes of the transaction.
    in_transaction: bool = False
    #: The checked options, such as `selector`, `delay` and `ttl`.
    request: Request | None = field(default=None, compare=False, repr=False)


class FakeFleet(Fleet):
    """Checks and records what is sent, and one node answers ok. No handler runs.

    Until it is closed, this process's caches serve without an agent, and its purges reach them.
    """

    def __init__(self, config: Config | None = None) -> None:
        self.config = config or Config.from_mapping({})
        self._recorder = _Recorder(self.config)
        #: Oldest first.
        self.sent = self._recorder.sent
        # Fleet's own methods run, so its checks do too. Only the storing is replaced.
        self.broadcaster, purge = cast(Broadcaster, self._recorder), self._recorder.purge
        self.purger = cast(Purger, SimpleNamespace(send=purge, add=purge))
        self.store = cast(FleetStore, _NoRegister())
        self._serving = ExitStack()
        self._serving.enter_context(serve_without_agent())

    def close(self) -> None:
        self._serving.close()

    def find(self, command_id: str) -> Broadcast:
        for it in self._recorder.by_key.values():
            if it.id == command_id:
                return it
        raise NotFoundError(f"no broadcast has the id {command_id!r:.60}")


class _NoRegister(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError("a FakeFleet has no register to ask: read its `sent`, or use a real Fleet")


class _Answered(Broadcast):
    def __init__(self, prepared: Prepared) -> None:
        super().__init__(cast(FleetStore, _NoRegister()), prepared.record)
        self.digest = prepared.digest

    def report(self, ignore_late: bool = False) -> Report:
        results = {_NODE: Result(_NODE, "ok")}
        return build_report(Facts(self.record, self.record.command.sent, results))

    def watch(self, timeout: Any, ignore_late: bool = False, progress: Any = None) -> Watch:
        report = self.report()
        return cast(Watch, SimpleNamespace(report=report, step=lambda: _tell(progress, report)))

    def logs(self, node: str | None = None) -> list[Log]:
        return [Log(it.instance, it.status, None, "") for it in results_of(self.report(), node)]

    def retries(self) -> list[str]:
        return []

    def pause(self, by: str | None = None) -> None:
        """It is over, so this does nothing, as with a real one."""

    resume = pause


def _tell(progress: Any, report: Report) -> None:
    if progress:
        progress(report)


class _Recorder:
    def __init__(self, config: Config) -> None:
        self._register = config.register
        self.sent: list[SentCommand] = []
        self.by_key: dict[str, _Answered] = {}
        self._lengths: dict[str, int] = {}

    def purge(self, scope: Scope, within: object = None) -> Broadcast:
        return self.send(purge_request(scope, {}), within=within)

    def send(
        self,
        request: Request,
        key: str | None = None,
        sender: str | None = None,
        within: object = None,
    ) -> Broadcast:
        if within is not None and not _is_connection(within):
            raise UsageError(f"within takes a session or a connection, not {type(within).__name__}")
        if key is not None:
            limits.check_name("key", key, limits.KEY_BYTES)
        source = Sender(self._register.name, sender or "test", None, self._register.retention)
        now = time.time_ns() // 1000
        prepared = prepare(request, Audience([]), source, key, now, now)
        prepared.record.targets = [] if request.queue else [_NODE]
        first = self.by_key.setdefault(prepared.key, answered := _Answered(prepared))
        if first.digest != prepared.digest:
            raise UsageError(f"the key {key!r} was used for a different command, {first.id}")
        if first is answered:
            self._record(request, within is not None)
        return first

    def send_many(
        self, tasks: list[Request], key: str | None, sender: str | None, within: object
    ) -> list[Broadcast]:
        if key and tasks and self._lengths.setdefault(key, len(tasks)) != len(tasks):
            raise UsageError(f"the key {key!r} was used for a different list of tasks")
        return [self.send(it, key and f"{key}/{n}", sender, within) for n, it in enumerate(tasks)]

    def _record(self, request: Request, in_transaction: bool) -> None:
        scope = request.scope or EVERYTHING
        args = msgspec.json.decode(msgspec.json.encode(request.args))
        tags, urls = list(scope.tags), list(scope.urls)
        self.sent.append(
            SentCommand(request.handler, args, tags, urls, request.queue, in_transaction, request)
        )
        if request.handler == CLEAR_CACHE:
            purge_process(tags, urls)


def _is_connection(within: object) -> bool:
    has_methods = hasattr(within, "cursor") or hasattr(within, "connection")
    is_async = any(iscoroutinefunction(getattr(within, it, None)) for it in ("commit", "execute"))
    return has_methods and not is_async
