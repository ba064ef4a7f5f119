"""The statements of the SQL store, written once for all three databases.

Run `make statements` after a change. Parameters are not named after columns, which
SQLAlchemy reserves in an UPDATE.
"""

# SQLAlchemy 2.0 cannot evaluate the annotations, which are written for 2.1.
from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from distrib.common import limits
from distrib.registry.messages.keys import LAST_TIME
from distrib.registry.sql.schema import messages, purges, version_table
from distrib.registry.sql.statements import CHECKSUM_MASK
from distrib.registry.sql.statements.flavours import STORED, Flavour

Condition = sa.ColumnElement[bool]
_row = messages.c
_PURGE_FIELDS = "tag", "url", "queue"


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


def schema_version(db: Flavour) -> sa.Select[Any]:
    return sa.select(version_table.c.version_num)


def clock(db: Flavour) -> sa.Select[Any]:
    return sa.select(db.now)


def _message(db: Flavour) -> sa.Select[Any]:
    length = sa.func.octet_length if db.dialect.name == "postgresql" else sa.func.length
    body = sa.case((length(_row.body) <= _number("most_bytes"), _row.body))
    state = (_row[name] for name in ("version", "kill", "ready_at", "expires_at", "touched_at"))
    return sa.select(_row.key, body, *state, _row.owner, _row.attempts, db.now.label("now"))


def claimed(db: Flavour) -> sa.Select[Any]:
    return _message(db).add_columns(_row.topic).where(_IN_TOPICS, _row.owner.is_not(None))


def select(db: Flavour, readable: bool, single: bool, newest: bool) -> sa.Select[Any]:
    query = _message(db)
    if readable:
        query = query.where(_row.ready_at <= db.now, _row.expires_at > db.now)
    if single:
        return query.where(_AT_KEY)
    if newest:
        query = query.where(_IN_TOPIC, _row.key < _text("after")).order_by(_row.key.desc())
    else:
        query = query.where(_IN_TOPIC, _row.key > _text("after")).order_by(_row.key)
    return query.limit(_number("limit"))


def glance(db: Flavour, with_third: bool) -> sa.CompoundSelect[Any]:
    """The first rows of one topic, the last of another, and all of a third, in one snapshot."""

    def rows(number: int) -> sa.Select[int, Any, Any, Any, Any]:
        columns = _row.key, _row.version, _row.kill, _row.owner
        place = sa.literal_column(str(number), sa.Integer).label("place")
        query = sa.select(place, *columns)
        return query.where(_IN_REGISTER, _row.topic == _text(f"topic{number}"))

    last = rows(1).where(_row.key < _text("last")).order_by(_row.key.desc())
    parts = [rows(0).order_by(_row.key).limit(_number("limit")), last.limit(_number("one"))]
    parts += [rows(2)] if with_third else []
    return sa.union_all(*(sa.select(it.subquery()) for it in parts))


def select_listed(db: Flavour) -> sa.Select[Any]:
    """One index lookup per topic and key. PostgreSQL may plan an IN list as a filtered scan."""
    topic, key = _listed("topics"), _listed("keys")
    one = _message(db).add_columns(_row.topic).correlate_except(messages)
    one = one.where(_IN_REGISTER, _row.topic == topic.c.value, _row.key == key.c.value)
    found = one.limit(sa.literal_column("1")).lateral("found")
    pairs = sa.join(topic, key, sa.true())
    return sa.select(found).select_from(pairs.join(found, sa.true()))


def select_among(db: Flavour, topics: int, keys: int) -> sa.Select[Any]:
    query = _message(db).add_columns(_row.topic)
    query = query.where(_IN_REGISTER, _among("topic", topics), _among("key", keys))
    return query.with_hint(messages, "FORCE INDEX (PRIMARY)", "mysql")


def listed_in_use(db: Flavour) -> sa.Select[Any]:
    topic = _listed("topics")
    one = sa.select(_row.topic).where(_IN_REGISTER, _row.topic == topic.c.value)
    found = one.correlate_except(messages).limit(sa.literal_column("1")).lateral("found")
    return sa.select(found).select_from(sa.join(topic, found, sa.true()))


def in_use_among(db: Flavour, topics: int) -> sa.Select[Any]:
    query = sa.select(_row.topic).where(_IN_REGISTER, _among("topic", topics))
    return query.with_hint(messages, "FORCE INDEX (PRIMARY)", "mysql")


