"""Parses a statement, without its values, into the tables that it reads and what narrows them.

A table is narrowed by a condition that every row must pass to reach the result: one of the
top-level ANDs of its own query's WHERE, or of an inner join's ON. Rows that fail it cannot matter.
"""

import string
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from distrib.errors import ConfigError
from distrib.tracking.explaining import NotUnderstoodError

try:
    from sqlglot import Dialect, TokenType, exp
except ImportError:
    raise ConfigError(
        "tracking needs sqlglot: install distrib with its [track] extra, as in "
        "pip install '.[track]'"
    ) from None

#: A parameter's number from 1, or a literal's text.
Operand = int | str

_POSTGRES = Dialect.get_or_raise("postgres")
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
#: Each reads what no query names, differs between logins or runs, or is more than a read.
_REFUSED_WORDS = frozenset(
    """table tablesample into current_user session_user system_user user current_role current_schema
    current_catalog""".split()  # noqa: SIM905
)
#: Other databases' keywords, which sqlglot would not take for the name of a table or an alias.
_NO_KEYWORDS = frozenset(["anti", "asof", "describe", "qualify", "semi", "straight_join"])
_TEXTS = {TokenType.STRING, TokenType.IDENTIFIER}
_MORE_THAN_READS = exp.DML, exp.DDL, exp.Command, exp.Lock
_KEY_TYPES = "smallint", "int", "bigint", "uuid", "array"
_LONGEST = 100_000
_NAME_BYTES = 63


class Use(NamedTuple):
    """One mention of a table."""

    table: str
    #: By column, the values of which it must have one.
    filters: dict[str, list[Operand]]


class Shape(NamedTuple):
    uses: list[Use]
    #: The words that may name any function.
    calls: frozenset[str]
    #: The words after a dot, which may name a function of a row.
    fields: frozenset[str]


@lru_cache(2048)
def shape_of(text: str) -> Shape | str:
    """Or why it is not understood."""
    try:
        return _parse(text)
    except NotUnderstoodError as error:
        return str(error)
    except Exception:  # sqlglot raises more than its own errors, as for a function's arguments
        return "it ran a statement that does not parse"


def _parse(text: str) -> Shape:
    if len(text) > _LONGEST:
        raise NotUnderstoodError(f"it ran a statement of over {_LONGEST:,} characters")
    tokens = _POSTGRES.tokenize(text)
    calls, fields = set(), set()
    for before, it in pairwise(tokens):
        word = "" if it.token_type in _TEXTS else it.text.lower()
        if it.token_type == TokenType.L_PAREN:
            calls.add(_folded(before.text, before.token_type == TokenType.IDENTIFIER))
        elif before.token_type == TokenType.VALUES:
            before.token_type = TokenType.VAR
        if before.token_type == TokenType.DOT:
            fields.add(_folded(it.text, it.token_type == TokenType.IDENTIFIER))
        elif word in _REFUSED_WORDS:
            raise NotUnderstoodError(f"it ran a statement with {word.upper()}")
        if word in _NO_KEYWORDS:
            it.token_type = TokenType.VAR
    trees = [it for it in _POSTGRES.parser().parse(tokens, text) if it is not None]
    trees = [it for it in trees if not isinstance(it, exp.Semicolon)]
    # U&"…" spells a name with escapes.
    if len(trees) != 1 or trees[0].find(*_MORE_THAN_READS) or 'u&"' in text.lower():
        raise NotUnderstoodError("it ran a statement that is no plain query, or that locks rows")
    filters = {
        id(table): it for query in trees[0].find_all(exp.Select) for table, it in _narrowed(query)
    }
    uses = [
        Use(_name(it.this), filters.get(id(it), {}))
        for it in trees[0].find_all(exp.Table)
        if not (isinstance(it.this, exp.Func) or _is_cte(it))
    ]
    calls |= set(_fields_of_values(trees[0], calls))
    return Shape(uses, frozenset(calls), frozenset(fields))


def _fields_of_values(tree: Any, calls: set[str]) -> Iterator[str]:
    """`(x).f` is `f(x)` for any function, and so is `x.f` if `x` is a function's result in FROM."""
    results = calls | {
        _name(alias.this)
        for alias in tree.find_all(exp.TableAlias)
        if alias.this and (isinstance(alias.parent, exp.Func) or _is_call(alias.parent))
    }
    for it in tree.find_all(exp.Dot, exp.Column):
        qualifier = it.args.get("table")
        if isinstance(it, exp.Dot) or (qualifier and _name(qualifier) in results):
            field = it.expression or it.this
            if isinstance(field, exp.Identifier):
                yield _name(field)


def _is_call(source: Any) -> bool:
    return isinstance(source.this, exp.Func | exp.Dot)


