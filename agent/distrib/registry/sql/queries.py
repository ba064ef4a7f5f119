"""The statements of the SQL store, written once for all three databases.

Parameters are not named after columns, which SQLAlchemy reserves in an UPDATE.
"""

from typing import Any

import sqlalchemy as sa

from distrib.registry.messages.keys import LAST_TIME
from distrib.registry.sql.connections.link import Link
from distrib.registry.sql.schema import messages, version_table

Condition = sa.ColumnElement[bool]
_row = messages.c
CHECKSUM_MASK = 2**24 - 1


def _text(name: str) -> sa.BindParameter[str]:
    return sa.bindparam(name, type_=sa.Text)


def _number(name: str) -> sa.BindParameter[int]:
    return sa.bindparam(name, type_=sa.BigInteger)


_IN_REGISTER = _row.register == _text("in_register")
_IN_TOPIC = _IN_REGISTER & (_row.topic == _text("in_topic"))
_AT_KEY = _IN_TOPIC & (_row.key == _text("at_key"))
_IN_TOPICS = _IN_REGISTER & (_row.topic > _text("first")) & (_row.topic < _text("last"))
_UNCHANGED = _AT_KEY & (
    (_row.version == sa.func.coalesce(_number("seen"), _row.version))
    | (_row.owner == _text("holder"))
)


def _fence(fenced: bool) -> list[Condition]:
    """Holds while another message, such as an agent's registration, still has a given owner."""
    other = messages.alias("fence")
    owned = sa.select(other.c.key).where(
        other.c.register == _text("in_register"),
        other.c.topic == _text("fence_topic"),
        other.c.key == _text("fence_key"),
        other.c.owner == _text("fence_owner"),
    )
    # MySQL lets an UPDATE read its own table only through a derived one.
    derived = owned.limit(sa.literal_column("1")).subquery("owned")
    return [sa.exists(sa.select(derived.c.key))] if fenced else []


def schema_version(link: type[Link]) -> sa.Select[Any]:
    return sa.select(version_table.c.version_num)


def clock(link: type[Link]) -> sa.Select[Any]:
    return sa.select(link.now)


def _message(link: type[Link]) -> sa.Select[Any]:
    length = sa.func.octet_length if link.dialect.name == "postgresql" else sa.func.length
    body = sa.case((length(_row.body) <= _number("most_bytes"), _row.body))
    state = (_row[name] for name in ("version", "kill", "ready_at", "expires_at", "touched_at"))
    return sa.select(_row.key, body, *state, _row.owner, _row.attempts, link.now.label("now"))


def claimed(link: type[Link]) -> sa.Select[Any]:
    return _message(link).add_columns(_row.topic).where(_IN_TOPICS, _row.owner.is_not(None))


def select(link: type[Link], readable: bool, single: bool, newest: bool) -> sa.Select[Any]:
    query = _message(link)
    if readable:
        query = query.where(_row.ready_at <= link.now, _row.expires_at > link.now)
    if single:
        return query.where(_AT_KEY)
    if newest:
        query = query.where(_IN_TOPIC, _row.key < _text("after")).order_by(_row.key.desc())
    else:
        query = query.where(_IN_TOPIC, _row.key > _text("after")).order_by(_row.key)
    return query.limit(_number("limit"))


def select_listed(link: type[Link]) -> sa.Select[Any]:
    """One index lookup per topic and key. PostgreSQL may plan an IN list as a filtered scan."""
    topic, key = (
        sa.func.json_array_elements_text(sa.cast(_text(name), sa.JSON)).table_valued("value")
        for name in ("topics", "keys")
    )
    one = _message(link).add_columns(_row.topic).correlate_except(messages)
    one = one.where(_IN_REGISTER, _row.topic == topic.c.value, _row.key == key.c.value)
    found = one.limit(sa.literal_column("1")).lateral("found")
    pairs = sa.join(topic, key, sa.true())
    return sa.select(found).select_from(pairs.join(found, sa.true()))


