"""Picks a command's targets, signs it once, and stores it for all of them in one transaction."""

import os
import pwd
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from distrib import limits
from distrib.durations import micros
from distrib.errors import NoTargetsError, NotFoundError, RegisterError, SetupError, UsageError
from distrib.fleet import commands, records, topics
from distrib.fleet.cancelling import withdraw
from distrib.fleet.commands import Command, Kind
from distrib.fleet.instances import Instance, read_instances
from distrib.fleet.records import Record
from distrib.fleet.retained import get_retained, open_retained, retained_key, seal_retained
from distrib.fleet.selector import Selector
from distrib.fleet.signing import Signer
from distrib.fleet.watching import Broadcast
from distrib.registry.bodies import encode_body
from distrib.registry.keys import make_key
from distrib.registry.sql.store import SqlStore
from distrib.registry.sql.wakeups import Wake
from distrib.registry.store import Draft
from distrib.text import did_you_mean

DEFAULT_TTL = 1440
_TRIES = 20


class Request(Struct, omit_defaults=True):
    """What a sender asks for. Two requests under one idempotency key must be equal."""

    handler: str
    args: dict[str, Any]
    selector: Selector = field(default_factory=Selector)
    ttl: float | None = None
    retain: bool = False
    expect: int = 1

    def __post_init__(self) -> None:
        limits.check_id("command name", self.handler)
        if not all(isinstance(name, str) for name in self.args):
            raise UsageError("the names of arguments must be text")
        encode_body(self.args, "the arguments")
        if self.ttl == 0:
            raise UsageError("a ttl of 0 would expire the command at once")
        if not isinstance(self.expect, int) or self.expect < 1:
            raise UsageError("expect must be a whole number from 1 up")

    def digest(self) -> str:
        try:
            return sha256(msgspec.json.encode(self, order="deterministic")).hexdigest()
        except (TypeError, UnicodeError) as error:
            raise UsageError(f"the command cannot be stored as JSON: {error}") from None


class _Receipt(Struct):
    id: str
    digest: str