def _name(identifier: Any) -> str:
    if not isinstance(identifier, exp.Identifier):
        raise NotUnderstoodError("it ran a statement that does not parse")
    return _folded(identifier.name, identifier.quoted)


def _folded(name: str, is_quoted: bool) -> str:
    """As the server knows it."""
    name = name if is_quoted else name.translate(_LOWER)
    return name.encode()[:_NAME_BYTES].decode(errors="ignore")


def _is_cte(table: exp.Table) -> bool:
    """Inside a WITH that is not recursive, only the earlier names are known."""
    if table.args.get("db"):
        return False
    name, node = _name(table.this), table
    while parent := node.parent:
        if isinstance(parent, exp.With):
            known = parent.expressions[: None if parent.recursive else node.index or 0]
        else:
            clause = parent.args.get("with_")
            known = clause.expressions if clause and clause is not node else []
        if any(_name(it.args["alias"].this) == name for it in known):
            return True
        node = parent  # type: ignore[assignment]
    return False


def _narrowed(query: exp.Select) -> Iterator[tuple[exp.Table, dict[str, list[Operand]]]]:
    first, joins = query.args.get("from_"), query.args.get("joins") or []
    if not first:
        return
    where = query.args.get("where")
    # After a comma, an ON cannot see the earlier tables, and their names mean an outer query's.
    has_comma = any(not any(map(it.args.get, ("on", "using", "kind", "method"))) for it in joins)
    ons = [None if has_comma or it.side else it.args.get("on") for it in joins]
    for place, table in enumerate([first.this, *(it.this for it in joins)]):
        alias = table.args.get("alias")
        if not (isinstance(table, exp.Table) and isinstance(table.this, exp.Identifier)):
            continue
        if table.args.get("joins") or (alias and alias.columns):  # those rename its columns
            continue
        own_name, filters = _name(alias.this if alias else table.this), {}
        for condition in filter(None, [where and where.this, *ons[max(place - 1, 0) :]]):
            for column, operands in _comparisons(condition):
                qualifier = column.args.get("table")
                if (_name(qualifier) == own_name) if qualifier else not joins:
                    filters[_name(column.this)] = operands
        yield table, filters


def _comparisons(condition: Any) -> Iterator[tuple[exp.Column, list[Operand]]]:
    conditions = [condition]
    for it in conditions:
        pairs: list[tuple[Any, list[Any]]] = []
        parts = {name for name, value in it.args.items() if value}
        if isinstance(it, exp.And):
            conditions += [it.this, it.expression]
        elif isinstance(it, exp.Paren):
            conditions.append(it.this)
        elif isinstance(it, exp.In) and parts == {"this", "expressions"}:
            pairs = _by_column(it.this, it.expressions)
        elif isinstance(it, exp.EQ) and isinstance(it.expression, exp.Any):
            array = _unwrapped(it.expression.this)
            pairs = [(it.this, array.expressions if isinstance(array, exp.Array) else [array])]
        elif isinstance(it, exp.EQ):
            pairs = _by_column(it.this, [it.expression]) + _by_column(it.expression, [it.this])
        for column, values in pairs:
            operands = [found for value in values if (found := _operand(value)) is not None]
            is_plain = isinstance(column, exp.Column) and isinstance(column.this, exp.Identifier)
            if is_plain and not column.args.get("db") and len(operands) == len(values):
                yield column, operands


def _by_column(left: Any, values: list[Any]) -> list[tuple[Any, list[Any]]]:
    """Takes `(a) IN ((1), (2))` and `(a, b) IN ((1, 2), (3, 4))` apart."""
    rows = [left, *values]
    if all(isinstance(it, exp.Tuple) and not it.find(exp.Star) for it in rows):
        places = zip(*(it.expressions for it in rows), strict=True)
        return [(column, others) for column, *others in places]
    return [(left.this if isinstance(left, exp.Paren) else left, values)]


def _unwrapped(value: Any) -> Any:
    """Without parentheses, and without casts that leave an integer or a UUID as it is."""
    while isinstance(value, exp.Paren) or (isinstance(value, exp.Cast) and _is_key_type(value.to)):
        value = value.this
    return value


def _is_key_type(kind: Any) -> bool:
    is_known = isinstance(kind, exp.DataType) and kind.is_type(*_KEY_TYPES)
    return is_known and all(map(_is_key_type, kind.expressions))


def _operand(value: Any) -> Operand | None:
    value = _unwrapped(value)
    if isinstance(value, exp.Parameter) and value.name.isdecimal():
        return int(value.name)
    if isinstance(value, exp.Neg) and isinstance(number := _operand(value.this), str):
        return f"-{number}"
    return str(value.this) if isinstance(value, exp.Literal) else None
