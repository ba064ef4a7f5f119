"""The leases of the duties that one agent does for the whole fleet."""

from distrib.fleet.store import topics
from distrib.fleet.store.section import Section
from distrib.registry.store import Draft, Message

HOUSEKEEPING, DRAINING, ALERTING, FORWARDING = "housekeeping", "draining", "alerting", "forwarding"


class LeaseStore(Section):
    """A lease is held by its `owner` until its `ready_at`."""

    def get(self, name: str) -> Message | None:
        return self._sql.get(topics.LEASES, name)

    def create(self, name: str) -> None:
        self._sql.put_new([Draft([topics.LEASES], name, b"null")])

    def hold(self, lease: Message, owner: str, until: int) -> Message | None:
        return self._sql.claim(lease, owner, until)

    def release(self, lease: Message) -> None:
        self._sql.release(lease, 0)

    def fleets(self) -> list[str]:
        """The names of the database's registers whose agents have drained the table of purges."""
        return self._sql.registers_with(topics.LEASES, DRAINING)
