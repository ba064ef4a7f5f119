"""What has been sent and run, newest first."""

import heapq
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from distrib.common import limits
from distrib.common.durations import micros
from distrib.errors import UsageError
from distrib.fleet.control.facts import gather_facts, gather_logged, gather_some
from distrib.fleet.model.commands import CLEAR_CACHE
from distrib.fleet.model.instances import moment
from distrib.fleet.model.purge_log import Readers
from distrib.fleet.model.records import Record, Verb
from distrib.fleet.model.reports import build_report, result_of
from distrib.fleet.model.results import Result
from distrib.fleet.model.scopes import Scope
from distrib.fleet.model.selector import Selector
from distrib.fleet.model.totals import FAILURES
from distrib.fleet.store import FleetStore
from distrib.fleet.store.broadcasts import RecordPage
from distrib.registry.messages.keys import first_key_at

PURGES_SHOWN = 5
_BAD = {*FAILURES, "skipped"}

#: An id without a record says how far the search has come.
_Found = Iterator[tuple[str, Record | None]]


class Deed(Struct):
    action: Verb
    by: str
    at: datetime
    #: The id of the retry.
    retry: str | None


class Entry(Struct):
    id: str
    command: str
    #: Large ones are cut, and end in `…`. For a purge: its first `tags` and `urls`.
    args: dict[str, Any]
    #: A user, or the source of a run that a node gave itself, such as `on_join` or `schedule`.
    sender: str
    sent: datetime
    queue: str | None
    #: How many results have each status.
    statuses: dict[str, int]
    #: That of the node that was asked for, or of the only target.
    result: Result | None
    selector: Selector
    #: The fingerprint of the key that has signed it.
    key: str | None
    is_purge: bool
    retry_of: str | None
    #: The cron line, for a schedule's run.
    schedule: str | None
    #: Who has paused, resumed, cancelled or retried it.
    actions: list[Deed]
    #: Why a purge has cleared everything, if it has.
    widened: str | None = None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"result": self.result and self.result.as_dict()}


class Filters(Struct):
    node: str | None = None
    command: str | None = None
    sender: str | None = None
    #: Seconds before now.
    since: float | None = None
    failed: bool = False
    #: Only ids below this one.
    before: str | None = None
    #: Which commands the reader may see.
    allows: Callable[[str], bool] = lambda command: True
    #: Quicker. Results lack their nodes' states, and with `node` the others need not be counted.
    brief: bool = False

    def __post_init__(self) -> None:
        # As a form sends its empty fields.
        self.command, self.sender, self.before = (
            it or None for it in (self.command, self.sender, self.before)
        )

    @property
    def limits_purges(self) -> bool:
        """A flood of purges must not hide everything else, so only the newest are listed."""
        return not (self.command or self.sender or self.failed)

    def has_sender(self, sender: str) -> bool:
        """`ops` also stands for the token of that name, and for that user on any host."""
        names = sender, sender.removeprefix("token:"), sender.partition("@")[0]
        return self.sender is None or self.sender in names


class HistoryPage(NamedTuple):
    entries: list[Entry]
    #: The `before` with which to go on. None if nothing older matches.
    older: str | None


def read_history(
    store: FleetStore, filters: Filters, limit: int, patience: float = math.inf
) -> HistoryPage:
    """After `patience` seconds it returns what it has found so far."""
    if not isinstance(limit, int) or not 0 < limit < 2**31:
        raise UsageError("limit must be a whole number from 1 up")
    for text in filters.node, filters.command, filters.sender, filters.before:
        limits.check_name("filter", text or "none", limits.KEY_BYTES)
    since = 0 if filters.since is None else store.now() - micros(filters.since)
    entries, deadline = list[Entry](), time.monotonic() + patience
    readers = cache(store.log.readers)  # one reading of the registrations serves all purges
    for command_id, record in _candidates(store, filters):
        if command_id < first_key_at(since):
            break
        if record and record.command.sent >= since:
            entries += filter(None, [_entry(store, record, filters, readers)])
        if len(entries) == limit or (not record and time.monotonic() > deadline):
            return HistoryPage(entries, command_id)
    return HistoryPage(entries, None)


def _candidates(store: FleetStore, filters: Filters) -> _Found:
    found = _search(store, filters)
    if filters.command != "purge":
        return found
    # A purge is a `clearCache` with a scope. The dashboard calls it "purge", so people search for
    # that word, which may also be the name of a handler.
    clears = _search(store, replace(filters, command=CLEAR_CACHE))
    return _merge(found, ((key, it if it and it.command.scope else None) for key, it in clears))


def _merge(*searches: _Found) -> _Found:
    """Newest first. A record comes before a bare mention of its id, at which a page may end."""
    return heapq.merge(*searches, key=lambda it: (it[0], it[1] is not None), reverse=True)


def _search(store: FleetStore, filters: Filters) -> _Found:
    if filters.failed:
        return _matching(store, filters, _failure_pages(store, filters.before))

    def search(handler: str | None, purges: bool) -> _Found:
        pages = store.broadcasts.search(filters.before, purges, handler, filters.sender or "")
        return _matching(store, filters, pages)

    def logged(before: str | None) -> _Found:
        return _matching(store, filters, store.broadcasts.logged(before))

    if filters.command in (None, CLEAR_CACHE):
        purges = _merge(search(None, True), logged(filters.before))
    else:  # a run of `purges.after` has a scope, and so is stored with the purges
        purges = search(filters.command, True)
    if filters.limits_purges:
        stored = _matching(store, filters, store.broadcasts.search(None, True))
        newest = _merge(stored, logged(None))
        shown = islice((it for it in newest if it[1]), PURGES_SHOWN)
        purges = (it for it in shown if not filters.before or it[0] < filters.before)
        if filters.node:
            pages = _pages_of_node(store, filters.node, filters.before)
            return _merge(_matching(store, filters, pages), purges)
    return _merge(search(filters.command, False), purges)


