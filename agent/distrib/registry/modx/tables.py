"""`modx+mysql://`: the three `register_` tables of a MODX site, as they are."""

import time
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from distrib.errors import UsageError
from distrib.registry.modx.listing import KeyScan, RecentTopics
from distrib.registry.modx.payloads import (
    MOST_BYTES,
    SECOND,
    expiry_after,
    last_second,
    read_payload,
    write_payload,
)
from distrib.registry.modx.site import Site, Sql
from distrib.registry.store import Backend, Draft, Message, Store

_LAST_EXPIRY = 2**31 - 1
#: How many keys one pass over a large topic keeps.
_WINDOW = 20_000
_KEYS_AT_ONCE = 500

# MODX leaves `accesses` alone. Its low bits count claims. The others count our writes, since
# whole seconds cannot tell two of them apart.
_ATTEMPTS = 4096
_NEXT_WRITE = f"MOD(accesses DIV {_ATTEMPTS} + 1, 524288) * {_ATTEMPTS}"
_VERSION = (
    "CONV(LEFT(SHA2(CONCAT_WS(' ', topic, created, valid, accesses, expires, `kill`, payload),"
    " 256), 14), 16, 10)"
)
# Most rows are valid, so the optimizer must not be drawn to that column's index.
_ROWS = "{messages} FORCE INDEX (PRIMARY) WHERE topic IN %s"
# What was sent without a delay is readable, whatever the site's time zone.
_READABLE = "(valid <= %s OR valid <= created) AND (expires = 0 OR expires >= %s)"
_UPSERT = (
    "INSERT INTO {messages} (topic, id, created, valid, expires, payload, `kill`)"
    " VALUES (%s, %s, %s, %s, %s, %s, %s) ON DUPLICATE KEY UPDATE created = VALUES(created),"
    " valid = VALUES(valid), expires = VALUES(expires), payload = VALUES(payload),"
    f" `kill` = VALUES(`kill`), accesses = {_NEXT_WRITE}"
)


class TableBackend(Backend):
    def __init__(self, url: str, folder: Path) -> None:
        self._site = Site(url, folder)

    def store(self, register: str) -> "TableStore":
        return TableStore(self._site, register)

    def close(self) -> None:
        self._site.close()