def _listed(name: str) -> sa.TableValuedAlias:
    return sa.func.json_array_elements_text(sa.cast(_text(name), sa.JSON)).table_valued("value")


def _among(column: str, count: int) -> Condition:
    return _row[column].in_([_text(f"{column}{number}") for number in range(count)])


def select_touched(db: Flavour) -> sa.Select[Any]:
    return _message(db).where(_IN_TOPIC, _row.touched_at >= _number("since")).order_by(_row.key)


def checksum(db: Flavour) -> sa.Select[Any]:
    one, mask = (sa.literal_column(str(it), sa.BigInteger) for it in (1, CHECKSUM_MASK))
    total = sa.func.sum(_row.version.bitwise_and(mask) + _row.kill + one)
    return sa.select(total).where(_IN_TOPIC, _row.touched_at < _number("before"))


def waiting_by_topic(db: Flavour) -> sa.Select[Any, int, int]:
    waiting = _row.owner.is_(None), _row.ready_at <= db.now, _row.key < _text("before")
    since = sa.case((_row.ready_at > _row.touched_at, _row.ready_at), else_=_row.touched_at)
    query = sa.select(_row.topic, sa.func.count(), sa.func.min(since))
    return query.where(_IN_TOPICS, *waiting).group_by(_row.topic)


def select_between(db: Flavour) -> sa.Select[Any]:
    return _message(db).where(_IN_TOPIC, _row.key > _text("first"), _row.key < _text("last"))


def _contains(db: Flavour, text: sa.ColumnElement[Any], part: str = "part") -> Condition:
    find = sa.func.strpos if db.dialect.name == "postgresql" else sa.func.instr
    return find(text, _text(part)) > sa.literal_column("0")


def select_containing(db: Flavour) -> sa.Select[Any]:
    window = _row.key >= _text("first"), _row.key < _text("last")
    query = _message(db).where(_IN_TOPIC, *window, _contains(db, _row.body))
    return query.order_by(_row.key.desc()).limit(_number("limit"))


def select_unmarked(db: Flavour) -> sa.Select[Any]:
    start = sa.func.substr(_row.body, sa.literal_column("1"), sa.literal_column("64"))
    return _message(db).where(_IN_TOPIC, ~_contains(db, start, "mark"), _contains(db, _row.body))


def key_from_end(db: Flavour) -> sa.Select[Any]:
    ordered = (
        sa.select(_row.key).where(_IN_TOPIC, _row.key < _text("last")).order_by(_row.key.desc())
    )
    return ordered.limit(_number("limit")).offset(_number("skip"))


def _tally(db: Flavour) -> sa.Select[Any, int, int, Any]:
    # Only the start of each body is searched, so that no large output is read.
    start = sa.func.substr(_row.body, sa.literal_column("1"), sa.literal_column("200"))
    having = sa.func.count(sa.case((_contains(db, start), _row.version)))
    query = sa.select(_row.topic, sa.func.count(), having, sa.func.max(_row.touched_at))
    return query.where(_IN_REGISTER).group_by(_row.topic)


def tally_listed(db: Flavour) -> sa.Select[Any]:
    topic = _listed("topics")
    one = _tally(db).where(_row.topic == topic.c.value).correlate_except(messages)
    found = one.limit(sa.literal_column("1")).lateral("found")
    return sa.select(found).select_from(sa.join(topic, found, sa.true()))


def tally_among(db: Flavour, topics: int) -> sa.Select[Any, int, int, Any]:
    query = _tally(db).where(_among("topic", topics))
    return query.with_hint(messages, "FORCE INDEX (PRIMARY)", "mysql")


def keys_containing(db: Flavour) -> sa.Select[Any]:
    contains = _contains(db, _row.body)
    query = sa.select(_row.key).where(_IN_TOPIC, _row.key > _text("after"), contains)
    return query.order_by(_row.key).limit(_number("limit"))


def topics_in_order(db: Flavour) -> sa.Select[Any]:
    return sa.select(_row.topic).where(_IN_TOPICS).order_by(_row.topic).limit(_number("limit"))


def topics_with_key(db: Flavour) -> sa.Select[Any]:
    query = sa.select(_row.topic).where(_IN_TOPICS, _row.key == _text("at_key"))
    return query.order_by(_row.topic.desc()).limit(_number("limit"))


