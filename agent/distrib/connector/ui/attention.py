"""What needs attention in a fleet, the worst first."""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import NamedTuple

from distrib.common import limits
from distrib.common.text import counted, grouped
from distrib.connector.access import Access
from distrib.connector.ui.troubles import TONES, Tone, Trouble, as_run, failure
from distrib.fleet.model.commands import CLEAR_CACHE
from distrib.fleet.model.instances import Instance
from distrib.fleet.model.totals import FAILURES
from distrib.fleet.watch.work import Queue


class Concern(NamedTuple):
    """Of the nodes that have the same troubles, or of something else that has a `title`."""

    troubles: tuple[Trouble, ...]
    nodes: list[str] = []
    title: str = ""
    address: str = ""

    @property
    def tone(self) -> Tone:
        return self.troubles[0].tone

    @property
    def key(self) -> str:
        """It stays the same while nodes come and go, so that a link to its nodes keeps working."""
        parts = self.title, self.address, [it.without_id for it in self.troubles]
        return sha256(repr(parts).encode()).hexdigest()[:12]


def find_concerns(
    access: Access, troubles: Mapping[str, list[Trouble]], queues: list[Queue]
) -> list[Concern]:
    groups = grouped((tuple(it.without_id for it in own), name) for name, own in troubles.items())
    found = [Concern(tuple(troubles[names[0]]), names) for names in groups.values()]
    found += [*_unserved(queues), *_rollouts(access)]
    return sorted(found, key=lambda it: (TONES.index(it.tone), -len(it.nodes)))


def unreported_failures(
    access: Access, nodes: Mapping[str, Instance], since: float
) -> Iterator[tuple[str, Trouble]]:
    """A node keeps only what it has run. What it has rejected or let expire is in the results.

    So is every failure of an agent of 0.1.0.
    """
    store, old = access.fleet.store, [name for name, it in nodes.items() if it.is_old]
    for total in store.ledger.totals().by_series.values():
        handler = total.series.command
        if total.is_failing and total.failed_at > since and limits.is_id(total.failed_id):
            results = store.results.never_started(total.failed_id)
            for name, result in (results | store.results.find(total.failed_id, old)).items():
                node = nodes.get(name)
                if not node or node.state == "left" or result.status not in FAILURES:
                    continue
                last = node.registration.last.get(handler)
                # A node makes up for a missed clear by itself.
                is_made_up = handler == CLEAR_CACHE and result.status == "expired"
                if not is_made_up and not (last and last.id >= total.failed_id):
                    yield name, failure(access.token, handler, as_run(total.failed_id, result))


def _unserved(queues: list[Queue]) -> Iterator[Concern]:
    for it in queues:
        if it.waiting and not it.workers:
            trouble = Trouble("bad", "No worker", f"{counted(it.waiting, 'task')} waiting")
            yield Concern((trouble,), title=f"Queue {it.name}", address=f"/queues/{it.name}")


def _rollouts(access: Access) -> Iterator[Concern]:
    store = access.fleet.store
    for command_id, progress in store.rollouts.unfinished().items():
        record = store.broadcasts.find(command_id)
        if not (progress and record and record.plan):
            continue
        place = f"wave {progress.released} of {len(record.plan.ends)}"
        trouble = Trouble("busy", "Rolling out", place)
        if progress.paused:
            trouble = Trouble("warn", "Paused", f"after {place}, until somebody resumes it")
        if access.token.sees(name := record.command.handler):
            yield Concern((trouble,), title=name, address=f"/activity/{command_id}")
        else:
            yield Concern((trouble,), title=name if access.token.monitor else "A command")