class Broadcaster:
    def __init__(self, store: SqlStore, signer: Signer | None, retention: float) -> None:
        self._store = store
        self._signer = signer
        self._retention = retention

    def broadcast(self, request: Request, key: str | None, sender: str | None) -> Broadcast:
        for _ in range(_TRIES):
            if sent := self._try(request, key, sender):
                return sent
        raise RegisterError("other senders keep replacing this command. Nothing was sent")

    def _try(self, request: Request, key: str | None, sender: str | None) -> Broadcast | None:
        """None if another sender came between."""
        store, place = self._store, retained_key(request.handler, request.selector)
        try:
            if key is not None and (earlier := self._sent_before(key, request)):
                return earlier
            # Before the id is made, so that a retained command only ever gives way to a newer.
            replaced = get_retained(store, place) if request.retain else None
            instances = read_instances(store)
            targets, lost = pick_targets(instances, request.selector, request.expect)
            command = self._command(request, "broadcast", sender)
        except RegisterError as error:
            raise type(error)(f"{error}. Nothing was sent") from None
        record = Record(records.FORMAT, command, [it.id for it in targets], lost, key)
        body, drafts = self._package(record)
        inboxes = [topics.inbox(target) for target in record.targets]
        drafts.append(Draft(inboxes, command.id, body, command.not_before, command.keep_until))
        everyone = 2 * len(targets) > sum(not it.lapsed for it in instances)
        # Only a ping may ride in a wake-up: nothing is lost if it runs without being read.
        hint = body if request.handler == "ping" else b""
        wake = Wake([topics.COMMANDS] if everyone else inboxes, hint)
        replacing: list[Draft] = []
        if request.retain:
            retained = Draft([topics.RETAINED], place, seal_retained(command, self._signer))
            (replacing if replaced else drafts).append(retained)
        live = sum(it.state == "live" for it in targets)
        sent = self._commit(
            request,
            Broadcast(store, record, live),
            lambda receipt: store.put_new([receipt, *drafts], replacing, wake, replaced),
        )
        if sent and sent.id == command.id and (old := open_retained(replaced)):
            with suppress(RegisterError, NotFoundError):  # at worst they run both, in order
                behind = records.read_record(store, old[1].id).targets
                withdraw(store, old[1], behind, "cancelled", f"replaced by {command.id}")
        return sent

    def _command(self, request: Request, kind: Kind, sender: str | None) -> Command:
        now = self._store.now()
        expires = now + micros(request.ttl or DEFAULT_TTL)
        return Command(
            register=self._store.name,
            id=make_key(now),
            kind=kind,
            handler=request.handler,
            args=request.args,
            selector=request.selector,
            sender=sender or _this_user(os.geteuid()),
            sent=now,
            expires=expires,
            keep_until=expires + micros(self._retention),
            retain=request.retain,
        )

    def _package(self, record: Record) -> tuple[bytes, list[Draft]]:
        """The body for each target, and the messages that are stored once."""
        command = record.command
        sealed = commands.seal(command, self._signer)
        if len(sealed) <= commands.INLINE_BYTES:
            return sealed, [record.draft()]
        return commands.REFERENCE, [
            replace(record, command=replace(command, args={})).draft(),
            Draft([topics.PAYLOADS], command.id, sealed, expires_at=command.keep_until),
        ]

    def _commit(
        self, request: Request, broadcast: Broadcast, put: Callable[[Draft], bool]
    ) -> Broadcast | None:
        """`put` stores it with a receipt. Returns whichever broadcast has the receipt's key."""
        command = broadcast.record.command
        key = broadcast.record.key or command.id
        body = msgspec.json.encode(_Receipt(command.id, request.digest()))
        receipt = Draft([topics.KEYS], key, body, expires_at=command.keep_until)
        try:
            try:
                stored = put(receipt)
            except SetupError:
                raise
            except RegisterError:
                # It may have committed. The receipt makes another try safe, and tells which.
                stored = put(receipt)
            return broadcast if stored else self._sent_before(key, request)
        except SetupError as error:
            raise SetupError(f"{error}. Nothing was sent") from None
        except RegisterError as error:
            raise RegisterError(
                f"{error}. It is unknown whether it was sent: retry with --key {key}"
            ) from None

    def _sent_before(self, key: str, request: Request) -> Broadcast | None:
        message = self._store.get(topics.KEYS, limits.check_name("key", key, limits.KEY_BYTES))
        if message is None:
            return None
        try:
            receipt = msgspec.json.decode(message.body or b"", type=_Receipt)
        except msgspec.DecodeError:
            raise UsageError(f"the key {key!r} is taken: choose another") from None
        if receipt.digest != request.digest():
            raise UsageError(
                f"the key {key!r} was used for a different command, {receipt.id}: choose another"
            )
        return Broadcast(self._store, records.read_record(self._store, receipt.id))


def pick_targets(
    instances: list[Instance], selector: Selector, expect: int
) -> tuple[list[Instance], list[str]]:
    """The targets, and the ids of the lost nodes that would have been."""
    matches = selector.matcher()
    matching = [it for it in instances if matches(it.id, it.registration)]
    targets = [it for it in matching if not it.lapsed]
    lost = [it.id for it in matching if it.state == "lost"]
    registered = {it.id for it in instances if not it.lapsed}
    if not registered and not lost:
        raise NoTargetsError("no node is registered: start `distrib agent`. Nothing was sent")
    if unknown := selector.named - registered:
        name = min(unknown)
        hint = " (it is lost)" if name in lost else did_you_mean(name, registered).rstrip("?")
        raise NoTargetsError(f"no node is registered as {name}{hint}. Nothing was sent")
    if not targets:
        hint = f" but the lost {', '.join(lost[:10])}" if lost else ""
        raise NoTargetsError(f"no node matches{hint}: see `distrib nodes`. Nothing was sent")
    if (present := sum(it.state != "left" for it in targets)) < expect > 1:
        raise NoTargetsError(f"expected {expect} nodes, and found {present}. Nothing was sent")
    if len(targets) > limits.TARGETS:
        raise UsageError(f"{len(targets):,} targets are over the limit of {limits.TARGETS:,}")
    return targets, lost


@cache
def _this_user(uid: int) -> str:
    try:
        name = os.environ.get("SUDO_USER") or pwd.getpwuid(uid).pw_name
    except KeyError:
        name = str(uid)
    return f"{name}@{socket.gethostname()}"
