"""`track=True`, through SQLAlchemy, with a real agent and an outside writer."""

import asyncio
import contextvars
import functools
import logging
import signal
import sys
import uuid
from contextlib import suppress
from types import MethodType, SimpleNamespace

import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from distrib.cache import serve_without_agent
from distrib.cache.layout import now
from distrib.tracking.queries.source import source_for
from distrib.tracking.tags import row_tag
from support.purges import engine_for
from support.waiting import wait_for
from support.watched import WatchedDatabase, asked

TOKEN = uuid.UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")
NAMELESS = [lambda: None]
SHOP = """
CREATE TABLE makers (id int PRIMARY KEY, name text);
CREATE TABLE products (
    id bigint PRIMARY KEY, maker_id int REFERENCES makers ON DELETE CASCADE,
    token uuid UNIQUE, price int);
CREATE INDEX ON products (maker_id);
"""
ROWS = f"""
TRUNCATE makers, products;
INSERT INTO makers VALUES (1, 'Ada'), (2, 'Bo');
INSERT INTO products VALUES (1, 1, '{TOKEN}', 10), (2, 1, NULL, 20), (3, 2, NULL, 30);
"""
UNSEEN = """
CREATE TABLE unwatched (id int);
CREATE VIEW cheap AS SELECT * FROM products WHERE price < 15;
CREATE TABLE guarded (id int); ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;
CREATE TABLE twin (id int); CREATE SCHEMA tenant; CREATE TABLE tenant.twin (id int);
CREATE TABLE paused (id int);
CREATE FUNCTION dearest() RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT max(price) FROM products';
CREATE FUNCTION stock(makers) RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM products';
CREATE FUNCTION near(int, int) RETURNS bool LANGUAGE sql AS 'SELECT count(*) > 0 FROM products';
CREATE OPERATOR <-> (FUNCTION = near, LEFTARG = int, RIGHTARG = int);
CREATE FUNCTION reprice() RETURNS void LANGUAGE sql AS 'UPDATE products SET price = 0';
"""


class Base(orm.DeclarativeBase):
    pass


class Maker(Base):
    __tablename__ = "makers"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]


class Product(Base):
    __tablename__ = "products"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    maker_id: orm.Mapped[int] = orm.mapped_column(sa.ForeignKey("makers.id"))
    price: orm.Mapped[int]
    maker: orm.Mapped[Maker] = orm.relationship()


@pytest.fixture(scope="module")
def shop(postgres, tmp_path_factory):
    with WatchedDatabase(postgres, tmp_path_factory.mktemp("shop")) as db:
        db.run(SHOP + UNSEEN)
        db.watch("makers", "products", "guarded", "public.twin", "paused")
        db.run("ALTER TABLE paused DISABLE TRIGGER USER")
        db.notice()
        yield db


@pytest.fixture
def db(shop):
    shop.run(ROWS)
    shop.settle()
    return shop


def apart(function, *args):
    """As another caller, whose writes are not this one's."""
    return contextvars.Context().run(function, *args)


def tracked_query(db, **options):
    return db.cache(**options).memoize(track=True)(db.read)


def outcome(call, *args):
    value, explanation = asked(call, *args)
    return value, explanation.outcome


def test_a_value_follows_its_rows_and_outlives_writes_to_others(db):
    read = tracked_query(db)
    price = "SELECT price FROM products WHERE id = %s", (1,)
    assert [outcome(read, *price) for _ in range(2)] == [([(10,)], "stored"), ([(10,)], "hit")]
    db.run("UPDATE products SET price = 21 WHERE id = 2"), db.settle()
    assert outcome(read, *price) == ([(10,)], "hit")
    db.run("UPDATE products SET price = 11 WHERE id = 1"), db.settle()
    assert outcome(read, *price) == ([(11,)], "stored")
    db.run("DELETE FROM makers WHERE id = 1"), db.settle()
    assert outcome(read, *price) == ([], "stored")


