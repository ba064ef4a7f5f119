"""The operations that a fleet needs, beyond those of every store."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from msgspec.json import encode

from distrib.common import limits
from distrib.registry.messages.keys import LAST_TIME
from distrib.registry.sql.base import LAST, below
from distrib.registry.sql.claims import ClaimingStore, Fence
from distrib.registry.sql.connections.failures import DuplicateKeyError
from distrib.registry.sql.connections.link import Link, Params, Reply, Step
from distrib.registry.sql.purges import ReadRows
from distrib.registry.sql.statements import CHECKSUM_MASK, in_list
from distrib.registry.sql.wakeups import Wake
from distrib.registry.store import FOREVER, Draft, Message

_NO_WAKE = Wake(())
#: MariaDB turns a list of 1,000 values into a subquery, which it plans worse.
_LISTED = 512
SMALL_BYTES = 4096
_LARGE_AT_ONCE = 16


class Waiting(NamedTuple):
    messages: int
    #: When the one that has waited longest became ready.
    since: int


class Shift(NamedTuple):
    """For the messages that were last touched after `since`, and not `within` this time of now."""

    shift: int
    since: int
    within: int
    #: A shift forward leaves alone the lifetimes of messages whose bodies contain this.
    part: bytes


def checksum_term(version: int | None, kill: bool) -> int:
    return ((version or 0) & CHECKSUM_MASK) + kill + 1


class SqlStore(ClaimingStore):
    def put_new(
        self,
        new: Sequence[Draft],
        replacing: Sequence[Draft] = (),
        wake: Wake = _NO_WAKE,
        seen: Message | None = None,
        removed: Sequence[Message] = (),
        taken: ReadRows | None = None,
        durable: bool = True,
    ) -> bool:
        """Store all in one transaction, or nothing if a key of `new` is already taken."""
        try:
            return self._write(wake, replacing, new, seen, removed, taken, durable)
        except DuplicateKeyError:
            return False

    def put_if_unchanged(
        self,
        seen: Message,
        drafts: Sequence[Draft],
        wake: Wake = _NO_WAKE,
        removed: Sequence[Message] = (),
    ) -> bool:
        """Store all, or nothing if `seen` has changed since it was read."""
        return self._write(wake, drafts, seen=seen, removed=removed)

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
        start = after or (LAST if newest else "")
        return self._select(topic, False, None, start, limit, most_bytes, newest)

    def glance(self, topics: Sequence[str], limit: int, last: str) -> list[list[Message]]:
        """In one statement: `limit` messages of the first topic, the newest before the key `last`
        of the second, and all of any third. Each has only its key, version, kill flag and owner.

        Use it only to tell that nothing has changed. On a MySQL server whose default is READ
        UNCOMMITTED, it may show uncommitted rows unless another read came first on its connection.
        """
        params: Params = {f"topic{place}": it for place, it in enumerate(topics)}
        reply = self._one("glance", len(topics) > 2, limit=limit, last=last, one=1, **params)
        found: list[list[Message]] = [[] for _ in topics]
        for place, key, version, kill, owner in reply.rows:
            message = Message(topics[int(place)], key.decode(errors="replace"), None, int(version))
            message.kill, message.owner = bool(int(kill)), owner and owner.decode(errors="replace")
            found[int(place)].append(message)
        return found

    def ready(self, topic: str, after: str, limit: int, most_bytes: int) -> list[Message]:
        """`read`, with a limit on the bodies."""
        return self._select(topic, True, None, after, limit, most_bytes)

    def scan_gently(self, topic: str, most_bytes: int = limits.BODY_BYTES) -> Iterator[Message]:
        """All that `scan` finds, with only a few of the large bodies in memory at a time."""
        return self.completed(self.scan(topic, most_bytes=SMALL_BYTES), topic, most_bytes)

    def completed(
        self, found: list[Message], topic: str, most_bytes: int = limits.BODY_BYTES
    ) -> Iterator[Message]:
        """Yields `found`. Messages that came without a body are read again, a few at a time."""
        large = [it.key for it in found if it.body is None]
        wholes: dict[str, Message | None] = {}
        fetched = 0
        for message in found:
            if message.body is None and not wholes:
                keys = large[fetched : (fetched := fetched + _LARGE_AT_ONCE)]
                wholes = dict.fromkeys(keys)
                wholes |= {it.key: it for it in self.get_all([topic], keys, most_bytes)}
            if whole := wholes.pop(message.key, None) if message.body is None else message:
                yield whole

    def get(self, topic: str, key: str, most_bytes: int = limits.BODY_BYTES) -> Message | None:
        """One message, whatever its state."""
        return next(iter(self._select(topic, False, key, "", 1, most_bytes)), None)

    def get_all(self, topics: Sequence[str], keys: Sequence[str], most_bytes: int) -> list[Message]:
        """The messages that have one of the topics and one of the keys, in any order."""
        if not topics or not keys:
            return []
        if self.database.address.kind == "postgres":
            lists: Params = {"topics": encode(topics), "keys": encode(keys)}
            reply = self._one("select_listed", most_bytes=most_bytes, **lists)
            return self._with_topics(reply)
        found = []
        for some_topics, some_keys in product(_lists("topic", topics), _lists("key", keys)):
            sizes, lists = (len(some_topics), len(some_keys)), some_topics | some_keys
            reply = self._one("select_among", *sizes, most_bytes=most_bytes, **lists)
            found += self._with_topics(reply)
        return found

    def _with_topics(self, reply: Reply) -> list[Message]:
        """Messages from rows whose last column is the topic."""
        found = self._messages("", Reply([row[:-1] for row in reply.rows], 0, reply.asked_at))
        for message, row in zip(found, reply.rows, strict=True):
            message.topic = row[-1].decode(errors="replace")
        return found

    def scan_prefix(self, topic: str, prefix: str) -> list[Message]:
        """Like `scan`, of the keys that start with `prefix` and are longer, in any order."""
        params: Params = below(prefix) | {"in_topic": topic, "most_bytes": limits.BODY_BYTES}
        return self._messages(topic, self._one("select_between", **params))

    def scan_containing(
        self, topic: str, part: bytes, floor: str, before: str | None, limit: int, most_bytes: int
    ) -> list[Message]:
        """Newest first, from below the key `before` down to `floor`: those that hold `part`."""
        params: Params = {"first": floor, "last": before or LAST, "most_bytes": most_bytes}
        reply = self._one("select_containing", in_topic=topic, part=part, limit=limit, **params)
        return self._messages(topic, reply)

    def scan_unmarked(self, topic: str, mark: bytes, part: bytes) -> list[Message]:
        """The messages that hold `part`, and lack `mark` in their first 64 bytes. In any order."""
        params: Params = {"mark": mark, "part": part, "most_bytes": limits.BODY_BYTES}
        return self._messages(topic, self._one("select_unmarked", in_topic=topic, **params))

    def key_before(self, topic: str, before: str | None, skip: int) -> str:
        """The key that lies `skip` messages below `before`, or "" if there are fewer."""
        rows = self._one(
            "key_from_end", in_topic=topic, last=before or LAST, limit=1, skip=skip
        ).rows
        return rows[0][0].decode(errors="replace") if rows else ""

    def scan_touched(self, topic: str, since: int) -> list[Message]:
        """Like `scan`, of what has been written since then, and without bodies."""
        reply = self._one("select_touched", in_topic=topic, since=since, most_bytes=0)
        return self._messages(topic, reply)

    def checksum(self, topic: str, before: int) -> int:
        """The sum of `checksum_term` over the messages that were last written before then."""
        return int(self._one("checksum", in_topic=topic, before=before).rows[0][0] or 0)

    def keys_containing(
        self, topic: str, part: bytes, after: str = "", limit: int = FOREVER
    ) -> list[str]:
        """The keys of the messages whose bodies contain `part`, in order."""
        reply = self._one("keys_containing", in_topic=topic, part=part, after=after, limit=limit)
        return [key.decode(errors="replace") for (key,) in reply.rows]

    def topics_below(self, parent: str, after: str, limit: int) -> list[str]:
        """The topic of each of the next `limit` messages below `parent`, in order."""
        params: Params = below(parent) | {"first": after or parent, "limit": limit}
        rows = self._one("topics_in_order", **params).rows
        return [topic.decode(errors="replace") for (topic,) in rows]

    def topics_with_key(self, parent: str, key: str, before: str | None, limit: int) -> list[str]:
        """The last ones below `parent` that sort before its subtopic `before`, last first."""
        params: Params = below(parent) | ({"last": parent + before} if before else {})
        rows = self._one("topics_with_key", **params, at_key=key, limit=limit).rows
        return [topic.decode(errors="replace") for (topic,) in rows]

    def registers_with(self, topic: str, key: str) -> list[str]:
        """The names of the database's registers that hold this message."""
        name, found = "", []
        while (row := self._one("next_register", after=name).rows[0][0]) is not None:
            other = SqlStore(self.database, self.wakeups, name := row.decode())
            found += [name] if other.get(topic, key, most_bytes=0) else []
        return found

    def next_ready(self, topic: str, since: int | None = None) -> int | None:
        """The first time after `since`, or from now on, at which a message becomes readable."""
        ((ready_at,),) = self._one("next_ready", in_topic=topic, since=since).rows
        return None if ready_at is None else int(ready_at)

    def walk(
        self, topic: str, *, most_bytes: int, newest: bool = False, after: str | None = None
    ) -> Iterator[Message]:
        """`scan`, a page at a time."""
        page = 100
        while found := self.scan(
            topic, after=after, limit=page, most_bytes=most_bytes, newest=newest
        ):
            yield from found
            if len(found) < page:
                return
            after = found[-1].key

    def count(self, topic: str) -> int:
        return int(self._one("count", in_topic=topic).rows[0][0])

    def topics_in_use(self, topics: Sequence[str]) -> list[str]:
        """Those that hold a message."""
        rows = self._for_topics(topics, "listed_in_use", "in_use_among")
        return [topic.decode(errors="replace") for (topic,) in rows]

    def count_starting(self, topics: Sequence[str], part: bytes) -> dict[str, list[int]]:
        """By topic: its messages, those with `part` near their start, and its last write's time."""
        rows = self._for_topics(topics, "tally_listed", "tally_among", part=part)
        return {topic.decode(errors="replace"): list(map(int, rest)) for topic, *rest in rows}

    def _for_topics(
        self, topics: Sequence[str], listed: str, among: str, **params: Any
    ) -> list[Sequence[Any]]:
        if topics and self.database.address.kind == "postgres":
            return list(self._one(listed, durable=True, topics=encode(topics), **params).rows)
        lists = _lists("topic", topics)
        return [row for it in lists for row in self._one(among, len(it), **it | params).rows]

    def count_below(self, parent: str) -> dict[str, int]:
        """How many messages each topic below `parent` holds."""
        rows = self._one("count_by_topic", **below(parent)).rows
        return {topic.decode(errors="replace"): int(count) for topic, count in rows}

    def waiting_below(self, parent: str, before: str = LAST) -> dict[str, Waiting]:
        """By topic, the messages that are ready and unclaimed, with keys below `before`."""
        rows = self._one("waiting_by_topic", **below(parent), before=before).rows
        return {
            topic.decode(errors="replace"): Waiting(int(count), int(since))
            for topic, count, since in rows
        }

    def claimed_below(self, parent: str, most_bytes: int) -> list[Message]:
        return self._with_topics(self._one("claimed", **below(parent), most_bytes=most_bytes))

    def topic_from_end(self, parent: str, skip: int) -> str | None:
        """The topic of the message that has `skip` others after it, below `parent`."""
        rows = self._one("topic_from_end", **below(parent), limit=1, skip=skip).rows
        return rows[0][0].decode(errors="replace") if rows else None

    def remove_topics(self, topics: Sequence[str]) -> None:
        rows = [{"in_register": self.name, "in_topic": topic} for topic in topics]
        self._each("remove_topic", (), rows)

    def touch(
        self,
        fence: Fence,
        ttl: int,
        body: bytes | None = None,
        *,
        versions: tuple[int, int] = (0, FOREVER),
        within: int = LAST_TIME,
        as_of: int | None = None,
        durable: bool = False,
    ) -> bool:
        """A heartbeat: renew an owned message for `ttl` and set its version to `versions[1]`.

        Fails unless its version is between `versions` and it was last touched `within` this time
        of now. Also fails just before expiry, as a reader may see it expired before this commits.
        With `as_of`, that time takes the place of now, and the last touch may be of any age.
        """
        topic, key, owner = fence
        params: Params = {"in_topic": topic, "at_key": key, "holder": owner, "margin": ttl // 10}
        params |= {"least_version": versions[0], "new_version": versions[1], "within": within}
        params |= {"ttl": ttl, "new_body": body, "as_of": as_of, "before": as_of or within}
        return bool(self._one("touch", durable=durable, **params).changed)

    def zero_versions(self, topic: str) -> None:
        self._one("zero_versions", in_topic=topic)

    def last_touched(self, topic: str, after: str = "") -> int:
        """When any message whose key sorts after `after` was last written; 0 if there is none."""
        reply = self._one("last_touched", in_topic=topic, after=after)
        ((touched, now),) = reply.rows
        self._set_clock(int(now), reply.asked_at)
        return int(touched or 0)

    def shift_times(
        self, seen: Message, shift: Shift, lifetimes: str, leases: Sequence[str]
    ) -> bool:
        """Shifts the times in the topic `lifetimes`, and the leases below the topics `leases`.
        Returns False with nothing done if `seen` has changed."""
        params: Params = {"in_register": self.name, **shift._asdict()}

        def transaction(link: Link) -> bool:
            steps = [Step(link.statement("shift_lifetimes"), params | {"in_topic": lifetimes})]
            for parent in leases:
                # Starting before the last slash includes the parent topic itself.
                among = below(parent) | {"first": parent.rstrip("/")}
                steps.append(Step(link.statement("shift_leases"), params | among))
            return self._begin_if_unchanged(link, seen) and bool(link.run(steps))

        return self.database.use(transaction)

    def extend_lifetimes(
        self, topic: str, since: int, shift: int, until: int, spare: bytes
    ) -> None:
        """Messages that expire after `since` do so `shift` later, but not later than `until`.
        Those whose bodies contain `spare` are left alone."""
        params: Params = {"since": since, "shift": shift, "until": until, "part": spare}
        self._one("extend_lifetimes", durable=True, in_topic=topic, **params)


def _lists(column: str, values: Sequence[str]) -> list[Params]:
    return [in_list(column, values[at : at + _LISTED]) for at in range(0, len(values), _LISTED)]
