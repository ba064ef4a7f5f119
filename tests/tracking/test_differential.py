"""Tracking against PostgreSQL itself: after each write, every value must equal a fresh one.

The last tests try the SQL and the parameters that no generator would think of.

`DIFFERENTIAL_SEEDS=100-200 pytest -s tests/tracking/test_differential.py -k fresh` runs those seeds
in place of the usual ones, and prints the counts.
"""

import inspect
import os
import re
from collections import Counter
from contextlib import ExitStack
from decimal import Decimal
from enum import IntEnum
from functools import lru_cache, partial

import psycopg
import pytest
import sqlalchemy as sa
from psycopg2.extensions import AsIs
from sqlglot import Dialect

from distrib.tracking.explaining import NotUnderstoodError
from distrib.tracking.queries import reads, shapes
from distrib.tracking.tables import triggers
from support.generated.queries import Query, queries
from support.generated.schemas import schema
from support.generated.writes import Writer
from support.watched import WatchedDatabase, asked

#: A seed's writes include one of each kind.
QUERIES, WRITES = 160, 19
#: With their numbers of writes. They catch each planted bug early: new generators may need others.
SEEDS = {13: WRITES, 20: 4}
DRIVERS = {
    "format": ("psycopg", {}),
    "pyformat": ("psycopg2", {}),
    "numeric_dollar": ("psycopg", {"cursor_factory": psycopg.RawCursor}),
}


class StaleError(AssertionError):
    pass


class Trial:
    def __init__(self, db, stack):
        self.db, self.connections = db, {}
        db.run(f"ALTER DATABASE {db.engine.url.database} SET jit = off")  # it would take seconds
        for style, (driver, options) in DRIVERS.items():
            url = db.engine.url.set(drivername=f"postgresql+{driver}")
            engine = sa.create_engine(
                url, paramstyle=style, connect_args=options, isolation_level="AUTOCOMMIT"
            )
            stack.callback(engine.dispose)
            self.connections[style] = stack.enter_context(engine.connect())

    def create(self, seeds, prefix, *others):
        schemas = {seed: schema(seed, prefix) for seed in seeds}
        for tables in schemas.values():
            self.db.run(";".join(it for table in tables for it in table.definition))
        self.db.watch(f"{prefix}*", *others)
        return schemas

    def read(self, query):
        rows = self.connections[query.style].exec_driver_sql(query.sql, query.params)
        return Counter(map(tuple, rows))

    def run(self, seed, tables, only=""):
        """`only` picks queries by a pattern. It changes nothing else."""
        writer, cache = Writer(seed, tables, self.db.outside), self.db.cache()
        picked = [it for it in queries(seed, tables, QUERIES) if re.search(only, it.sql)]
        writes = SEEDS.get(seed, WRITES)
        counts, last = Counter(schemas=1, queries=len(picked), writes=writes), {}
        writer.fill()
        for step in range(writes + 1):
            table, statements = writer.write() if step else (tables[0], [])
            self.db.settle()
            for key, query in enumerate(picked):
                value, found = asked(cache.get_or_set, key, partial(self.read, query), track=True)
                # A miss has just been computed.
                fresh = self.read(query) if found.outcome == "hit" else value
                if value != fresh:
                    raise StaleError(f"seed {seed}, write {step}: {statements}\n{query}\n{found}")
                if step:
                    counts.update(["comparisons", found.outcome])
                    counts["changed"] += fresh != last[key]
                    by_row = {it[:-2] for it in found.tags if it.endswith(".*")}
                    counts["narrowed"] += found.outcome == "hit" and bool(by_row)
                    counts["spared"] += found.outcome == "hit" and table.name in by_row
                assert not (found.why or "").startswith("it "), (query, found.why)
                last[key] = fresh
        return counts


@pytest.fixture(scope="module")
def trial(postgres, tmp_path_factory):
    with WatchedDatabase(postgres, tmp_path_factory.mktemp("trial")) as db, ExitStack() as stack:
        yield Trial(db, stack)


@pytest.fixture(scope="module")
def schemas(trial):
    trial.db.run(ODD_SCHEMA)
    return trial.create(SEEDS, "s", "t")


