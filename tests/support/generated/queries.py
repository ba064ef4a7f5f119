"""Queries whose rows depend on the data alone. Each has the columns of a table, so they nest.

Names are drawn from few, so that aliases and CTEs often hide a table or an outer query's alias.
"""

import re
from random import Random
from typing import NamedTuple

from support.generated.schemas import COLUMNS, NUMBERS, literal, values_of

_PLACEHOLDERS = {"format": "%s", "pyformat": "%(p{})s", "numeric_dollar": "${}"}
_ALL = ", ".join(COLUMNS)
_SIDES = ["", "INNER ", "LEFT ", "LEFT OUTER ", "RIGHT ", "FULL "]
#: Each would change the query's meaning if it were taken for SQL.
_NOISE = [
    "/* OR true */ true",
    "-- it's\n true",
    r"E'\' OR ' <> ''",
    r"'\' <> '--'",
    "$q$ ' $$ $q$ <> '/*'",
]


class Query(NamedTuple):
    sql: str
    #: As DB-API names that of its placeholders.
    style: str
    params: tuple | dict | None


class Scope(NamedTuple):
    #: The outer queries' names for their sources.
    aliases: tuple = ()
    ctes: tuple = ()
    depth: int = 0

    def inside(self, *aliases):
        return Scope((*self.aliases, *aliases), self.ctes, self.depth + 1)


def queries(seed, tables, count):
    rng = Random(f"queries {seed}")
    return [_Builder(rng, tables).finished() for _ in range(count)]


