"""The table that applications insert purges into, and that an agent drains."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from distrib.registry.sql import versions
from distrib.registry.sql.connections.database import Database
from distrib.registry.sql.connections.link import Link, Step
from distrib.registry.sql.statements import PURGES_AT_ONCE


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
            reply = self._database.use(lambda link: link.one("schema_version"))
            self._exists = any(int(version) >= versions.WITH_PURGES for (version,) in reply.rows)
        return self._exists

    def params(self, rows: Sequence[PurgeRow]) -> list[dict[str, Any]]:
        return [row._asdict() | {"register": self._register} for row in rows]

    def add(self, rows: Sequence[PurgeRow]) -> None:
        params = self.params(rows)
        self._database.use(
            lambda link: link.run([Step(link.statement("insert_purge"), it) for it in params])
        )

    def read(self, limit: int) -> dict[int, PurgeRow]:
        """By id. There is no cursor, since a transaction may commit long after a later one."""
        params: dict[str, Any] = {"in_register": self._register, "limit": limit}
        rows = self._database.use(lambda link: link.one("select_purges", **params)).rows
        return {int(number): PurgeRow(*map(_as_text, texts)) for number, *texts in rows}

    def remove(self, ids: Sequence[int]) -> None:
        """Not flushed: if it is lost, they are purged again."""

        def work(link: Link) -> None:
            chunks = (ids[at : at + PURGES_AT_ONCE] for at in range(0, len(ids), PURGES_AT_ONCE))
            padded = ({f"id{n}": it[n % len(it)] for n in range(PURGES_AT_ONCE)} for it in chunks)
            link.run(
                [Step(link.statement("delete_purges"), params) for params in padded], durable=False
            )

        self._database.use(work)


def _as_text(value: object) -> str | None:
    """Bytes that are not UTF-8 become surrogates, which no valid scope has."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else None