def test_every_tracked_value_equals_a_fresh_one(trial, schemas):
    counts = Counter()
    if wanted := os.environ.get("DIFFERENTIAL_SEEDS"):
        seeds = range(*map(int, wanted.split("-")))
        for start in range(0, len(seeds), 10):
            batch = trial.create(seeds[start : start + 10], "more")
            counts += sum((trial.run(*it) for it in batch.items()), Counter())
            # Afterwards, since any change to the catalog ends all values.
            trial.db.run(f"DROP TABLE {', '.join(t.sql_name for it in batch.values() for t in it)}")
    else:
        for seed, tables in schemas.items():
            counts += trial.run(seed, tables)
    print(dict(counts))
    # Hits that depend on single rows are narrowed. Spared ones outlived a write to that very table.
    for name, share in {"hit": 0.4, "narrowed": 0.08, "spared": 0.015, "changed": 0.08}.items():
        assert counts[name] > share * counts["comparisons"], name


#: A function, its text, what replaces that, and a pattern for the queries that it may harm.
PLANTED = {
    "OR": (shapes._comparisons, "exp.And)", "exp.And | exp.Or)", " OR "),
    "NOT": (shapes._comparisons, "exp.Paren)", "exp.Paren | exp.Not)", "NOT "),
    "outer ON": (shapes._narrowed, " or it.side", "", "(LEFT|RIGHT|FULL) "),
    "qualifier": (shapes._narrowed, "_name(qualifier) == own_name", "True", "JOIN"),
    "renamed columns": (shapes._narrowed, "alias.columns", "False", r"\(k, id,"),
    "CTE": (shapes._is_cte, "None if parent.recursive else node.index or 0", "None", "WITH"),
    "first of a list": (reads._values, "slots[it - 1]", "slots[it - 1][:1]", r"IN \(+[%$]"),
    "bulk tag": (reads._tags_of_use, "bulk_tag(use.table), ", "", r"^[^J]*WHERE \S+ = \S+$"),
}


def plant(monkeypatch, function, old, new):
    module, source, made = inspect.getmodule(function), inspect.getsource(function), {}
    assert source.count(old) == 1
    exec(source.replace(old, new), vars(module), made)
    monkeypatch.setattr(module, function.__name__, made[function.__name__])


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_in_narrowing_is_caught(trial, schemas, monkeypatch, bug):
    *change, only = PLANTED[bug]
    plant(monkeypatch, *change)
    monkeypatch.setattr(reads, "shape_of", lru_cache(None)(shapes.shape_of.__wrapped__))
    with pytest.raises(StaleError):
        for seed, tables in schemas.items():
            trial.run(seed, tables, only)


def test_a_trigger_that_purges_only_new_values_is_caught(trial, monkeypatch):
    plant(monkeypatch, triggers._body, '"old_rows", "new_rows"', '"new_rows", "new_rows"')
    with pytest.raises(StaleError):
        for seed, tables in trial.create(SEEDS, "planted").items():
            trial.run(seed, tables, r"^[^J]*WHERE \S+ (=|IN) ")


LONGEST = "f" * 63
ODD_SCHEMA = f"""
CREATE TABLE t (id int PRIMARY KEY, k int, s text, u uuid UNIQUE); CREATE TABLE hidden (n int);
INSERT INTO t VALUES (1, 2, 'a', gen_random_uuid());
CREATE FUNCTION peek(int) RETURNS int LANGUAGE sql AS 'SELECT max(n) FROM hidden';
CREATE FUNCTION "Äb"() RETURNS int LANGUAGE sql AS 'SELECT peek(1)';
CREATE FUNCTION {LONGEST}() RETURNS int LANGUAGE sql AS 'SELECT peek(1)';
CREATE FUNCTION "a\u00a0abs"(int) RETURNS int LANGUAGE sql AS 'SELECT peek(1)';
"""


@pytest.fixture(scope="module")
def odd(trial, schemas):
    """Returns the value and the explanation of one tracked query."""
    cache = trial.db.cache()

    def ask(sql, params=None, style="format"):
        read = partial(trial.read, Query(sql, style, params))
        return asked(cache.get_or_set, object(), read, track=True)

    return ask


