"""Picks a command's targets, signs it once, and stores it for all of them in one transaction."""

import os
import time
from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile
from typing import Any

from distrib.common import limits
from distrib.common.users import this_user
from distrib.errors import NoTargetsError, RegisterError, SetupError, UsageError
from distrib.fleet.control.outages import Doubt
from distrib.fleet.control.releases import retire
from distrib.fleet.model.instances import Instance
from distrib.fleet.model.prepared import Prepared, Sender, prepare
from distrib.fleet.model.purge_log import ForLog, split_audience
from distrib.fleet.model.requests import Audience, Request, pick_audience
from distrib.fleet.model.selector import Selector
from distrib.fleet.model.signing import Signer
from distrib.fleet.send.ordering import SendTimes
from distrib.fleet.send.release_checks import check_release
from distrib.fleet.store import FleetStore
from distrib.fleet.store.retained import slot
from distrib.fleet.watch.broadcast import Broadcast

_TRIES = 20
#: A task has no targets, and one answer is awaited.
_ANY_WORKER = Audience([], live=1)


class Broadcaster:
    def __init__(self, store: FleetStore, signer: Signer | None, retention: float) -> None:
        self._store = store
        self._signer = signer
        self._retention = retention
        self._send_times = SendTimes(store)

    def send(
        self,
        request: Request,
        key: str | None,
        sender: str | None,
        within: Any = None,
        previewed: str | None = None,
    ) -> Broadcast:
        """`within` is an application's connection, for a task.

        With `previewed`, the digest of an audience, it goes to that audience or is not sent.
        """
        for _ in range(_TRIES):  # another sender may replace the same retained command meanwhile
            try:
                if key is not None and (earlier := self._sent_before(key, request.digest())):
                    earlier.was_sent_before = True
                    return earlier
                prepared, live = self._prepare(request, key, sender or this_user(), previewed)
            except RegisterError as error:
                raise type(error)(f"{error}. Nothing was sent") from None
            if sent := self._commit([prepared], live, within):
                if sent[0].id == prepared.record.command.id:
                    retire(self._store, prepared.replaced, prepared.record.command)
                return sent[0]
        raise RegisterError("other senders keep replacing this command. Nothing was sent")

    def send_many(
        self, tasks: Sequence[Request], key: str | None, sender: str | None, within: Any = None
    ) -> list[Broadcast]:
        """Tasks for one queue: all are stored, or none."""
        key = (
            os.urandom(9).hex()
            if key is None
            else limits.check_name("key", key, limits.KEY_BYTES - 12)
        )
        keys = [f"{key}/{number}" for number in range(len(tasks))]
        try:
            name = sender or this_user()
            batch = [self._prepare(it, own, name)[0] for it, own in zip(tasks, keys, strict=True)]
            if not batch:
                return []
            # The first stands for all, so that the key cannot be reused for a longer list.
            batch[0].digest = sha256("".join(it.digest for it in batch).encode()).hexdigest()
            if earlier := self._all_sent_before(batch):
                return earlier
        except RegisterError as error:
            raise type(error)(f"{error}. Nothing was sent") from None
        if not (sent := self._commit(batch, 1, within, key)):
            raise UsageError(f"the key {key!r} is taken: choose another")
        return sent

    def _prepare(
        self, request: Request, key: str | None, name: str, previewed: str | None = None
    ) -> tuple[Prepared, int]:
        """Also returns how many answers to wait for."""
        store = self._store
        # Read before the id is made, so that a retained command only ever gives way to a newer one.
        replaced = (
            store.retained.row(slot(request.handler, request.selector)) if request.retain else None
        )
        audience = _ANY_WORKER if request.queue else self._audience(request)
        if previewed is not None and previewed != audience.digest():
            raise NoTargetsError("the targets have changed since the preview. Nothing was sent")
        for_log = None
        if request.is_purge_of_all and any(it.registration.cursor for it in audience.targets):
            fleet_size, (audience, readers) = audience.fleet_size, split_audience(audience.targets)
            for_log = ForLog(readers, audience.live, fleet_size)
        sender, sent = (
            Sender(store.name, name, self._signer, self._retention),
            self._send_times.next(is_task=bool(request.queue)),
        )
        prepared = prepare(request, audience, sender, key, store.now(), sent)
        prepared.for_log = for_log
        if request.retain:
            check_release(store, request, audience.targets)
            prepared.replaced = None if audience.plan else replaced
        return prepared, audience.live

    def _audience(self, request: Request) -> Audience:
        instances = self._candidates(request.selector)
        # Waves and `expect` depend on who is live, so right after an outage they wait to learn it.
        if request.pace or request.expect:
            doubt, names = Doubt(self._store), [it.id for it in instances]
            while not any(it.state == "live" for it in instances) and doubt.holds(names):
                time.sleep(0.05)
                instances = self._candidates(request.selector)
        return pick_audience(request, instances)

    def _candidates(self, selector: Selector) -> list[Instance]:
        """At least the nodes that it matches. A few named nodes cost the same in any fleet."""
        # An exclusion is checked against the whole fleet, and so is an unknown name, for a hint.
        if selector.names_few and not selector.spares:
            found = self._store.instances.with_clones(selector.to)
            if selector.named <= {it.id for it in found if not it.is_gone}:
                return found
        return self._store.instances.all()

    def _commit(
        self, batch: list[Prepared], live: int, within: Any, key: str | None = None
    ) -> list[Broadcast]:
        """Returns whichever broadcasts have the batch's keys afterwards."""
        commit = self._store.broadcasts.commit
        sent = [Broadcast(self._store, it.record, live) for it in batch]
        if within is not None:
            commit(batch, within)
            self._store.purges.wake_on_commit(batch[0].record.command.queue, within)
            return sent
        try:
            stored = commit(batch)
        except SetupError as error:
            raise SetupError(f"{error}. Nothing was sent") from None
        except RegisterError:
            stored = None
        try:
            if stored is None:  # it may have committed; if so, its key refuses a second copy
                stored = commit(batch)
            return sent if stored else self._all_sent_before(batch)
        except RegisterError as error:  # even a refused login says nothing about the first try
            advice = f"retry with --key {key or batch[0].key}"
            raise RegisterError(f"{error}. It is unknown whether it was sent: {advice}") from None

    def _all_sent_before(self, batch: list[Prepared]) -> list[Broadcast]:
        found = (self._sent_before(it.key, it.digest) for it in batch)
        return [it for it in takewhile(bool, found) if it]

    def _sent_before(self, key: str, digest: str) -> Broadcast | None:
        if (receipt := self._store.broadcasts.receipt(key)) is None:
            return None
        if receipt.digest != digest:
            raise UsageError(
                f"the key {key!r} was used for a different command, {receipt.id}: choose another"
            )
        return Broadcast(self._store, self._store.broadcasts.get(receipt.id))
