"""The fleet as one token may see and steer it. The API and the dashboard both use this."""

from contextlib import suppress

from msgspec.structs import replace

from distrib.connector.tokens import Token
from distrib.errors import NotFoundError
from distrib.fleet.client import Fleet
from distrib.fleet.control.rollouts import Rollout
from distrib.fleet.send.cancelling import cancel
from distrib.fleet.watch.broadcast import Broadcast
from distrib.fleet.watch.history import Filters, HistoryPage, read_history
from distrib.fleet.watch.nodes import Node
from distrib.fleet.watch.retained import RetainedCommand


class Access:
    def __init__(self, fleet: Fleet, name: str, token: Token) -> None:
        self.fleet, self.name, self.token = fleet, name, token
        self.sender = f"token:{name}"

    def own_key(self, key: str) -> str:
        """Token names hold no slash, so two tokens can never share an idempotency key."""
        return f"{self.sender}/{key}"

    def find(self, command_id: str) -> Broadcast:
        """It does not tell whether a command that the token may not see exists."""
        with suppress(NotFoundError):
            if self.token.sees((found := self.fleet.find(command_id)).command):
                return found
        raise NotFoundError(f"this token sees no broadcast of the id {command_id!r:.60}")

    def steerable(self, command_id: str) -> Broadcast:
        found = self.find(command_id)
        self.token.check_handler(found.command)
        return found

    def retry(self, command_id: str, interrupted: bool, once: bool = False) -> Broadcast:
        found = self.steerable(command_id)
        return self.fleet.retry(found.id, interrupted=interrupted, once=once, sender=self.sender)

    def pause(self, command_id: str) -> Broadcast:
        (found := self.steerable(command_id)).pause(self.sender)
        return found

    def resume(self, command_id: str) -> Broadcast:
        (found := self.steerable(command_id)).resume(self.sender)
        return found

    def resume_from(self, command_id: str, version: int) -> bool:
        """False, and nothing is done, unless the rollout's progress still has this version."""
        found, store = self.steerable(command_id), self.fleet.store
        if not (rollout := Rollout(store, found.record)).resume_from(version):
            return False
        store.audit.note(found.record.command, "resumed", self.sender)
        rollout.advance()
        return True

    def cancel(self, command_id: str, kill: bool) -> Broadcast:
        """It does not wait for a kill, which would hold one of the few threads."""
        found = self.steerable(command_id)
        cancel(self.fleet.store, found.id, kill, self.sender, dying=0)
        return found

    def history(self, filters: Filters, limit: int, patience: float) -> HistoryPage:
        self.token.check_fleet()
        if not (self.token.audit or self.token.handlers):
            return HistoryPage([], None)
        return read_history(
            self.fleet.store, replace(filters, allows=self.token.sees), limit, patience
        )

    def retained(self) -> list[RetainedCommand]:
        self.token.check_fleet()
        return [it for it in self.fleet.retained() if self.token.sees(it.command)]

    def visible(self, nodes: list[Node]) -> list[Node]:
        for node in nodes:
            if node.running:
                node.running = [it for it in node.running if self.token.sees(it.command)]
            if not self.token.audit:  # that a node is behind is no secret, but the arguments are
                node.last = {name: it for name, it in node.last.items() if self.token.sees(name)}
                node.behind = {
                    name: why if self.token.sees(name) else "this token may not see why"
                    for name, why in node.behind.items()
                }
        return nodes