def next_register(db: Flavour) -> sa.Select[Any]:
    return sa.select(sa.func.min(_row.register)).where(_row.register > _text("after"))


def next_ready(db: Flavour) -> sa.Select[Any]:
    since = sa.func.coalesce(_number("since"), db.now)
    return sa.select(sa.func.min(_row.ready_at)).where(_IN_TOPIC, _row.ready_at > since)


def count(db: Flavour) -> sa.Select[Any]:
    return sa.select(sa.func.count()).where(_IN_TOPIC)


def count_by_topic(db: Flavour) -> sa.Select[Any, int]:
    return sa.select(_row.topic, sa.func.count()).where(_IN_TOPICS).group_by(_row.topic)


def topic_from_end(db: Flavour) -> sa.Select[Any]:
    ordered = sa.select(_row.topic).where(_IN_TOPICS).order_by(_row.topic.desc())
    return ordered.limit(_number("limit")).offset(_number("skip"))


def expired(db: Flavour) -> sa.Select[Any]:
    outside = (_row.topic <= _text("first")) | (_row.topic >= _text("last"))
    # Appending '' stops SQLite from using the primary key, which would scan the whole register.
    in_register = _row.register + sa.literal_column("''", sa.Text) == _text("in_register")
    due = sa.select(_row.topic, _row.key, _row.version).where(
        in_register, _row.purge_at <= db.now, outside
    )
    return due.order_by(_row.purge_at).limit(_number("limit"))


def remove(db: Flavour) -> sa.Delete:
    return sa.delete(messages).where(_UNCHANGED)


def lock_keys(db: Flavour, count: int) -> sa.Select[Any]:
    query = sa.select(_row.key, _row.version, _row.owner).where(_IN_TOPIC, _among("key", count))
    return query.with_hint(messages, "FORCE INDEX (PRIMARY)", "mysql").with_for_update()


def remove_keys(db: Flavour, count: int) -> sa.Delete:
    return sa.delete(messages).where(_IN_TOPIC, _among("key", count))


def remove_topic(db: Flavour) -> sa.Delete:
    return sa.delete(messages).where(_IN_TOPIC)


def touch(db: Flavour) -> sa.Update:
    alive = _row.expires_at > db.now + _number("margin")
    # The upper bound stops a write from an abandoned connection from undoing a later one.
    in_sequence = _row.version.between(_number("least_version"), _number("new_version"))
    dated = sa.func.coalesce(_number("as_of"), db.now)
    is_recent = _row.touched_at.between(dated - _number("before"), dated + _number("within"))
    return (
        sa.update(messages)
        .where(_AT_KEY, _row.owner == _text("holder"), alive, in_sequence, is_recent)
        .values(
            version=_number("new_version"),
            touched_at=dated,
            expires_at=dated + _number("ttl"),
            body=sa.func.coalesce(_text("new_body"), _row.body),
        )
    )


def zero_versions(db: Flavour) -> sa.Update:
    return sa.update(messages).where(_IN_TOPIC).values(version=sa.literal_column("0"))


def _is_time(column: sa.Column[int]) -> Condition:
    """Anybody may have written the row, and arithmetic on a huge number would overflow."""
    return column.between(sa.literal_column("1"), sa.literal_column(str(LAST_TIME)))


def last_touched(db: Flavour) -> sa.Select[Any, int]:
    newest = sa.select(sa.func.max(_row.touched_at), db.now.label("now"))
    return newest.where(_IN_TOPIC, _row.key > _text("after"), _is_time(_row.touched_at))


def _is_to_shift(db: Flavour) -> Condition:
    is_current = _row.touched_at.between(db.now - _number("within"), db.now + _number("within"))
    return ~is_current & (_row.touched_at > _number("since"))


def _is_not_spared(db: Flavour) -> Condition:
    return (_number("shift") < sa.literal_column("0")) | ~_contains(db, _row.body)


def shift_lifetimes(db: Flavour) -> sa.Update:
    times = _row.touched_at, _row.expires_at
    return (
        sa.update(messages)
        .where(_IN_TOPIC, _is_to_shift(db), _is_not_spared(db), *map(_is_time, times))
        .values({column: column + _number("shift") for column in times})
    )


