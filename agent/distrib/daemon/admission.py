"""The node decides what may run. Anybody who can write to the database wrote what this reads."""

from distrib.daemon.delivery import Delivery
from distrib.daemon.journal import Journal
from distrib.daemon.membership import Membership
from distrib.errors import UsageError
from distrib.fleet import commands, topics
from distrib.fleet.commands import Command, Envelope, Kind
from distrib.fleet.results import Result, Status
from distrib.registry.sql.store import SqlStore
from distrib.text import printable

_CRASHED = "the agent stopped while it ran, so its outcome is unknown"


class Admission:
    def __init__(self, store: SqlStore, membership: Membership, journal: Journal) -> None:
        self._store = store
        self._membership = membership
        self._journal = journal

    def admit(self, delivery: Delivery, kind: Kind) -> None:
        """Gives it a handler if it may run, and a result if it may not."""
        try:
            envelope = self._open(delivery)
            delivery.result = self._earlier_result(delivery)
            if delivery.result is None:
                self._authorise(delivery, envelope, kind)
                delivery.result = self._after_crash(delivery)
        except UsageError as refusal:
            # What an earlier agent had claimed may have run, whatever the config says now.
            status: Status = "interrupted" if delivery.message.owner else "rejected"
            delivery.result = Result(self._membership.id, status, error=printable(str(refusal)))

    def _open(self, delivery: Delivery) -> Envelope | None:
        message = delivery.message
        body = message.body
        if body is None and (whole := self._store.get(message.topic, message.key)):
            body = whole.body
        content = commands.unseal(body)
        if isinstance(content, str):
            delivery.name = content[:200]
            return None
        envelope, delivery.command = commands.fetch_command(self._store, message.key, content)
        delivery.name = delivery.command.handler[:200]
        return envelope

    def _earlier_result(self, delivery: Delivery) -> Result | None:
        # A bare name can be sent again under the same key, and is then a new command.
        if delivery.command is None and not delivery.message.owner:
            return None
        run = self._journal.find(delivery.name, delivery.id)
        if run is None:
            return None
        return run.result or Result(self._membership.id, "interrupted", error=_CRASHED)

    def _authorise(self, delivery: Delivery, envelope: Envelope | None, kind: Kind) -> None:
        policy, command = self._membership.policy, delivery.command
        handler = policy.handlers.get(delivery.name)
        if handler is None:
            raise UsageError(policy.handlers.explain_missing(delivery.name))
        if command:
            self._check_address(command, delivery.id, kind)
        if handler.signed or (command and command.args):
            if not envelope or not command:
                raise UsageError("it needs a signature: send it with `distrib broadcast`")
            keys = policy.keys[handler.name]
            if refusal := keys.refusal(bytes(envelope.command), envelope.key, envelope.signature):
                raise UsageError(refusal)
            delivery.signed = True
            self._check_not_forgotten(delivery, command)
        delivery.args = handler.bind(command.args if command else {})
        delivery.handler = handler

    def _check_address(self, command: Command, key: str, kind: Kind) -> None:
        me = self._membership
        if command.register != self._store.name:
            raise UsageError("it was made for another register")
        if command.id != key or command.kind != kind:
            raise UsageError("it was not sent this way: it is a copy of another message")
        if not command.selector.selects(me.id, me):
            raise UsageError("its selector does not match this node")

    def _check_not_forgotten(self, delivery: Delivery, command: Command) -> None:
        memory = self._journal.memory
        if delivery.due <= memory.forgotten.get(delivery.name, 0):
            raise UsageError("it is older than this node's journal goes back: send it again")
        answered = topics.results(command.id), self._membership.id
        if command.sent < memory.born and self._store.get(*answered, most_bytes=0):
            raise UsageError("this node has answered it before")

    def _after_crash(self, delivery: Delivery) -> Result | None:
        message, handler = delivery.message, delivery.handler
        assert handler
        if message.owner in (None, self._membership.incarnation):
            return None
        # The limit keeps a handler that takes the agent down from doing so for ever.
        if handler.repeatable and message.attempts < handler.attempts and not message.kill:
            return None
        return Result(self._membership.id, "interrupted", error=_CRASHED)
