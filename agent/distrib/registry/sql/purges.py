"""The table that applications insert purges into, and that an agent drains."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from distrib.common import limits
from distrib.registry.sql import queries
from distrib.registry.sql.connections.database import Database
from distrib.registry.sql.connections.link import Link, Step
from distrib.registry.sql.schema import PURGES_SINCE, purges

_row = purges.c
_REMOVED_AT_ONCE = 128


class PurgeRow(NamedTuple):
    tag: str | None = None
    url: str | None = None
    #: Set in place of both if the row only asks for this queue's workers to be woken.
    queue: str | None = None


class PurgeTable:
    def __init__(self, database: Database, register: str) -> None:
        self._database = database
        self._register = register
        self._exists = False

    def exists(self) -> bool:
        """False until `distrib migrate` has created it."""
        if not self._exists:
            reply = self._database.use(lambda link: link.one(queries.schema_version))
            self._exists = any(int(version) >= PURGES_SINCE for (version,) in reply.rows)
        return self._exists

    def params(self, rows: Sequence[PurgeRow]) -> list[dict[str, Any]]:
        return [row._asdict() | {"register": self._register} for row in rows]

    def add(self, rows: Sequence[PurgeRow]) -> None:
        params = self.params(rows)
        self._database.use(
            lambda link: link.run([Step(link.compile(_insert), it) for it in params])
        )

    def read(self, limit: int) -> dict[int, PurgeRow]:
        """By id. There is no cursor, since a transaction may commit long after a later one."""
        params: dict[str, Any] = {"in_register": self._register, "limit": limit}
        rows = self._database.use(lambda link: link.one(_select, **params)).rows
        return {int(number): PurgeRow(*map(_as_text, texts)) for number, *texts in rows}

    def remove(self, ids: Sequence[int]) -> None:
        """Not flushed: if it is lost, they are purged again."""

        def work(link: Link) -> None:
            chunks = (
                ids[at : at + _REMOVED_AT_ONCE] for at in range(0, len(ids), _REMOVED_AT_ONCE)
            )
            padded = ({f"id{n}": it[n % len(it)] for n in range(_REMOVED_AT_ONCE)} for it in chunks)
            link.run([Step(link.compile(_delete), params) for params in padded], durable=False)

        self._database.use(work)


def _as_text(value: object) -> str | None:
    """Bytes that are not UTF-8 become surrogates, which no valid scope has."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else None


def _insert(link: type[Link]) -> sa.Insert:
    names = "register", *PurgeRow._fields
    return purges.insert().values({it: sa.bindparam(it, type_=sa.Text) for it in names}).inline()


def _select(link: type[Link]) -> sa.Select[Any]:
    # Cut to just past the limit, so that a huge value is refused without being transferred.
    most = sa.literal_column(str(limits.URL_BYTES + 1), sa.Integer)
    texts = [sa.func.substr(_row[it], sa.literal_column("1"), most) for it in PurgeRow._fields]
    ours = _row.register.is_(None) | (_row.register == sa.bindparam("in_register", type_=sa.Text))
    query: sa.Select[Any] = sa.select(_row.id, *texts).where(ours).order_by(_row.id)
    return query.limit(sa.bindparam("limit", type_=sa.BigInteger))


def _delete(link: type[Link]) -> sa.ClauseElement:
    names = [f"id{number}" for number in range(_REMOVED_AT_ONCE)]
    if link.dialect.name != "mysql":
        return purges.delete().where(
            _row.id.in_([sa.bindparam(it, type_=sa.BigInteger) for it in names])
        )
    # A scan would wait for the rows that applications have not committed, and lock the gaps.
    listed = ", ".join(f":{it}" for it in names)
    return sa.text(f"DELETE p FROM {purges.name} p FORCE INDEX (PRIMARY) WHERE id IN ({listed})")