class TableStore(Store):
    def __init__(self, site: Site, register: str) -> None:
        self._site = site
        self._register = register
        self.clock_name = str(site.address)
        self._recent = RecentTopics()
        self._clock: tuple[int, int] | None = None

    def now(self) -> int:
        """The database's time. It is read at most once a second, and extrapolated in between."""
        if not self._clock or time.monotonic_ns() - self._clock[1] > 10**9:
            clock = "SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
            self._clock = self._site.run(lambda sql: sql(clock)[0][0]), time.monotonic_ns()
        told, at = self._clock
        return told + (time.monotonic_ns() - at) // 1000

    def put(self, drafts: Sequence[Draft]) -> None:
        now = self.now()
        by_topic: dict[str, dict[str, tuple[Any, ...]]] = {}
        for draft in drafts:
            columns = self._columns(draft, now)
            for topic in draft.topics:
                by_topic.setdefault(topic, {})[draft.key] = columns
        for what, name in ("register", self._register), *(("topic", it) for it in by_topic):
            _refuse(what, name, self._site.name_fault(name))

        def write(sql: Sql) -> None:
            for topic, rows in sorted(by_topic.items()):
                home, *twins = self._ensure_topic(sql, topic, now)
                keys = sorted(rows)
                sql(_UPSERT, *[(home, key, *rows[key]) for key in keys], many=True)
                for first in range(0, len(keys), _KEYS_AT_ONCE):
                    _keep_one_row_each(sql, home, twins, keys[first : first + _KEYS_AT_ONCE])

        self._site.run(write, transaction=True)
        for topic, rows in by_topic.items():
            self._recent.use(topic).add(rows)

    def _columns(self, draft: Draft, now: int) -> tuple[Any, ...]:
        site, payload = self._site, write_payload(draft).decode()
        _refuse("key", draft.key, site.name_fault(draft.key))
        _refuse("message", draft.key, site.text_fault(payload))
        if (expires := last_second(draft.expires_at)) > _LAST_EXPIRY:
            raise UsageError("MODX's tables cannot hold an expiry after 2038-01-19")
        return site.local(now), site.valid_from(draft.ready_at, now), expires, payload, draft.kill

    def _topic_rows(self, sql: Sql, topic: str) -> list[tuple[int, str, str]]:
        """The rows that equal this topic under the collation, with or without its last slash."""
        rows: list[tuple[int, str, str]] = sql(
            "SELECT t.id, q.name, t.name FROM {queues} q JOIN {topics} t ON t.queue = q.id"
            " WHERE q.name = %s AND t.name IN %s ORDER BY t.id",
            self._register,
            [topic, topic[:-1]],
        )
        return rows

    def _topic_ids(self, sql: Sql, topic: str) -> list[int]:
        return [
            number
            for number, register, name in self._topic_rows(sql, topic)
            if register == self._register and name in (topic, topic[:-1])
        ]

    def _ensure_topic(self, sql: Sql, topic: str, now: int) -> list[int]:
        """Create the topic if need be. Returns its ids, first the one to which MODX sends."""
        rows = self._topic_rows(sql, topic)
        if not any(row[1:] == (self._register, topic) for row in rows):
            # This also locks the queue's row, so that two senders do not both add the topic.
            add_queue = "INSERT INTO {queues} (name) VALUES (%s) ON DUPLICATE KEY UPDATE id = id"
            sql(add_queue, self._register)
            ((queue, name),) = sql("SELECT id, name FROM {queues} WHERE name = %s", self._register)
            _refuse_collision("register", self._register, name)
            for _, _, name in (rows := self._topic_rows(sql, topic)):
                _refuse_collision("topic", topic, topic if name == topic[:-1] else name)
            if not any(name == topic for _, _, name in rows):
                add_topic = "INSERT INTO {topics} (queue, name, created) VALUES (%s, %s, %s)"
                sql(add_topic, queue, topic, self._site.local(now))
                rows = self._topic_rows(sql, topic)
        return [number for wanted in (topic, topic[:-1]) for number, _, it in rows if it == wanted]

    def read(
        self, topic: str, *, key: str | None = None, after: str = "", limit: int = 100
    ) -> list[Message]:
        if any(self._site.name_fault(name) for name in (self._register, topic, key or "")):
            return []
        now = self.now()
        times = self._site.local(now), now // SECOND

        def scan(sql: Sql, ids: list[int], floor: str) -> KeyScan:
            rows = sql(
                f"SELECT CAST(id AS BINARY) AS bytes FROM {_ROWS} AND {_READABLE}"
                f" AND CAST(id AS BINARY) > %s ORDER BY bytes LIMIT {_WINDOW}",
                *(ids, *times, floor.encode()),
            )
            keys = list(dict.fromkeys(row[0].decode() for row in rows))
            return KeyScan(keys, floor, len(rows) < _WINDOW)

        def load(sql: Sql, ids: list[int], keys: Sequence[str]) -> tuple[list[Message], list[str]]:
            rows = sql(
                f"SELECT id, LEFT(CAST(payload AS BINARY), {MOST_BYTES + 1}), {_VERSION}, `kill`,"
                f" valid, expires, accesses FROM {_ROWS} AND id IN %s AND {_READABLE}"
                " ORDER BY created DESC, topic",
                *(ids, keys, *times),
            )
            # If a key is under both spellings of the topic, the older row wins.
            found = {row[0]: self._message(topic, *row) for row in rows}
            found = {key: it for key, it in found.items() if it.expires_at > now}
            return [found[it] for it in keys if it in found], [it for it in keys if it not in found]

        def page(sql: Sql) -> list[Message]:
            if not (ids := self._topic_ids(sql, topic)):
                return []
            if key is not None:
                return load(sql, ids, [key])[0]
            listing = self._recent.use(topic)
            return listing.page(after, limit, partial(scan, sql, ids), partial(load, sql, ids))

        return self._site.run(page)

    def _message(self, topic: str, key: str, source: bytes, version: str, *rest: Any) -> Message:
        kill, valid, expires, accesses = rest
        payload = read_payload(source)
        return Message(
            topic,
            key,
            payload.body(),
            int(version),
            bool(kill) or payload.kill,
            # The driver gives a zero date as text.
            self._site.moment(valid) if isinstance(valid, datetime) and valid.year > 1970 else 0,
            min(expiry_after(expires), payload.expires_at),
            attempts=accesses % _ATTEMPTS,
        )

    def _lock(self, sql: Sql, topic: str, seen: Sequence[Message]) -> dict[int, list[Message]]:
        """Those that are still as they were read, by the id of their topic."""
        unchanged: dict[int, list[Message]] = {}
        if ids := self._topic_ids(sql, topic):
            wanted = {(it.key, it.version): it for it in seen}
            query = f"SELECT topic, id, {_VERSION} FROM {_ROWS} AND id IN %s FOR UPDATE"
            for number, key, version in sql(query, ids, [it.key for it in seen]):
                if message := wanted.get((key, int(version))):
                    unchanged.setdefault(number, []).append(message)
        return unchanged

    def remove(self, messages: Sequence[Message]) -> list[Message]:
        def delete(sql: Sql) -> set[int]:
            won: set[int] = set()
            for topic in sorted({it.topic for it in messages}):
                seen = [it for it in messages if it.topic == topic]
                for number, unchanged in self._lock(sql, topic, seen).items():
                    _delete(sql, [number], [it.key for it in unchanged])
                    won.update(map(id, unchanged))
            return won

        won = self._site.run(delete, transaction=True) if messages else set()
        removed = [it for it in messages if id(it) in won]
        self._recent.drop(removed)
        return removed

    def claim(self, message: Message, owner: str, hide_until: int) -> Message | None:
        """No column holds the owner. It is whoever knows the hidden row's version."""
        attempts = min(message.attempts + (owner != message.owner), _ATTEMPTS - 1)
        if (version := self._hide(message, hide_until, attempts)) is None:
            return None
        return replace(
            message, version=version, owner=owner, ready_at=hide_until, attempts=attempts
        )

    def release(self, message: Message, ready_at: int) -> bool:
        if released := self._hide(message, ready_at, message.attempts) is not None:
            self._recent.use(message.topic).add([message.key])
        return released

    def _hide(self, message: Message, until: int, attempts: int) -> int | None:
        """Returns the new version."""
        now = self.now()
        times = self._site.local(now), self._site.valid_from(until, now)

        def update(sql: Sql) -> int | None:
            for number in self._lock(sql, message.topic, [message]):
                place = [number], message.key
                sql(
                    "UPDATE {messages} SET created = LEAST(created, %s), valid = %s,"
                    f" accesses = {_NEXT_WRITE} + %s WHERE topic IN %s AND id = %s",
                    *(*times, attempts, *place),
                )
                return int(sql(f"SELECT {_VERSION} FROM {_ROWS} AND id = %s", *place)[0][0])
            return None

        return self._site.run(update, transaction=True)

    def prune(self, limit: int = 1000, spare: str | None = None) -> int:
        now = self.now()

        def expired(sql: Sql) -> list[Message]:
            given = self._recent.outside(spare)
            topics = {number: it for it, _ in given for number in self._topic_ids(sql, it)}
            if not topics:
                return []
            rows = sql(
                f"SELECT topic, id, {_VERSION} FROM {{messages}} FORCE INDEX (expires)"
                " WHERE expires BETWEEN 1 AND %s AND topic IN %s AND valid <= %s LIMIT %s",
                *(now // SECOND - 1, list(topics), self._site.local(now), limit),
            )
            return [Message(topics[number], key, None, int(seen)) for number, key, seen in rows]

        return len(self.remove(self._site.run(expired)))


def _keep_one_row_each(sql: Sql, home: int, twins: list[int], keys: list[str]) -> None:
    """Refuse keys that the collation merged with others, and delete their copies in `twins`."""
    query = f"SELECT topic, id FROM {_ROWS} AND id IN %s"
    stored = sql(query, [home, *twins], keys)
    for key in set(keys).difference(it for number, it in stored if number == home):
        _refuse_collision("key", key, sql(query, [home], [key])[0][1])
    for twin in twins:
        if replaced := [key for number, key in stored if number == twin and key in keys]:
            _delete(sql, [twin], replaced)


def _delete(sql: Sql, ids: list[int], keys: list[str]) -> None:
    # Only this form takes an index hint, without which it may lock rows that are not ours.
    sql(f"DELETE {{messages}} FROM {_ROWS} AND id IN %s", ids, keys)


def _refuse(what: str, name: str, fault: str | None) -> None:
    if fault:
        raise UsageError(f"MODX's tables cannot hold the {what} {name!r:.60}: {fault}")


def _refuse_collision(what: str, name: str, stored: str) -> None:
    if name != stored:
        _refuse(what, name, f"their collation takes it for {stored!r:.60}")