ONE, MAKER = {"products.*", "products.id=1"}, {"makers.*", "makers.id=2"}
WHOLE = {"products"}
NARROWING = [
    ("products WHERE id = 1", None, ONE),
    ("products p WHERE price > 0 AND ('01' = P.id)", None, ONE),
    ("public.products WHERE id IN (%s, %s)", (1, None), ONE),
    ("products WHERE id = ANY(%s::bigint[])", ([1],), ONE),
    ("products WHERE maker_id = 2 AND id = %(id)s", {"id": 1}, ONE),
    ("products WHERE (id, maker_id) IN ((1, 7))", None, ONE),
    ("products WHERE maker_id = 2", None, {"products.*", "products.maker_id=2"}),
    (
        "products WHERE token = %s",
        (TOKEN.hex,),
        {"products.*", row_tag("products", "token", TOKEN)},
    ),
    ("products p JOIN makers m ON m.id = 2 WHERE p.id = 1", None, ONE | MAKER),
    ("products p LEFT JOIN makers m ON p.id = 1 WHERE m.id = 2", None, WHOLE | MAKER),
    ("products a, products b WHERE a.id = 1", None, WHOLE | ONE),
    ("products WHERE id = 1 OR price = 20", None, WHOLE),
    ("products WHERE id NOT IN (1)", None, WHOLE),
    ("products WHERE id = 1 IS NOT TRUE", None, WHOLE),
    ("products WHERE price = 10", None, WHOLE),
    ("products WHERE id = %s", (1.0,), WHOLE),
    ("products WHERE id = 1.4::int", None, WHOLE),
    ("products WHERE id = ANY(%s)", (list(range(101)),), WHOLE),
    ("products p (price, a, b, id) WHERE p.id = 10", None, WHOLE),
    ("(SELECT * FROM products ORDER BY price LIMIT 1) p WHERE p.id = 1", None, WHOLE),
    ("makers WHERE EXISTS (SELECT FROM products p WHERE makers.id = 2)", None, WHOLE | {"makers"}),
    (
        "(WITH products AS (SELECT * FROM products) SELECT * FROM products WHERE id = 1) p",
        None,
        WHOLE,
    ),
    ("(WITH products AS (SELECT 1) SELECT * FROM products) p", None, set()),
]


def test_only_a_condition_that_every_row_must_pass_narrows(db):
    cache = db.cache()
    for source, params, expected in NARROWING:
        sql = f"SELECT count(*) FROM {source}"
        _, found = asked(cache.get_or_set, sql, lambda: db.read(sql, params), track=True)  # noqa: B023
        assert (sql, found.why, found.tags) == (sql, None, expected | {"distrib:watched"})


def test_a_uuid_is_purged_by_its_hash_and_shown_nowhere(db):
    read, query = tracked_query(db), ("SELECT price FROM products WHERE token = %s", (TOKEN,))
    assert str(TOKEN)[:8] not in str(asked(read, *query)[1])
    db.run("UPDATE products SET token = NULL WHERE id = 1"), db.settle()
    assert read(*query) == []


DOUBTS = {
    "SELECT * FROM unwatched": "unwatched, which is not a watched table",
    "SELECT * FROM cheap": "cheap, which is not a watched table",
    "SELECT count(*) FROM pg_class": "pg_class, which is not a watched table",
    "SELECT * FROM guarded": "row-level security",
    "SELECT * FROM twin": "namesake",
    "SELECT * FROM paused": "not enabled always",
    "SELECT DEAREST /* a comment */ ()": "called dearest()",
    "SELECT m.stock FROM makers m": "called stock()",
    "SELECT 1 <-> 2": "used <->",
    "SELECT random()": "called random()",
    "SELECT current_setting('TimeZone')": "called current_setting()",
    "SELECT current_user": "CURRENT_USER",
    "SELECT 1 FROM makers WHERE EXISTS (TABLE products)": "TABLE",
    "SELECT * FROM products FOR UPDATE": "locks rows",
    "SELECT 1; SELECT * FROM products": "no plain query",
    "WITH gone AS (DELETE FROM products WHERE false RETURNING id) SELECT * FROM gone": "no plain",
    "SHOW TimeZone": "no query: SHOW",
    "SELECT id FROM products ORDER BY id USING <": "does not parse",
}


def test_what_is_not_understood_is_not_cached_and_one_line_says_why(db, caplog):
    read = tracked_query(db)
    for sql, cause in DOUBTS.items():
        caplog.clear()
        with caplog.at_level(logging.WARNING, "distrib.tracking"):
            for _ in range(2):
                _, found = apart(asked, read, sql)
                assert (sql, found.outcome) == (sql, "uncached") and cause in found.why
        assert len(caplog.messages) <= 1
    assert caplog.messages == [f"WatchedDatabase.read is not cached: {found.why}"]


def test_an_extension_is_believed_and_a_users_cast_is_not(db):
    read = tracked_query(db)
    db.run("CREATE EXTENSION citext; CREATE EXTENSION pg_trgm; CREATE TYPE mood AS ENUM ('a')")
    db.run("CREATE FUNCTION rank_of(mood) RETURNS int LANGUAGE sql AS 'SELECT 1 FROM products'")
    db.run("CREATE CAST (mood AS int) WITH FUNCTION rank_of"), db.notice()
    try:
        assert asked(read, "SELECT max(name) FROM makers WHERE name %% %s", ("Ada",))[1].why is None
        assert "a cast's function" in asked(read, "SELECT 'a'::mood::integer")[1].why
    finally:
        db.run("DROP TYPE mood CASCADE"), db.notice()


