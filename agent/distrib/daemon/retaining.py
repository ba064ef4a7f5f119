"""Brings this node up to the newest retained command of each handler."""

from collections import defaultdict
from typing import Any, NamedTuple

from distrib.daemon.journal import Journal
from distrib.daemon.local import LocalRuns, Retries
from distrib.daemon.membership import Membership
from distrib.errors import UsageError
from distrib.fleet import topics
from distrib.fleet.commands import Command
from distrib.fleet.retained import get_retained, open_retained
from distrib.handlers import Handler
from distrib.registry.sql.store import SqlStore
from distrib.registry.store import Message


class _Wanted(NamedTuple):
    command: Command
    handler: Handler
    args: dict[str, Any] = {}
    refusal: str | None = None


class Retaining:
    def __init__(
        self, store: SqlStore, membership: Membership, journal: Journal, local: LocalRuns
    ) -> None:
        self._store = store
        self._membership = membership
        self._journal = journal
        self._local = local
        self._judged: dict[tuple[str, int | None], _Wanted | None] = {}
        #: By handler: the newest that may run, and the newest of all.
        self._allowed: dict[str, _Wanted] = {}
        self._newest: dict[str, _Wanted] = {}
        self.retries: dict[str, Retries] = defaultdict(Retries)

    def start_over(self) -> None:
        """Until the next read it runs none: the config or the id has changed."""
        self._judged, self._allowed = {}, {}
        self.retries.clear()

    def read(self) -> None:
        """Before the inbox is read, which then holds each that was also sent to this node."""
        judged = {
            (it.key, it.version): self._judge(it)
            for it in self._store.scan(topics.RETAINED, most_bytes=0)
        }
        if judged and judged.keys() == self._judged.keys():
            return
        self._judged = judged
        wanted = sorted(filter(None, judged.values()), key=lambda it: it.command.due)
        before, self._newest = self._newest, {it.handler.name: it for it in wanted}
        self._allowed = {it.handler.name: it for it in wanted if not it.refusal}
        self._membership.retained = sorted(self._newest)
        for name, old in before.items():
            if self._newest.get(name) != old:
                self.retries.pop(name, None)
                self._membership.problems.set(f"retained {name}", None)

    def _judge(self, head: Message) -> _Wanted | None:
        if (head.key, head.version) in self._judged:
            return self._judged[head.key, head.version]
        me = self._membership
        if not (opened := open_retained(get_retained(self._store, head.key))):
            return None
        envelope, command = opened
        handler = me.policy.handlers.get(command.handler)
        if not handler or command.register != self._store.name:
            return None
        try:
            if not command.selector.selects(me.id, me):
                return None
            return _Wanted(command, *me.policy.allow(handler.name, command, envelope)[:2])
        except UsageError as refusal:
            return _Wanted(command, handler, refusal=f"{command.id} is rejected: {refusal}")

    def advance(self) -> None:
        inbox = self._local.inbox
        for name, newest in self._newest.items():
            attempted, succeeded = self._journal.applied(name)
            problems, subject = self._membership.problems, f"retained {name}"
            if succeeded >= newest.command.due:
                self.retries.pop(name, None)
                problems.set(subject, None)
                continue
            result = self.retries[name].collect(inbox)
            if problem := newest.refusal or (result.error if result else None):
                problems.set(subject, problem)
            allowed = self._allowed.get(name)
            if not allowed or not inbox.is_complete or inbox.holds(name):
                continue
            command, handler, args, _ = allowed
            if attempted < command.due + handler.repeatable and succeeded < command.due:
                if self.retries[name].may_start and self._is_current():
                    origin = f"retained {command.id}"
                    self.retries[name].delivery = self._local.start(
                        handler, args, origin, command.due
                    )
            elif not newest.refusal:
                problems.set(subject, f"{command.id} has not succeeded here: send it again")

    def _is_current(self) -> bool:
        """One may have left the inbox because it was cancelled or replaced since the last read."""
        heads = self._store.scan(topics.RETAINED, most_bytes=0)
        return {(it.key, it.version) for it in heads} == self._judged.keys()

    def waiting_for(self) -> list[str]:
        return [
            self._membership.problems.explain(f"retained {name}")
            for name, wanted in self._newest.items()
            if self._journal.applied(name)[1] < wanted.command.due
        ]