class _Builder:
    def __init__(self, rng, tables):
        self.rng, self.pick = rng, rng.choice
        self.tables = [it.sql_name for it in tables]
        self.values = []
        self.has_params = self.chance(0.8)
        #: How many more joins and subqueries it may have. Small queries show faults best.
        self.room = self.pick([0, 0, 1, 1, 1, 2, 2, 3, 4])

    def chance(self, share):
        return self.rng.random() < share

    def grows(self, share):
        does = self.room > 0 and self.chance(share)
        self.room -= does
        return does

    def finished(self):
        style, params = self.pick(list(_PLACEHOLDERS)), []

        def placeholder(found):
            params.append(self.values[int(found[1])])
            return _PLACEHOLDERS[style].format(len(params))

        sql = re.sub(r"<(\d+)>", placeholder, self.query(Scope()))
        named = {f"p{number}": it for number, it in enumerate(params, 1)}
        return Query(sql, style, (named if style == "pyformat" else tuple(params)) or None)

    def given(self, value):
        if not (self.has_params and self.chance(0.9)):
            return literal(value)
        self.values.append(value)
        return f"<{len(self.values) - 1}>"

    def value(self, column):
        value = self.pick(values_of(column))
        if self.chance(0.15):
            spelled = value.hex.upper() if column == "u" else f"{value:03}"
            return self.given(self.pick([str(value), spelled, None]))
        casts = ["::UUID"] if column == "u" else ["::INTEGER", "::int8", "::numeric", " + 1"]
        return self.given(value) + (self.pick(casts) if self.chance(0.15) else "")

    def query(self, scope):
        if self.grows(0.15):
            return self.with_ctes(scope)
        if self.grows(0.08):
            operator = self.pick(["UNION", "UNION ALL", "INTERSECT", "EXCEPT"])
            return f"({self.query(scope)}) {operator} ({self.query(scope)})"
        return self.select(scope)

    def with_ctes(self, scope):
        names = self.rng.sample([*self.tables, "w"], self.pick([1, 2]))
        if self.chance(0.25):
            name, other = names[0], self.pick([it for it in self.tables if it != names[0]])
            first = f"SELECT {_ALL} FROM {other} x WHERE {self.comparison('x.')}"
            step = f'SELECT x.* FROM {other} x JOIN {name} y ON x."Ref" = y.id'
            rest = self.select(scope._replace(ctes=(*scope.ctes, name)))
            return f"WITH RECURSIVE {name} AS ({first} UNION {step}) {rest}"
        parts = []
        for name in names:
            parts.append(f"{name} AS ({self.select(scope.inside())})")
            scope = scope._replace(ctes=(*scope.ctes, name))
        return f"WITH {', '.join(parts)} {self.select(scope)}"

    def select(self, scope):
        aliases = []
        sources = self.joined(scope, aliases)
        while self.grows(0.15):
            sources += f", {self.joined(scope, aliases)}"
        where = f" WHERE {self.condition(scope, aliases)}" if self.chance(0.9) else ""
        keys = [f"{self.pick(aliases)}.{it}" for it in COLUMNS[:-1]]
        total = " + ".join(f"coalesce({it}.v, -1)" for it in aliases)
        if self.grows(0.08):
            total += f" + (SELECT count(*) + coalesce(sum(v), 0) FROM {self.inner(scope, aliases)})"
        start, end = "SELECT", ""
        match self.rng.randrange(12):
            case 0:
                total, end = f"sum({total})", " GROUP BY 1, 2, 3, 4"
            case 1:
                total = f"max({total})"
                end = f" GROUP BY 1, 2, 3, 4 HAVING {keys[0]} = {self.value('id')} OR count(*) > 1"
            case 2:
                total = f"sum({total}) OVER (ORDER BY {keys[0]})"
            case 3:
                start = "SELECT DISTINCT"
            case 4:
                start, end = f"SELECT DISTINCT ON ({keys[0]})", " ORDER BY 1, 2, 3, 4, 5"
            case 5:
                end = f" ORDER BY 5, 1, 2, 3, 4 LIMIT 2 OFFSET {self.pick([0, 1])}"
        return f"{start} {', '.join(keys)}, ({total})::int AS v FROM {sources}{where}{end}"

    def inner(self, scope, aliases):
        return f"({self.query(scope.inside(*aliases))}) q"

    def joined(self, scope, aliases):
        """It adds to `aliases`. Its ONs see only those that it adds, and the outer queries'."""
        start = len(aliases)
        text = self.source(scope, aliases)
        while self.grows(0.5):
            left, side = aliases[start:], self.pick(_SIDES)
            if self.grows(0.15):
                nested = self.source(scope, aliases), self.source(scope, aliases)
                right = self.pick(["({} CROSS JOIN {})", "{} LEFT JOIN {} USING (k)"])
                right = right.format(*nested)
            elif self.chance(0.15):
                subquery = self.query(scope.inside(*aliases))
                side = self.pick(["", "LEFT "])
                right = f"LATERAL ({subquery}) {self.alias(scope, aliases)}"
            else:
                right = self.source(scope, aliases)
                if self.chance(0.1):
                    text += f" CROSS JOIN {right}"
                    continue
                if len(left) == 1 and self.chance(0.15):
                    text += f" {side}JOIN {right} USING ({self.pick(COLUMNS[:-1])})"
                    continue
            on = [f"{self.pick(left)}.{self.pick(NUMBERS)} = {aliases[-1]}.{self.pick(NUMBERS)}"]
            if self.chance(0.7):
                on = on if side == "FULL " or self.chance(0.5) else []
                on.append(f"({self.condition(scope, aliases[start:], is_on=True)})")
            text += f" {side}JOIN {right} ON {' AND '.join(on)}"
        return text

    def alias(self, scope, aliases):
        names = ["x", "y", '"X"', "z", *self.tables[:2], *scope.aliases * 4]
        aliases.append(self.pick([it for it in names if it not in aliases]))
        return aliases[-1]

    def source(self, scope, aliases):
        if self.grows(0.1):
            return f"({self.query(scope.inside())}) {self.alias(scope, aliases)}"
        name = self.pick([*self.tables, *scope.ctes * 6])
        spelled = name if name.startswith('"') or self.chance(0.8) else name.upper()
        if name != "w" and self.chance(0.1):
            spelled = self.pick(["public.", "ONLY "]) + spelled
        if name not in aliases and self.chance(0.3):
            aliases.append(name)
            return spelled
        renamed = ' (k, id, "Ref")' if self.chance(0.15) else ""
        return f"{spelled} {self.pick(['', 'AS '])}{self.alias(scope, aliases)}{renamed}"

    def condition(self, scope, aliases, is_on=False):
        def part():
            return self.condition(scope, aliases, is_on)

        def prefix():
            if len(aliases) == 1 and not is_on and self.chance(0.3):
                return ""
            return f"{self.pick([*aliases, *aliases, *scope.aliases])}."

        if self.grows(0.25):
            negation, column = self.pick(["", "", "NOT "]), self.pick(NUMBERS)
            subquery = self.inner(scope, aliases)
            if self.chance(0.5):
                return f"{negation}EXISTS {subquery.removesuffix(' q')}"
            return f"{prefix()}{column} {negation}IN (SELECT {column} FROM {subquery})"
        match self.rng.randrange(24):
            case 0 | 1:
                return f"{part()} AND {part()}"
            case 2 | 3:
                return f"{part()} OR {part()}"
            case 4 | 5:
                return self.pick(["NOT {}", "NOT ({})"]).format(part())
            case 6:
                test = self.pick(["IS NOT TRUE", "IS FALSE", "IS NULL", "IS DISTINCT FROM true"])
                return f"{self.comparison(prefix())} {test}"
            case 7:
                return f"{self.pick(_NOISE)} AND ({part()})"
            case 8:
                return f"{prefix()}v BETWEEN 10 AND {self.given(90)} AND {part()}"
            case 9:
                return f"{prefix()}{self.pick(NUMBERS)} = {prefix()}{self.pick(NUMBERS)}"
        return self.comparison(prefix())

    def comparison(self, prefix):
        column = self.pick(COLUMNS[:-1])
        name, count = prefix + column, self.pick([1, 2, 2, 3])

        def listed(form="{}"):
            return ", ".join(form.format(self.value(column)) for _ in range(count))

        match self.rng.randrange(14):
            case 0 | 1 | 2:
                return f"{name} IN ({listed()})"
            case 3:
                return f"{name} NOT IN ({listed()})"
            case 4 | 5:
                array = self.given(self.rng.sample(values_of(column), count))
                return f"{name} {self.pick(['= ANY', '= ANY', '= ALL', '<> ANY'])}({array})"
            case 6:
                return f"{name} {self.pick(['<', '<>', '>='])} {self.value(column)}"
            case 7:
                return f"{self.value(column)} = {name}"
            case 8:
                return f"({name}) IN ({listed('({})')})"
            case 9:
                return f"({prefix}k, {name}) IN ({listed(f'({self.value(NUMBERS[2])}, {{}})')})"
        return f"{name} = {self.value(column)}"