def shift_leases(db: Flavour) -> sa.Update:
    # A task that was set aside has no attempt, but was written shortly before the step back.
    # So may a delayed one have been: it then comes early, and its worker puts it back.
    may_be_hidden = (_row.attempts > sa.literal_column("0")) | (_row.touched_at > db.now)
    return (
        sa.update(messages)
        .where(_IN_TOPICS, may_be_hidden, _is_to_shift(db), _is_time(_row.ready_at))
        .values(ready_at=_row.ready_at + _number("shift"))
    )


def extend_lifetimes(db: Flavour) -> sa.Update:
    ending = _row.expires_at.between(_number("since"), _number("until"))
    later = _least(db, _row.expires_at + _number("shift"), _number("until"))
    return sa.update(messages).where(_IN_TOPIC, ending, _is_not_spared(db)).values(expires_at=later)


def _least(db: Flavour, *numbers: sa.ColumnElement[int]) -> sa.ColumnElement[int]:
    return (sa.func.min if db.dialect.name == "sqlite" else sa.func.least)(*numbers)


def claim(db: Flavour, fenced: bool) -> sa.Update:
    return (
        sa.update(messages)
        .where(_UNCHANGED, db.now < _number("deadline"), *_fence(fenced))
        .values(
            owner=_text("new_owner"),
            version=_number("new_version"),
            attempts=_number("new_attempts"),
            ready_at=_least(db, _number("new_ready_at"), db.now + _number("longest")),
            touched_at=db.now,
        )
    )


def lock(db: Flavour) -> sa.Update:
    return sa.update(messages).where(_UNCHANGED).values(version=_number("new_version"))


def mark_kill(db: Flavour) -> sa.Update:
    return sa.update(messages).where(_AT_KEY).values(kill=sa.literal_column("1"))


def settle(db: Flavour, fenced: bool) -> sa.Update:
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
            touched_at=db.now,
            ready_at=zero,
            kill=zero,
            owner=sa.null(),
        )
    )


def insert_rows(db: Flavour, replace: bool) -> sa.Insert:
    return db.upsert if replace else messages.insert()


def insert_drafts(db: Flavour, replace: bool) -> sa.Insert:
    """Each body is sent to the server once, however many topics get it."""
    fields = ["key", *STORED]
    drafts = (
        sa.func.json_to_recordset(sa.cast(sa.bindparam("drafts", type_=sa.Text), sa.JSON))
        .table_valued(
            sa.column("topics", sa.ARRAY(sa.Text)),
            *(sa.column(name, messages.c[name].type) for name in fields),
        )
        .render_derived(with_types=True)
    )
    rows = sa.select(
        sa.bindparam("register", type_=sa.Text),
        sa.func.unnest(drafts.c.topics),
        *(drafts.c[name] for name in fields),
    )
    insert = db.upsert if replace else messages.insert()
    return insert.from_select(["register", "topic", *fields], rows)


def notify(db: Flavour) -> sa.TextClause:
    channels = "unnest(string_to_array(:channels, ',')) channel"
    return sa.text(f"SELECT count(pg_notify(channel, :hint)) FROM {channels}")


def insert_purge(db: Flavour) -> sa.Insert:
    names = "register", *_PURGE_FIELDS
    return purges.insert().values({it: sa.bindparam(it, type_=sa.Text) for it in names}).inline()


def select_purges(db: Flavour) -> sa.Select[Any]:
    # Cut to just past the limit, so that a huge value is refused without being transferred.
    most = sa.literal_column(str(limits.URL_BYTES + 1), sa.Integer)
    texts = [sa.func.substr(purges.c[it], sa.literal_column("1"), most) for it in _PURGE_FIELDS]
    ours = purges.c.register.is_(None) | (
        purges.c.register == sa.bindparam("in_register", type_=sa.Text)
    )
    query: sa.Select[Any] = sa.select(purges.c.id, *texts).where(ours).order_by(purges.c.id)
    return query.limit(sa.bindparam("limit", type_=sa.BigInteger))


def delete_purges(db: Flavour, count: int) -> sa.ClauseElement:
    names = [f"id{number}" for number in range(count)]
    if db.dialect.name != "mysql":
        return purges.delete().where(
            purges.c.id.in_([sa.bindparam(it, type_=sa.BigInteger) for it in names])
        )
    # A scan would wait for the rows that applications have not committed, and lock the gaps.
    listed = ", ".join(f":{it}" for it in names)
    return sa.text(f"DELETE p FROM {purges.name} p FORCE INDEX (PRIMARY) WHERE id IN ({listed})")