def test_a_value_inherits_from_the_tracked_values_inside_it(db):
    cache, read = db.cache(), tracked_query(db)

    def outer(sql, track):
        return cache.get_or_set((sql, track), lambda: (read(sql), object), track=track)[0]

    name = "SELECT name FROM makers WHERE id = 1"
    assert read(name) == outer(name, True) == outer(name, False) == [("Ada",)]
    db.run("UPDATE makers SET name = 'Al' WHERE id = 1"), db.settle()
    assert outer(name, True) == outer(name, False) == [("Al",)]
    assert "unwatched" in asked(outer, "SELECT * FROM unwatched", True)[1].why
    assert cache.delete((name, True)) and asked(outer, name, True)[1].outcome == "stored"


def test_a_value_lives_ten_minutes_or_its_ttl_and_is_not_provisional(db):
    for options, seconds in ({}, 600), ({"ttl": "1h"}, 3600):
        cache = db.cache(**options)
        cache.get_or_set("all", lambda: db.read("SELECT * FROM products"), track=True)
        (entry,) = cache._entries.values()
        assert seconds - 60 < entry.expires - now() <= seconds


def test_a_caller_reads_its_own_write_before_the_purge_is_back(db):
    read = tracked_query(db)
    price, name = "SELECT price FROM products WHERE id = 1", "SELECT name FROM makers WHERE id = 1"

    def write_and_read():
        read(price), read(name)
        db.node.freeze()
        try:
            with db.engine.begin() as connection:
                connection.exec_driver_sql("UPDATE products SET price = 11 WHERE id = 1")
                assert apart(outcome, read, price) == ([(10,)], "hit")
            assert outcome(read, name)[1] == "hit"
            assert read(price) == [(11,)]
            with db.engine.begin() as connection:  # it cascades
                connection.exec_driver_sql("DELETE FROM makers WHERE id = 2")
            assert read("SELECT count(*) FROM products") == [(2,)]
        finally:
            db.node.signal(signal.SIGCONT)
        wait_for(lambda: outcome(read, price) == ([(11,)], "hit"))

    read("SELECT count(*) FROM products")
    apart(write_and_read)


def test_a_caller_reads_its_own_change_before_a_flush_and_all_through_a_transaction(db):
    cache = db.cache()

    @cache.memoize(key=lambda session: (), track=True)
    def total(session):
        return session.scalar(sa.select(sa.func.sum(Product.price)))

    def write_and_read():
        with orm.Session(db.engine) as session:
            assert total(session) == 60
            session.add(Product(id=4, maker_id=1, price=1))
            assert total(session) == 61
            flushed_at = now()
            wait_for(lambda: (source_for(cache).lease_start() or 0) > flushed_at)
            assert total(session) == 61
            session.rollback()
            assert outcome(total, session) == (60, "hit")

    apart(write_and_read)


def test_a_flask_requests_write_costs_its_threads_next_request_no_hit(db, monkeypatch):
    read, requests = tracked_query(db), [object()]
    request = SimpleNamespace(_get_current_object=lambda: requests[-1])
    flask = SimpleNamespace(has_request_context=lambda: True, request=request)
    monkeypatch.setitem(sys.modules, "flask", flask)
    price = "SELECT price FROM products WHERE id = 1"

    def write():
        with db.engine.begin() as connection:
            connection.exec_driver_sql("UPDATE products SET price = 21 WHERE id = 2")

    def serve():
        read(price)
        write()
        assert outcome(read, price)[1] == "stored"
        requests.append(object())
        assert outcome(read, price)[1] == "hit"

    db.node.freeze()
    try:
        apart(serve)
    finally:
        db.node.signal(signal.SIGCONT)


def test_a_fallback_for_an_error_of_the_database_is_not_cached(db):
    @db.cache().memoize(track=True)
    def price():
        try:
            return db.read("SELECT price / 0 FROM products")
        except sa.exc.DataError:
            return None

    def connect():
        with suppress(sa.exc.TimeoutError):
            engine.connect()

    assert "DivisionByZero" in asked(price)[1].why
    engine = sa.create_engine(db.engine.url, pool_size=1, max_overflow=0, pool_timeout=0.01)
    with engine.connect():
        assert "no connection" in asked(db.cache().get_or_set, 1, connect, track=True)[1].why
    engine.dispose()


