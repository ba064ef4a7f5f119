"""The tags of the rows that one query, with its parameters, may read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from distrib.tracking.explaining import NotUnderstoodError
from distrib.tracking.queries.shapes import Operand, Shape, Use, shape_of
from distrib.tracking.queries.source import KnownTables
from distrib.tracking.tables.definitions import KeyKind
from distrib.tracking.tags import MOST_ROWS, bulk_tag, row_tag

_CAST = r"(?:::\w+)?"
_PLACEHOLDERS = {"percent": r"%(?:\([^)]*\))?[sbt]", "dollar": r"(?<![\w$])\$\d+"}
_LISTS = {
    style: re.compile(rf"%%|\bIN \(({it}{_CAST}(?:, {it}{_CAST})+)\)|{it}")
    for style, it in _PLACEHOLDERS.items()
}
_KEY_CASTS = {"", "::INTEGER", "::BIGINT", "::SMALLINT", "::UUID"}
_PAGING = re.compile(r"\b(LIMIT|OFFSET) \d+\b")
_INTEGER = re.compile(r"-?[0-9]{1,19}")
_LONGEST_REMEMBERED = 16_000


class Query(NamedTuple):
    shape: Shape
    text: str
    #: For $1, $2 and so on of the shape: the names or places of the parameters that it stands for.
    slots: list[list[str | int]]


def parse(sql: str, style: str | None) -> Query:
    """`style` is that of its placeholders, if it has any."""
    text, slots = (_remembered if len(sql) < _LONGEST_REMEMBERED else _generalized)(sql, style)
    if isinstance(shape := shape_of(text), str):
        raise NotUnderstoodError(shape)
    return Query(shape, text, slots)


def _generalized(sql: str, style: str | None) -> tuple[str, list[list[str | int]]]:
    """So that queries which differ only in a list's length or in their page are parsed once."""
    slots: list[list[str | int]] = []
    places = iter(range(len(sql)))

    def name_of(placeholder: str) -> str | int:
        if style == "dollar":
            return int(placeholder[1:]) - 1
        return placeholder[2:-2] if "(" in placeholder else next(places)

    def numbered(placeholders: list[str]) -> str:
        slots.append([name_of(it) for it in placeholders])
        return f"${len(slots)}"

    def replace(found: re.Match[str]) -> str:
        assert style
        if not found[1]:
            return "%" if found[0] == "%%" else numbered([found[0]])
        items = re.findall(f"({_PLACEHOLDERS[style]})({_CAST})", found[1])
        casts = "".join(sorted({cast for _, cast in items} - _KEY_CASTS))
        return f"IN ({numbered([it for it, _ in items])}{casts})"

    text = _LISTS[style].sub(replace, sql) if style else sql
    return _PAGING.sub(r"\1 1", text), slots


_remembered = lru_cache(1024)(_generalized)


def tags_of(query: Query, params: Any, known: KnownTables) -> Iterator[tuple[str, list[str]]]:
    """For each mention of a table: its name, and the tags of its rows."""
    catalog, shape = known.catalog, query.shape
    for name in sorted((shape.calls & catalog.functions) | (shape.fields & catalog.row_functions)):
        raise NotUnderstoodError(f"it called {name}(), whose reads are not known")
    for symbol in catalog.symbols:
        if symbol.lower() in query.text.lower():
            raise NotUnderstoodError(f"it used {symbol}, behind which a function stands")
    given = params.values() if isinstance(params, Mapping) else params or ()
    for kind in set(map(type, given)):
        if hasattr(kind, "getquoted") and kind.__name__ == "AsIs":
            raise NotUnderstoodError("it passed SQL as a parameter")
    for use in shape.uses:
        yield use.table, _tags_of_use(use, known.keys_of(use.table), query, params)


def _tags_of_use(use: Use, keys: dict[str, KeyKind], query: Query, params: Any) -> list[str]:
    for column, kind in keys.items():
        if column in use.filters:
            with suppress(ValueError, LookupError, TypeError):  # it is not a plain key after all
                values = _values(use.filters[column], query, params)
                if len(values) <= MOST_ROWS:
                    rows = (row_tag(use.table, column, _key(it, kind)) for it in values)
                    return [bulk_tag(use.table), *rows]
    return [use.table]


def _values(operands: Sequence[Operand], query: Query, params: Any) -> list[Any]:
    values: list[Any] = []
    for it in operands:
        for value in [it] if isinstance(it, str) else (params[at] for at in query.slots[it - 1]):
            values += value if type(value) is list else [value]  # for = ANY
    return [it for it in values if it is not None]  # NULL equals no row


def _key(value: Any, kind: KeyKind) -> int | UUID:
    """As the trigger spells it. Raises ValueError if the server might take it for another."""
    if kind == "uuid" and isinstance(value, UUID | str):
        return UUID(str(value))
    if kind == "int" and isinstance(value, int) and not isinstance(value, bool | Enum):
        return int(value)
    if kind == "int" and type(value) is str and _INTEGER.fullmatch(value):
        return int(value)
    raise ValueError(value)
