"""This node's registration, and the heartbeats that keep it."""

import secrets

import msgspec

from distrib import __version__
from distrib.daemon.policy import Policy
from distrib.durations import micros
from distrib.fleet import instances, topics
from distrib.fleet.instances import Registration
from distrib.registry.sql.store import Fence, SqlStore
from distrib.registry.store import Draft


class Membership:
    def __init__(self, store: SqlStore, policy: Policy) -> None:
        self._store = store
        self.policy = policy
        self.id = policy.config.instance_id
        #: Tells this process from every other that has had, or takes, the same id.
        self.incarnation = secrets.token_hex(12)
        self.problems: dict[str, str] = {}
        self._registered: Registration | None = None

    @property
    def fence(self) -> Fence:
        return Fence(topics.INSTANCES, self.id, self.incarnation)

    @property
    def inbox(self) -> str:
        return topics.inbox(self.id)

    @property
    def labels(self) -> dict[str, str]:
        return self.policy.config.instance.labels

    def beat(self, leaving: bool = False) -> None:
        ttl = micros(self.policy.config.instance.ttl)
        registration = self._describe(leaving)
        if registration == self._registered and self._store.touch(self.fence, ttl):
            return
        body = msgspec.json.encode(registration)
        expires = self._store.now() + ttl
        self._store.put(
            [Draft([topics.INSTANCES], self.id, body, expires_at=expires, owner=self.incarnation)]
        )
        self._registered = registration

    def _describe(self, leaving: bool) -> Registration:
        policy = self.policy
        return Registration(
            v=instances.FORMAT,
            heartbeat=policy.config.instance.heartbeat,
            labels=self.labels,
            handlers=sorted(policy.handlers),
            version=__version__,
            keys=sorted({key for keys in policy.keys.values() for key in keys.fingerprints}),
            left=leaving,
            problems=[f"{subject}: {problem}" for subject, problem in self.problems.items()],
        )