def _pages_of_node(store: FleetStore, node: str, before: str | None) -> Iterator[RecordPage]:
    """Found by its results and by what it has yet to answer, however much went to other nodes."""
    unanswered = {
        *store.rollouts.unfinished(),
        *(it.key for it in store.messages.inbox(node, bodies=False)),
        *(it.key for _, it in store.messages.claimed(tasks=True)),
    }
    size = 16
    while before != "":
        ids = store.results.newest_of(node, before, size)
        floor = ids[-1] if len(ids) == size else ""
        ids += (it for it in unanswered if it >= floor and (not before or it < before))
        yield RecordPage(store.broadcasts.among(sorted(set(ids), reverse=True)), floor)
        before, size = floor, min(4 * size, 1000)


def _failure_pages(store: FleetStore, before: str | None) -> Iterator[RecordPage]:
    for ids in filter(None, store.ledger.may_have_failed(before)):
        known = store.ledger.failed_among(ids)
        tallies = store.results.tallies([it for it in ids if it not in known])
        failed = known | {key for key, it in tallies.items() if it.ok < it.answered}
        found = (store.broadcasts.find(it) for it in ids if it in failed)
        yield RecordPage(filter(None, found), ids[-1])


def _matching(store: FleetStore, filters: Filters, pages: Iterator[RecordPage]) -> _Found:
    node = filters.node
    claimed = store.messages.claimed(tasks=True) if node else []
    running = {it.key for _, it in claimed if store.instances.name_of(it.owner or "") == node}
    for records, reached in pages:
        ran = set[str]()
        if node:
            records = list(records)
            tasks = [it.command.id for it in records if it.command.is_task]
            ran = running | store.results.answered_by(node, tasks)
        for record in records:
            command = record.command
            if (
                filters.allows(command.handler)
                and filters.command in (None, command.handler)
                and filters.has_sender(command.sender)
                and (not node or record.entry or node in record.targets or command.id in ran)
            ):
                yield command.id, record
        yield reached, None


def _entry(
    store: FleetStore, record: Record, filters: Filters, readers: Callable[[], Readers]
) -> Entry | None:
    node = filters.node
    if (
        not record.entry
        and len(record.targets) > 1
        and (quick := _summarised(store, record, filters))
    ):
        statuses = [quick.result.status] if quick.result else quick.statuses
        return quick if not filters.failed or not _BAD.isdisjoint(statuses) else None
    if record.entry:
        facts = gather_logged(store, readers().addressing(record), readers())
        results = {it: result_of(it, facts) for it in facts.record.targets}
    else:
        results = _results(store, record, node, filters.brief)
    if node and node not in results:
        return None
    judged = [results[node]] if node else results.values()
    if filters.failed and _BAD.isdisjoint(it.status for it in judged):
        return None
    only = next(iter(results.values())) if len(results) == 1 else None
    return describe(store, record, results, results.get(node) if node else only)


def _summarised(store: FleetStore, record: Record, filters: Filters) -> Entry | None:
    """An entry that needs no reading of every target's result, if there can be one."""
    command_id, node = record.command.id, filters.node
    statuses = store.results.summary(command_id) or {}
    if sum(statuses.values()) != len(record.targets):  # a rollout may have gained a wave since
        statuses = {}
        if not (filters.brief and node) or (record.plan and store.rollouts.get(command_id)):
            return None
    result = result_of(node, gather_some(store, record, [node])) if node else None
    return replace(describe(store, record, {}, result), statuses=statuses)


def describe(
    store: FleetStore, record: Record, results: dict[str, Result], result: Result | None = None
) -> Entry:
    command, acts = record.command, store.audit.acts(record.command.id)
    return Entry(
        command.id,
        command.handler,
        _as_args(command.scope) if command.scope else command.args,
        command.sender,
        moment(command.sent),
        command.queue or None,
        dict(Counter(it.status for it in results.values())),
        result,
        command.selector,
        record.signed_by,
        command.scope is not None,
        command.retry_of or None,
        record.schedule or None,
        [Deed(it.verb, it.by, moment(it.at), it.retry) for it in acts],
        record.widened or None,
    )


def _as_args(scope: Scope) -> dict[str, Any]:
    return {name: list(it) for name, it in (("tags", scope.tags), ("urls", scope.urls)) if it}


def _results(store: FleetStore, record: Record, node: str | None, brief: bool) -> dict[str, Result]:
    """With several targets, the outputs of ok results are not read, except for `node`'s."""
    command_id, targets = record.command.id, record.targets
    if brief and record.command.is_task:
        facts = gather_some(store, record, record.addressees, whole=True, with_nodes=False)
        for message in facts.messages.values():
            facts.worker = store.instances.name_of(message.owner or "")
        return build_report(facts).results
    if len(targets) <= 1 or (record.plan and store.rollouts.get(command_id)):
        return build_report(gather_facts(store, record)).results
    succeeded = set(store.results.succeeded(command_id)) - {node}
    others = [target for target in targets if target not in succeeded]
    facts = gather_some(store, record, others, with_nodes=not brief)
    return dict.fromkeys(targets, Result("", "ok")) | {it: result_of(it, facts) for it in others}
