"""This node's registration: how it joins, keeps its id or yields it, and heartbeats."""

import secrets
import socket

import msgspec

from distrib import __version__, limits
from distrib.daemon.journal import Journal
from distrib.daemon.policy import Policy
from distrib.daemon.problems import Problems
from distrib.durations import micros
from distrib.fleet import instances, topics
from distrib.fleet.instances import Instance, Registration, read_instance
from distrib.logs import Logger
from distrib.machine import boot_token
from distrib.registry.sql.store import Fence, SqlStore
from distrib.registry.store import Draft


class Membership:
    def __init__(self, store: SqlStore, policy: Policy, journal: Journal, log: Logger) -> None:
        self._store = store
        self._journal = journal
        self._log = log
        self.policy = policy
        self._own_id = policy.config.instance_id
        self._boot = boot_token(policy.config.state_folder)
        self.id = journal.memory.alias or self._own_id
        #: Tells this process from every other that has had, or takes, the same id.
        self.incarnation = instances.new_incarnation(self._own_id)
        self.problems = Problems(log)
        #: The handlers that have a retained command for this node.
        self.retained: list[str] = []
        self.has_registered = False
        #: Until the register has confirmed it: a join whose answer is lost is made again.
        self._is_joining = False
        self._body = b""

    @property
    def fence(self) -> Fence:
        return Fence(topics.INSTANCES, self.id, self.incarnation)

    @property
    def inbox(self) -> str:
        return topics.inbox(self.id)

    @property
    def labels(self) -> dict[str, str]:
        return self.policy.config.labels

    @property
    def bindings(self) -> list[str]:
        return self.policy.config.instance.bindings

    @property
    def lease(self) -> float:
        """For how many seconds a claim hides a task."""
        return (instances.MISSED_HEARTBEATS + 1) * max(self.policy.config.instance.heartbeat, 0.5)

    @property
    def clone_of(self) -> str | None:
        return None if self.id == self._own_id else self._own_id

    @property
    def _ttl(self) -> int:
        return micros(self.policy.config.instance.ttl)

    def renew(self, leaving: bool = False) -> bool:
        """False if the registration has lapsed, or is another agent's."""
        body = self._describe(leaving)
        if renewed := self._store.touch(
            self.fence, self._ttl, None if body == self._body else body
        ):
            self._body = body
        return renewed

    def beat(self) -> bool:
        """Returns whether the node has joined anew, and so may have missed commands."""
        if self.has_registered and not self._is_joining and self.renew():
            return False
        found = read_instance(self._store, self.id)
        if self.has_registered:
            self._yield_id(found)
        elif not self._is_joining and self._resume(found):
            self.has_registered = True
            return False
        self._is_joining = True
        self._join()
        self._is_joining = False
        return True

    def _yield_id(self, found: Instance | None) -> None:
        if found and found.message.owner != self.incarnation and found.state in ("live", "late"):
            taken, self.id = (
                self.id,
                f"{self._own_id[: limits.ID_LENGTH - 5]}-{secrets.token_hex(2)}",
            )
            problem = f"another machine has taken the id {taken}: give each its own instance.id"
            self._log.error("displaced", problem=problem, new_id=self.id)

    def _resume(self, found: Instance | None) -> bool:
        """A plain restart takes over its last registration, which never lapsed."""
        memory = self._journal.memory
        memory.born = memory.born or self._store.now()
        if found is None or found.lapsed:
            self.id = self._own_id
        if found is None:
            return False
        # Until the retained commands have been read, the new registration must keep their marks.
        self.retained = sorted(found.registration.applied)
        if found.registration.boot == self._boot and not memory.incarnation:
            for handler, (attempted, succeeded) in found.registration.applied.items():
                self._journal.note_applied(handler, attempted, succeeded)
        # Otherwise the journal may be a copy, of an agent that has run commands since.
        is_current = memory.stopped or memory.boot == self._boot
        if found.lapsed or found.message.owner != memory.incarnation or not is_current:
            return False
        self._record_start()
        return bool(self._store.claim(found.message, self.incarnation, 0)) and self.renew()

    def _join(self) -> None:
        """The debt is on the disk before the registration is stored, so a crash forgives none."""
        handlers = self.policy.handlers
        self._journal.owe(name for name, handler in handlers.items() if handler.on_join)
        self._record_start()
        body, expires = self._describe(False), self._store.now() + self._ttl
        self._store.put(
            [Draft([topics.INSTANCES], self.id, body, expires_at=expires, owner=self.incarnation)]
        )
        self._body, self.has_registered = body, True
        self._log.info("joined", id=self.id)

    def _record_start(self) -> None:
        memory = self._journal.memory
        memory.boot, memory.incarnation, memory.stopped = self._boot, self.incarnation, False
        memory.alias = self.id if self.clone_of else None
        self._journal.save()

    def record_stop(self) -> None:
        if self.has_registered:
            self._journal.memory.stopped = True
            self._journal.save()

    def _describe(self, leaving: bool) -> bytes:
        policy = self.policy
        registration = Registration(
            v=instances.FORMAT,
            heartbeat=policy.config.instance.heartbeat,
            labels=self.labels,
            bindings=self.bindings,
            queues=policy.config.instance.queues,
            handlers=sorted(policy.handlers),
            timeouts={it.name: it.timeout for it in policy.handlers.values() if it.timeout > 300},
            host=socket.gethostname(),
            version=__version__,
            config=policy.config.digest,
            keys=sorted({key for keys in policy.keys.values() for key in keys.fingerprints}),
            left=leaving,
            problems=self.problems.listed(),
            clone_of=self.clone_of,
            boot=self._boot,
            applied={name: self._journal.applied(name) for name in self.retained},
        )
        return msgspec.json.encode(registration)
