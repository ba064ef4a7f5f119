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
#: Django's prefetches put each item in parentheses.
_ITEMS = {style: rf"(?:{it}{_CAST}|\({it}{_CAST}\))" for style, it in _PLACEHOLDERS.items()}
_LISTS = {
    style: re.compile(rf"%%|\bIN \(({it}(?:, {it})+)\)|{_PLACEHOLDERS[style]}")
    for style, it in _ITEMS.items()
}
_KEY_CASTS = {"", "::INTEGER", "::BIGINT", "::SMALLINT", "::UUID"}
#: As PostgreSQL's lexer finds them. sqlglot's ends some strings and comments elsewhere.
_PIECES = re.compile(
    r"""(?P<kept> "[^"]*+" | '[-{}0-9a-fA-F]*+'(?!') )
    | (?P<string> '(?:[^']|'')*+' | (?<![\w$\x80-\U0010ffff]) (?:
        [eE]'(?:[^'\\] | \\. | '' | '(?:\s|--[^\n\r]*+)*+')*+'
        | (?P<tag>\$(?!\d)[\w\x80-\U0010ffff]*+\$) .*? (?P=tag) ))
    | (?P<comment> --[^\n\r]*+ | /\*(?:(?!/\*).)*?\*/ )
    | (?P<paging> \b(?:LIMIT|OFFSET)[ ] ) \d+\b
    | /\* | (?![\0-\x7f])\s""",
    re.VERBOSE | re.DOTALL,
)
_INTEGER = re.compile(r"-?[0-9]{1,19}")
_LONGEST_REMEMBERED = 16_000
_BIGINTS = range(-(2**63), 2**63)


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
    """So that queries which differ only in a list's length, a text or a page are parsed once."""
    slots: list[list[str | int]] = []
    places = iter(range(len(sql)))

    def name_of(placeholder: str) -> str | int:
        if style == "dollar":
            return int(placeholder[1:]) - 1
        return placeholder[2:-2] if "(" in placeholder else next(places)

    def numbered(placeholders: list[str]) -> str:
        slots.append([name_of(it) for it in placeholders])
        return f"${len(slots)} "

    def replace(found: re.Match[str]) -> str:
        assert style
        if not found[1]:
            return "%" if found[0] == "%%" else numbered([found[0]])
        items = re.findall(f"({_PLACEHOLDERS[style]})({_CAST})", found[1])
        casts = "".join(sorted({cast for _, cast in items} - _KEY_CASTS))
        return f"IN ({numbered([it for it, _ in items])}{casts})"

    text = _LISTS[style].sub(replace, sql) if style else sql
    return _PIECES.sub(_simplified, text), slots


def _simplified(piece: re.Match[str]) -> str:
    """Without comments, and without the contents of a string that can be no key."""
    if not piece.lastgroup:
        raise NotUnderstoodError("it ran a statement with a nested comment or an unusual space")
    simple = {"kept": piece[0], "string": "''", "comment": " ", "paging": f"{piece['paging']}1"}
    return simple[piece.lastgroup]


_remembered = lru_cache(1024)(_generalized)


def tags_of(query: Query, params: Any, known: KnownTables) -> Iterator[tuple[str, list[str]]]:
    """For each mention of a table: its name, and the tags of its rows."""
    catalog, shape = known.catalog, query.shape
    for name in sorted((shape.calls & catalog.functions) | (shape.fields & catalog.row_functions)):
        raise NotUnderstoodError(f"it called {name}(), whose reads are not known")
    for symbol in catalog.symbols:
        if symbol.lower() in query.text.lower():
            raise NotUnderstoodError(
                f"it used {symbol}, behind which an operator's or a cast's function may stand"
            )
    _check_params(params)
    for use in shape.uses:
        yield use.table, _tags_of_use(use, known.keys_of(use.table), query, params)


def _check_params(params: Any) -> None:
    """psycopg2 pastes an `AsIs` into the statement, from any depth."""
    if not isinstance(params, Mapping | Sequence | None):
        raise NotUnderstoodError("its parameters are neither a sequence nor a mapping")
    groups = [params.values() if isinstance(params, Mapping) else params or ()]
    seen = set[int]()
    for group in groups:
        kinds = {base.__name__ for kind in set(map(type, group)) for base in kind.__mro__}
        if "AsIs" in kinds:
            raise NotUnderstoodError("it passed SQL as a parameter")
        if kinds & {"list", "tuple"}:
            inner = {id(it): it for it in group if isinstance(it, list | tuple)}
            groups += [it for name, it in inner.items() if name not in seen]
            seen.update(inner)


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
    is_number = isinstance(value, int) and not isinstance(value, bool | Enum)
    is_digits = type(value) is str and _INTEGER.fullmatch(value)
    if kind == "int" and (is_number or is_digits) and int(value) in _BIGINTS:
        return int(value)
    raise ValueError(value)
