"""Runs the `on_join` handlers that the journal says are owed, until each has succeeded."""

from collections import defaultdict

from distrib.daemon.delivery import Delivery
from distrib.daemon.journal import Journal
from distrib.daemon.local import LocalRuns, Retries
from distrib.daemon.membership import Membership


class Joining:
    def __init__(self, membership: Membership, journal: Journal, local: LocalRuns) -> None:
        self._membership = membership
        self._journal = journal
        self._local = local
        self.retries: dict[str, Retries] = defaultdict(Retries)

    def start_over(self) -> None:
        """A run that began before the node joined again does not count."""
        self.retries.clear()

    def retry_now(self) -> None:
        """A new config may have mended what failed. A run that is under way still counts."""
        for retries in self.retries.values():
            retries.retry_at = 0

    def make_up_for(self, delivery: Delivery) -> None:
        """Before its result is stored: after that, nothing would tell that it was missed."""
        handler = self._membership.policy.handlers.get(delivery.name)
        missed = delivery.result and delivery.result.status in ("expired", "interrupted")
        is_local = delivery.command and delivery.command.kind == "local"
        if not missed or is_local or delivery.queue or not handler or not handler.on_join:
            return
        if handler.repeatable or not delivery.message.owner:
            self._journal.owe([handler.name])
            self.retries.pop(handler.name, None)

    def advance(self, may_start: bool) -> None:
        me = self._membership
        for name in list(self._journal.memory.owed):
            handler, retries = me.policy.handlers.get(name), self.retries[name]
            result = retries.collect(self._local.inbox)
            if not handler or not handler.on_join or (result and result.status == "ok"):
                self._journal.memory.owed.remove(name)
                self._journal.save()
                del self.retries[name]
                me.problems.set(f"on_join {name}", None)
            elif result:
                me.problems.set(f"on_join {name}", result.error or result.status)
            elif may_start and retries.may_start:
                retries.delivery = self._local.start(handler, handler.bind({}), "on_join")

    def waiting_for(self) -> list[str]:
        problems = self._membership.problems
        return [problems.explain(f"on_join {name}") for name in self._journal.memory.owed]