def test_a_look_at_the_database_that_fails_leaves_the_transaction_usable(db, postgres):
    right = "EXECUTE ON FUNCTION pg_control_system()"
    postgres.sql(f"CREATE ROLE {(role := f'r{uuid.uuid4().hex}')}")
    login = db.engine.url.username  # the agent's too, so it keeps the right
    postgres.sql(f"GRANT {right} TO {login}; REVOKE {right} FROM PUBLIC", db.url)
    postgres.sql(f"GRANT {role} TO {login}; GRANT SELECT ON makers TO {role}", db.url)
    engine = sa.create_engine(db.engine.url, connect_args={"options": f"-c role={role}"})
    with engine.connect() as connection:
        count = functools.partial(connection.scalar, sa.text("SELECT count(*) FROM makers"))
        value, found = asked(db.cache().get_or_set, "count", count, track=True)
    engine.dispose()
    assert value == 2 and "InsufficientPrivilege" in found.why


def test_orm_objects_are_detached_without_an_agent_too(db):
    with serve_without_agent(), orm.Session(db.engine) as session:
        product = db.cache().get_or_set(1, lambda: session.get(Product, 1), track=True)
        assert (product.price, orm.object_session(product)) == (10, None)


@pytest.mark.parametrize("write", ["UPDATE products SET price = 0", "SELECT reprice()"])
def test_nothing_uncommitted_is_cached(db, write):
    cache, sql = db.cache(), "SELECT max(price) FROM products"

    def write_and_read():
        with db.engine.connect() as connection:
            connection.exec_driver_sql(write)
            return cache.get_or_set("max", lambda: connection.scalar(sa.text(sql)), track=True)

    assert apart(write_and_read) == 0
    assert cache.get_or_set("max", lambda: db.read(sql)[0][0], track=True) == 30


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_each_caller_gets_orm_objects_of_its_own(db, driver):
    engine = sa.create_engine(db.engine.url.set(drivername=f"postgresql+{driver}"))

    @db.cache().memoize(track=True)
    def products(*ids):
        with orm.Session(engine) as session:
            query = sa.select(Product).where(Product.id.in_(ids)).order_by(Product.id)
            return session.scalars(query.options(orm.selectinload(Product.maker))).all()

    first, found = asked(products, 1, 2)
    assert found.tags >= {"products.id=1", "products.id=2", "makers.id=1"}
    first[0].price = 99
    again, found = asked(products, 1, 2)
    assert (found.outcome, again[0].price, again[0].maker.name) == ("hit", 10, "Ada")
    engine.dispose()


def test_objects_from_before_the_computation_leave_it_uncached(db):
    cache = db.cache()

    def why(compute):
        return asked(cache.get_or_set, object(), compute, track=True)[1].why

    def in_one_session():
        with orm.Session(db.engine) as session:
            product = session.get(Product, 1)
            assert why(lambda: session.get(Product, 3).maker.name) is None
            assert "had loaded before" in why(lambda: session.get(Product, 1).price)
            assert product.maker.name == "Ada"
            query = sa.select(Product).where(Product.id == 1)
            assert "relationships" in why(lambda: session.scalar(query).maker.name)
            price = cache.memoize(track=True)(lambda it: it.price)
            assert "pass its id" in asked(price, product)[1].why
            assert "pass its id" in why(functools.partial(lambda it: 1, it={"a": [product]}))
            assert "pass its id" in why(MethodType(lambda it: it.price, product))
            assert "pickled" in why(lambda: lambda: product.price)
            assert "0x" not in why(lambda: NAMELESS)

    apart(in_one_session)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_async_sessions_are_tracked_and_tasks_are_kept_apart(db, driver):
    engine = create_async_engine(db.engine.url.set(drivername=f"postgresql+{driver}"))
    runs = []

    @db.cache().memoize(track=True)
    async def price(id):
        runs.append(id)
        async with AsyncSession(engine) as session:
            return await session.scalar(sa.select(Product.price).where(Product.id.in_([id, 9])))

    async def main():
        assert await asyncio.gather(price(1), price(3), price(1)) == [10, 30, 10]
        db.run("UPDATE products SET price = 11 WHERE id = 1"), db.settle()
        assert await asyncio.gather(price(1), price(3)) == [11, 30]
        await engine.dispose()

    asyncio.run(main())
    assert runs == [1, 3, 1]


def test_another_database_or_a_missing_agent_caches_nothing(db, postgresql_url, sqlite_url):
    def why(engine, cache):
        def read():
            with engine.begin() as connection:
                return connection.scalar(sa.text("SELECT count(*) FROM products"))

        return asked(cache.get_or_set, "count", read, track=True)[1].why

    def copy_to(engine):
        with engine.begin() as connection:
            connection.exec_driver_sql("CREATE TABLE products (id int)")

    for url, cause in (postgresql_url, "another database"), (sqlite_url, "sqlite"):
        with engine_for(url) as engine:
            apart(copy_to, engine)
            assert cause in why(engine, db.cache())
    with serve_without_agent():
        assert "no agent" in why(db.engine, db.cache())
