"""What the SQL of the three databases differs in."""

from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite

from distrib.registry.sql.schema import messages

#: The columns that a put writes, and overwrites if the key exists.
STORED = [column.name for column in messages.c if not column.primary_key]


class Flavour(NamedTuple):
    dialect: sa.Dialect
    #: The database's time, in microseconds.
    now: sa.ColumnElement[int]
    #: An insert that replaces the row of the same key.
    upsert: sa.Insert


def _on_conflict(insert: Any) -> Any:
    new = {name: insert.excluded[name] for name in STORED}
    return insert.on_conflict_do_update(index_elements=messages.primary_key, set_=new)


def _on_duplicate(insert: mysql.Insert) -> sa.Insert:
    return insert.on_duplicate_key_update({name: insert.inserted[name] for name in STORED})


def _number(sql: str) -> sa.ColumnElement[int]:
    return sa.literal_column(sql, sa.BigInteger)


FLAVOURS = {
    "mysql": Flavour(
        mysql.dialect(paramstyle="format"),
        _number("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"),
        _on_duplicate(mysql.insert(messages)),
    ),
    "postgres": Flavour(
        postgresql.psycopg.dialect(paramstyle="numeric_dollar"),  # type: ignore[no-untyped-call]
        _number("(SELECT (date_part('epoch', statement_timestamp()) * 1e6)::bigint)"),
        _on_conflict(postgresql.insert(messages)),
    ),
    "sqlite": Flavour(
        sqlite.dialect(paramstyle="qmark"),
        sa.bindparam("now", type_=sa.BigInteger),
        _on_conflict(sqlite.insert(messages)),
    ),
}