UNSEEN = "OR EXISTS (SELECT FROM hidden)"
HIDING = [
    f"t WHERE id = 1 /*/* */ -- */ {UNSEEN}",
    f"t WHERE s = E'a'\n'\\' --' {UNSEEN}",
    f"t WHERE s = s||/* -- */'a' {UNSEEN}",
    f"t WHERE k = k#--'\n-1 {UNSEEN} --'",
    f"t WHERE s = '\\' {UNSEEN} --'",
    f"t WHERE s = name'\\' {UNSEEN} --'",
    f"t WHERE s = $a$ $$ $a$ {UNSEEN} OR s = $a$ $$ $a$",
    f"t WHERE id = 1 --\r {UNSEEN}",
    "t WHERE k = ÄB()",
    f"t WHERE k = {LONGEST}g()",
    "t ORDER BY k, a\u00a0abs(1)",
    "t WHERE k = (id).peek",
    "t WHERE s = ('TimeZone'::text).current_setting",
    "generate_series(1, 2) g WHERE g.peek = 1",
    "unnest(ARRAY[1]) WHERE unnest.peek = 1",
    "t, LATERAL pg_catalog.abs(k) g WHERE g.peek = 1",
]


def test_no_spelling_hides_a_table_or_a_function(odd):
    assert [it for it in HIDING if not odd(f"SELECT 1 FROM {it}")[1].why] == []


ONE = {"t.*", "t.id=1"}
SPELLINGS = [
    ("id = -1", None, {"t.*", "t.id=-1"}),
    ("id = - -1", None, {"t"}),
    ("id = '1'\n'2'", None, {"t"}),
    ("id = E'\\x31'", None, {"t"}),
    ("(t.id) IN ((%s), (%s))", (1, 2), ONE | {"t.id=2"}),
    ("(k, id) IN ((%s, %s), (3, 1))", (2, 1), ONE),
    ("(id, k) = (1, 2)", None, ONE),
    ("(t.*, id, k) = (1, 2, 'a', NULL, 1, 2)", None, {"t"}),
    ("(id, k) = ANY (ARRAY[(1, 2)])", None, {"t"}),
    ("s <> '%%s' /* %%s */ AND id = %s", (1,), ONE),
    ("id = ANY (%s)", ([[1], [2]],), {"t"}),
    ("id = %s", (10**4000,), {"t"}),
]


def test_each_spelling_of_a_key_narrows_to_its_rows_or_not_at_all(odd):
    for where, params, tags in SPELLINGS:
        _, found = odd(f"SELECT 1 FROM t WHERE {where}", params)
        assert (where, found.why, found.tags - {"distrib:watched"}) == (where, None, tags)


def test_a_keyword_that_the_server_takes_for_a_name_is_one(trial):
    def uses(sql):
        try:
            return reads.parse(f"SELECT 1 FROM {sql}", None).shape.uses
        except NotUnderstoodError:
            return None

    reserved = trial.db.run("SELECT word FROM pg_get_keywords() WHERE catcode IN ('R', 'T')")
    keywords = Dialect.get_or_raise("postgres").tokenizer_class.KEYWORDS
    for word in {it.lower() for it in keywords if it.isidentifier()} - {it for (it,) in reserved}:
        assert uses(f"t, {word} x") in (None, [("t", {}), (word, {})])
        assert uses(f"t {word} JOIN t x ON t.id = 1") in (None, [("t", {})] * 2), word
        assert uses(f"t {word} (k, id) WHERE id = 1") in (None, [("t", {})]), word


def test_no_parameter_makes_tracking_raise(trial, odd):
    def outcome(read, *query):
        try:
            return read(*query)
        except Exception as error:
            return type(error)

    values = [None, True, 1.5, Decimal("NaN"), IntEnum("Level", "LOW").LOW, -(10**5000), b"1", {}]
    values += ["", " 1", "1_0", "\u0661", "9" * 5000, "\0", "\ud800", "{1}", "a b", object()]
    values += [[], [None], [[1], 2], ["x", 1], (1,), range(2)]
    for style, placeholder in ("format", "%s"), ("pyformat", "%(it)s"):
        for where in "id = {}", "u IN ({0}, {0})", "id = ANY ({})":
            sql = f"SELECT id FROM t WHERE {where.format(placeholder)}"
            for it in values:
                params = {"it": it} if style == "pyformat" else (it,) * sql.count("%s")
                tracked = outcome(lambda *query: odd(*query)[0], sql, params, style)
                assert tracked == outcome(trial.read, Query(sql, style, params)), sql
    assert outcome(odd, "SELECT levenshtein_less_equal()") is sa.exc.ProgrammingError
    _, found = odd("SELECT 1 IN %(it)s", {"it": (1, AsIs("peek(1)"))}, "pyformat")
    assert found.why == "it passed SQL as a parameter"
