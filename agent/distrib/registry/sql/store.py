"""A register in a SQL database, with the extra operations that a fleet needs."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from msgspec.structs import replace

from distrib import limits
from distrib.config import Config
from distrib.registry.sql import queries
from distrib.registry.sql.address import Address
from distrib.registry.sql.database import Database
from distrib.registry.sql.link import DuplicateKeyError, Link, Params, Query, Reply, Step
from distrib.registry.sql.wakeups import Wake, Wakeups
from distrib.registry.store import FOREVER, Draft, Listener, Message, Store

_LAST = "\U0010ffff"
_NO_WAKE = Wake(())
_CLOCK_TRUSTED_NS = 1_000_000_000


class Fence(NamedTuple):
    """Lets a write through only while the message at this topic and key has this owner."""

    fence_topic: str
    fence_key: str
    fence_owner: str


class SqlStore(Store):
    def __init__(self, database: Database, wakeups: Wakeups, name: str) -> None:
        self.database = database
        self.wakeups = wakeups
        self.name = limits.check_name("register name", name, limits.REGISTER_BYTES)
        self._clock: tuple[int, int] | None = None

    @classmethod
    def from_config(cls, config: Config, timeout: float = 30) -> Self:
        database = Database(Address(config.url, config.folder), timeout)
        return cls(database, Wakeups(database, config.register.wakeup), config.register.name)

    def close(self) -> None:
        self.database.close()

    def now(self) -> int:
        """Carried forward for up to a second from the last time that the database told it."""
        if not self._clock or time.monotonic_ns() - self._clock[1] > _CLOCK_TRUSTED_NS:
            self._clock = int(self._one(queries.clock).rows[0][0]), time.monotonic_ns()
        told, at = self._clock
        return told + (time.monotonic_ns() - at) // 1000

    def put(self, drafts: Sequence[Draft], wake: Wake | None = None) -> None:
        self._write(wake or Wake([topic for it in drafts for topic in it.topics]), drafts)

    def put_new(
        self,
        new: Sequence[Draft],
        replacing: Sequence[Draft] = (),
        wake: Wake = _NO_WAKE,
        seen: Message | None = None,
    ) -> bool:
        """Store all, or nothing if a message exists where one of the `new` would go."""
        try:
            return self._write(wake, replacing, new, seen)
        except DuplicateKeyError:
            return False

    def put_if_unchanged(
        self, seen: Message, drafts: Sequence[Draft], wake: Wake = _NO_WAKE
    ) -> bool:
        """Store all, or nothing if `seen` has changed since it was read."""
        return self._write(wake, drafts, seen=seen)

    def _write(
        self,
        wake: Wake,
        replacing: Sequence[Draft] = (),
        new: Sequence[Draft] = (),
        seen: Message | None = None,
    ) -> bool:
        now = self.now()

        def transaction(link: Link) -> bool:
            if seen is not None:
                params = self._at(seen, None) | {"new_version": _version()}
                if not link.begin(Step(link.compile(queries.lock), params)).changed:
                    link.run([])
                    return False
            steps = [
                link.put_step(self.name, [(it, _columns(it, now)) for it in drafts], replace)
                for drafts, replace in ((new, False), (replacing, True))
                if any(draft.topics for draft in drafts)
            ]
            link.run([*steps, *self.wakeups.in_transaction(link, self.name, wake)])
            return True

        if written := self.database.use(transaction):
            self.wakeups.after_commit(self.name, wake)
        return written

    def read(
        self, topic: str, *, key: str | None = None, after: str = "", limit: int = 100
    ) -> list[Message]:
        return self._select(topic, True, key, after, limit, limits.BODY_BYTES)

    def scan(
        self,
        topic: str,
        *,
        after: str | None = None,
        limit: int = FOREVER,
        most_bytes: int = limits.BODY_BYTES,
        newest: bool = False,
    ) -> list[Message]:
        """Like `read`, with the messages that are delayed, claimed or expired as well."""
        start = after or (_LAST if newest else "")
        return self._select(topic, False, None, start, limit, most_bytes, newest)

    def get(self, topic: str, key: str, most_bytes: int = limits.BODY_BYTES) -> Message | None:
        """One message, whatever its state."""
        return next(iter(self._select(topic, False, key, "", 1, most_bytes)), None)

    def get_each(self, places: Sequence[tuple[str, str]], most_bytes: int) -> list[Message | None]:
        """The message at each topic and key."""
        rows = [
            {"in_register": self.name, "in_topic": topic, "at_key": key, "most_bytes": most_bytes}
            for topic, key in places
        ]
        replies = self._each(queries.select, (False, True, False), rows)
        return [
            next(iter(self._messages(topic, reply)), None)
            for (topic, _), reply in zip(places, replies, strict=True)
        ]

    def next_ready(self, topic: str) -> int | None:
        ((ready_at,),) = self._one(queries.next_ready, in_topic=topic).rows
        return None if ready_at is None else int(ready_at)

    def walk(
        self, topic: str, *, most_bytes: int, newest: bool = False, page: int = 100
    ) -> Iterator[Message]:
        """`scan`, a page at a time."""
        after = None
        while found := self.scan(
            topic, after=after, limit=page, most_bytes=most_bytes, newest=newest
        ):
            yield from found
            if len(found) < page:
                return
            after = found[-1].key

    def _select(
        self,
        topic: str,
        readable: bool,
        key: str | None,
        after: str,
        limit: int,
        most_bytes: int,
        newest: bool = False,
    ) -> list[Message]:
        params: Params = {"at_key": key, "after": after, "limit": limit, "most_bytes": most_bytes}
        variant = readable, key is not None, newest
        return self._messages(topic, self._one(queries.select, *variant, in_topic=topic, **params))

    def _messages(self, topic: str, reply: Reply) -> list[Message]:
        if reply.rows:
            self._clock = int(reply.rows[0][-1]), time.monotonic_ns()
        return [
            Message(
                topic,
                key.decode(errors="replace"),
                body,
                int(version),
                bool(int(kill)),
                int(ready),
                int(expires),
                int(touched),
                owner and owner.decode(errors="replace"),
                int(tries),
            )
            for key, body, version, kill, ready, expires, touched, owner, tries, _ in reply.rows
        ]

    def count(self, topic: str) -> int:
        return int(self._one(queries.count, in_topic=topic).rows[0][0])

    def count_below(self, parent: str) -> dict[str, int]:
        """How many messages each topic below `parent` holds."""
        rows = self._one(queries.count_by_topic, **_below(parent)).rows
        return {topic.decode(errors="replace"): int(count) for topic, count in rows}

    def claimed_below(self, parent: str, most_bytes: int) -> list[Message]:
        rows = self._one(queries.claimed, **_below(parent), most_bytes=most_bytes).rows
        return [
            self._messages(topic.decode(errors="replace"), Reply([row], 0))[0]
            for *row, topic in rows
        ]

    def topic_from_end(self, parent: str, skip: int) -> str | None:
        """The topic of the message that has `skip` others after it, below `parent`."""
        rows = self._one(queries.topic_from_end, **_below(parent), limit=1, skip=skip).rows
        return rows[0][0].decode(errors="replace") if rows else None

    def remove(self, messages: Sequence[Message]) -> list[Message]:
        replies = self._each(queries.remove, (), [self._at(it, it.owner) for it in messages])
        return [it for it, reply in zip(messages, replies, strict=True) if reply.changed]

    def remove_topics(self, topics: Sequence[str]) -> None:
        rows = [{"in_register": self.name, "in_topic": topic} for topic in topics]
        self._each(queries.remove_topic, (), rows)

    def prune(self, limit: int = 1000, spare: str = _LAST) -> int:
        """Topics below `spare` keep their expired messages."""
        rows = self._one(queries.expired, **_below(spare), limit=limit).rows
        due = [
            Message(topic.decode(errors="replace"), key.decode(errors="replace"), None, int(seen))
            for topic, key, seen in rows
        ]
        return len(self.remove(due))

    def touch(self, fence: Fence, ttl: int, body: bytes | None = None) -> bool:
        """Renew an owned message. One that is about to expire counts as expired, since a reader
        may see it so before this commits."""
        topic, key, owner = fence
        params: Params = {"in_topic": topic, "at_key": key, "holder": owner, "margin": ttl // 10}
        return bool(
            self._one(queries.touch, durable=False, ttl=ttl, new_body=body, **params).changed
        )

    def claim(
        self,
        message: Message,
        owner: str,
        hide_until: int,
        deadline: int = FOREVER,
        fence: Fence | None = None,
    ) -> Message | None:
        attempts = message.attempts + (message.owner != owner)
        claimed = replace(
            message, owner=owner, ready_at=hide_until, attempts=attempts, version=_version()
        )
        return claimed if self._change(message, owner, claimed, deadline, fence) else None

    def release(self, message: Message, ready_at: int, hint: bytes = b"") -> bool:
        released = replace(message, owner=None, ready_at=ready_at, version=_version())
        if changed := self._change(message, message.owner, released, FOREVER, None):
            self.wake([message.topic], hint)
        return changed

    def _change(
        self, old: Message, holder: str | None, new: Message, deadline: int, fence: Fence | None
    ) -> bool:
        params = self._at(old, holder) | {
            "new_owner": new.owner,
            "new_version": new.version,
            "new_attempts": new.attempts,
            "new_ready_at": new.ready_at,
            "deadline": deadline,
            **(fence._asdict() if fence else {}),
        }
        return bool(self._each(queries.claim, (fence is not None,), [params])[0].changed)

    def mark_kill(self, messages: Sequence[Message]) -> None:
        self._each(queries.mark_kill, (), [self._at(it, None) for it in messages])

    def settle(
        self,
        answers: Sequence[tuple[Message, Draft]],
        fence: Fence | None = None,
        durable: bool = True,
    ) -> list[bool]:
        """Replace each unchanged message with its result. A result that exists already stands."""
        rows = [
            self._at(message, message.owner)
            | (fence._asdict() if fence else {})
            | {
                "new_topic": result.topics[0],
                "new_key": result.key,
                "new_body": result.body,
                "new_expiry": result.expires_at,
            }
            for message, result in answers
        ]
        try:
            replies = self._each(queries.settle, (fence is not None,), rows, durable)
        except DuplicateKeyError:
            if len(answers) == 1:
                return [bool(self.remove([answers[0][0]]))]
            return [self.settle([answer], fence, durable)[0] for answer in answers]
        return [bool(reply.changed) for reply in replies]

    def wake(self, topics: Sequence[str], hint: bytes = b"") -> None:
        self._write(Wake(topics, hint))

    def listen(self, topics: Sequence[str], shared: bool = False) -> Listener | None:
        return self.wakeups.listen(self.name, topics, shared)

    def _at(self, message: Message, holder: str | None) -> Params:
        return {
            "in_register": self.name,
            "in_topic": message.topic,
            "at_key": message.key,
            "seen": message.version,
            "holder": holder,
        }

    def _one(self, query: Query, *variant: bool, durable: bool = True, **params: object) -> Reply:
        return self._each(query, variant, [{"in_register": self.name, **params}], durable)[0]

    def _each(
        self, query: Query, variant: tuple[bool, ...], rows: list[Params], durable: bool = True
    ) -> list[Reply]:
        def run(link: Link) -> list[Reply]:
            statement = link.compile(query, *variant)
            return link.run([Step(statement, params) for params in rows], durable)

        return self.database.use(run) if rows else []


def _columns(draft: Draft, now: int) -> Params:
    return {
        "key": draft.key,
        "version": _version(),
        "kill": int(draft.kill),
        "ready_at": draft.ready_at,
        "expires_at": draft.expires_at,
        "touched_at": now,
        "purge_at": None if draft.owner or draft.expires_at == FOREVER else draft.expires_at,
        "owner": draft.owner,
        "attempts": 0,
    }


def _version() -> int:
    return int.from_bytes(os.urandom(7))


def _below(parent: str) -> Params:
    return {"first": parent, "last": parent + _LAST}