def select_among(link: type[Link], topics: int, keys: int) -> sa.Select[Any]:
    query = _message(link).add_columns(_row.topic)
    query = query.where(_IN_REGISTER, _among("topic", topics), _among("key", keys))
    return query.with_hint(messages, "FORCE INDEX (PRIMARY)", "mysql")


def _among(column: str, count: int) -> Condition:
    return _row[column].in_([_text(f"{column}{number}") for number in range(count)])


def select_touched(link: type[Link]) -> sa.Select[Any]:
    return _message(link).where(_IN_TOPIC, _row.touched_at >= _number("since")).order_by(_row.key)


def checksum(link: type[Link]) -> sa.Select[Any]:
    one, mask = (sa.literal_column(str(it), sa.BigInteger) for it in (1, CHECKSUM_MASK))
    total = sa.func.sum(_row.version.bitwise_and(mask) + _row.kill + one)
    return sa.select(total).where(_IN_TOPIC, _row.touched_at < _number("before"))


def waiting_by_topic(link: type[Link]) -> sa.Select[Any, int, int]:
    waiting = _row.owner.is_(None), _row.ready_at <= link.now, _row.key < _text("before")
    since = sa.case((_row.ready_at > _row.touched_at, _row.ready_at), else_=_row.touched_at)
    query = sa.select(_row.topic, sa.func.count(), sa.func.min(since))
    return query.where(_IN_TOPICS, *waiting).group_by(_row.topic)


def select_between(link: type[Link]) -> sa.Select[Any]:
    return _message(link).where(_IN_TOPIC, _row.key > _text("first"), _row.key < _text("last"))


def keys_containing(link: type[Link]) -> sa.Select[Any]:
    find = sa.func.strpos if link.dialect.name == "postgresql" else sa.func.instr
    contains = find(_row.body, _text("part")) > sa.literal_column("0")
    query = sa.select(_row.key).where(_IN_TOPIC, _row.key > _text("after"), contains)
    return query.order_by(_row.key).limit(_number("limit"))


def topics_in_order(link: type[Link]) -> sa.Select[Any]:
    return sa.select(_row.topic).where(_IN_TOPICS).order_by(_row.topic).limit(_number("limit"))


def next_ready(link: type[Link]) -> sa.Select[Any]:
    since = sa.func.coalesce(_number("since"), link.now)
    return sa.select(sa.func.min(_row.ready_at)).where(_IN_TOPIC, _row.ready_at > since)


def count(link: type[Link]) -> sa.Select[Any]:
    return sa.select(sa.func.count()).where(_IN_TOPIC)


def count_by_topic(link: type[Link]) -> sa.Select[Any, int]:
    return sa.select(_row.topic, sa.func.count()).where(_IN_TOPICS).group_by(_row.topic)


def topic_from_end(link: type[Link]) -> sa.Select[Any]:
    ordered = sa.select(_row.topic).where(_IN_TOPICS).order_by(_row.topic.desc())
    return ordered.limit(_number("limit")).offset(_number("skip"))


def expired(link: type[Link]) -> sa.Select[Any]:
    outside = (_row.topic <= _text("first")) | (_row.topic >= _text("last"))
    # Appending '' stops SQLite from using the primary key, which would scan the whole register.
    in_register = _row.register + sa.literal_column("''", sa.Text) == _text("in_register")
    due = sa.select(_row.topic, _row.key, _row.version).where(
        in_register, _row.purge_at <= link.now, outside
    )
    return due.order_by(_row.purge_at).limit(_number("limit"))


def remove(link: type[Link]) -> sa.Delete:
    return sa.delete(messages).where(_UNCHANGED)


def lock_keys(link: type[Link], count: int) -> sa.Select[Any]:
    query = sa.select(_row.key, _row.version, _row.owner).where(_IN_TOPIC, _among("key", count))
    return query.with_hint(messages, "FORCE INDEX (PRIMARY)", "mysql").with_for_update()


def remove_keys(link: type[Link], count: int) -> sa.Delete:
    return sa.delete(messages).where(_IN_TOPIC, _among("key", count))


def remove_topic(link: type[Link]) -> sa.Delete:
    return sa.delete(messages).where(_IN_TOPIC)


def _touched_within(link: type[Link]) -> Condition:
    return _row.touched_at.between(link.now - _number("within"), link.now + _number("within"))


def touch(link: type[Link]) -> sa.Update:
    alive = _row.expires_at > link.now + _number("margin")
    # The upper bound stops a write from an abandoned connection from undoing a later one.
    in_sequence = _row.version.between(_number("least_version"), _number("new_version"))
    return (
        sa.update(messages)
        .where(_AT_KEY, _row.owner == _text("holder"), alive, in_sequence, _touched_within(link))
        .values(
            version=_number("new_version"),
            touched_at=link.now,
            expires_at=link.now + _number("ttl"),
            body=sa.func.coalesce(_text("new_body"), _row.body),
        )
    )


def zero_versions(link: type[Link]) -> sa.Update:
    return sa.update(messages).where(_IN_TOPIC).values(version=sa.literal_column("0"))


def _is_time(column: sa.Column[int]) -> Condition:
    """Anybody may have written the row, and arithmetic on a huge number would overflow."""
    return column.between(sa.literal_column("1"), sa.literal_column(str(LAST_TIME)))


def last_touched(link: type[Link]) -> sa.Select[Any, int]:
    newest = sa.select(sa.func.max(_row.touched_at), link.now.label("now"))
    return newest.where(_IN_TOPIC, _row.key > _text("after"), _is_time(_row.touched_at))


def shift_lifetimes(link: type[Link]) -> sa.Update:
    times = _row.touched_at, _row.expires_at
    return (
        sa.update(messages)
        .where(_IN_TOPIC, ~_touched_within(link), *map(_is_time, times))
        .values({column: column + _number("shift") for column in times})
    )


def shift_leases(link: type[Link]) -> sa.Update:
    was_claimed = _row.attempts > sa.literal_column("0")
    return (
        sa.update(messages)
        .where(_IN_TOPICS, was_claimed, ~_touched_within(link), _is_time(_row.ready_at))
        .values(ready_at=_row.ready_at + _number("shift"))
    )


def extend_lifetimes(link: type[Link]) -> sa.Update:
    ending = _row.expires_at.between(_number("since"), _number("until"))
    return sa.update(messages).where(_IN_TOPIC, ending).values(expires_at=_number("until"))


def claim(link: type[Link], fenced: bool) -> sa.Update:
    return (
        sa.update(messages)
        .where(_UNCHANGED, link.now < _number("deadline"), *_fence(fenced))
        .values(
            owner=_text("new_owner"),
            version=_number("new_version"),
            attempts=_number("new_attempts"),
            ready_at=_number("new_ready_at"),
            touched_at=link.now,
        )
    )


def lock(link: type[Link]) -> sa.Update:
    return sa.update(messages).where(_UNCHANGED).values(version=_number("new_version"))


def mark_kill(link: type[Link]) -> sa.Update:
    return sa.update(messages).where(_AT_KEY).values(kill=sa.literal_column("1"))


def settle(link: type[Link], fenced: bool) -> sa.Update:
    """Turns the message's row into the result's, so removing and answering are atomic."""
    zero = sa.literal_column("0", sa.Integer)
    return (
        sa.update(messages)
        .where(_UNCHANGED, *_fence(fenced))
        .values(
            topic=_text("new_topic"),
            key=_text("new_key"),
            body=_text("new_body"),
            expires_at=_number("new_expiry"),
            purge_at=_number("new_expiry"),
            touched_at=link.now,
            ready_at=zero,
            kill=zero,
            owner=sa.null(),
        )
    )
