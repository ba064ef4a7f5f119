"""Migrations and restores work on watched tables, and leave no tracked value stale."""

import subprocess
import sys
from urllib.parse import urlsplit

import psycopg
import pytest
import sqlalchemy as sa

from distrib import Config
from distrib.fleet.store.purges import BATCH
from distrib.tracking.tables.watching import open_tables
from support.cluster import Cluster
from support.nodes import QUICK
from support.processes import Child
from support.servers import PASSWORD, database_of
from support.waiting import wait_for
from support.watched import WatchedDatabase, asked

ITEMS = """
CREATE TABLE items (id int PRIMARY KEY, price int); INSERT INTO items VALUES (1, 10), (2, 20);
CREATE TABLE spare (id int PRIMARY KEY, price int); INSERT INTO spare VALUES (1, 30);
"""
PRICE = "SELECT price FROM items WHERE id = 1"
RAISE = "UPDATE items SET price = price + 1"

#: Applies each line of its input, a list of operations, as one migration.
DJANGO = """
import sys
import django
from django.conf import settings

name, password, host, port = sys.argv[1:]
database = {"NAME": name, "USER": name, "PASSWORD": password, "HOST": host, "PORT": port}
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}})
django.setup()
from django.db import connection
from django.db.migrations import *
from django.db.migrations.state import ProjectState
from django.db.models import *

state = ProjectState()
for line in sys.stdin:
    migration = Migration("next", "shop")
    migration.operations = eval(f"[{line}]")
    with connection.schema_editor() as editor:
        state = migration.apply(state, editor)
    print("applied", flush=True)
"""
MODELS = """
CreateModel("Maker", [("id", AutoField(primary_key=True))]),
CreateModel("Item", [("id", AutoField(primary_key=True)), ("price", FloatField()),
    ("maker", ForeignKey("shop.Maker", CASCADE)), ("code", IntegerField(db_index=True))]),
"""
DATA = 'RunPython(lambda apps, _: apps.get_model("shop", "Item").objects.update(price=7))'
MIGRATIONS = [
    'AddField("Item", "stock", IntegerField(default=5))',
    'AlterField("Item", "price", IntegerField())',
    'RunSQL("ALTER TABLE shop_item ALTER price TYPE int USING price * 100")',
    'AlterField("Maker", "id", BigAutoField(primary_key=True)), '
    'AlterField("Item", "id", BigAutoField(primary_key=True)), '
    'AlterField("Item", "code", CharField(max_length=9, db_index=True))',
    f'RenameField("Item", "maker", "brand"), {DATA}',
    'RemoveField("Item", "code")',
    'RenameModel("Item", "Article")',
    'RenameModel("Article", "Item")',
    'DeleteModel("Item")',
]


@pytest.fixture(scope="module")
def shared(postgres, tmp_path_factory):
    with WatchedDatabase(postgres, tmp_path_factory.mktemp("shop"), QUICK["heartbeat"]) as db:
        yield db


@pytest.fixture
def db(shared):
    shared.run(ITEMS), shared.watch("items", "spare")
    yield shared
    shared.reset()


class Reader:
    """Compares tracked queries with the database."""

    def __init__(self, db, *queries):
        self._db, self._queries = db, queries or [PRICE]
        self._tracked = db.cache().memoize(track=True)(self._read)

    def _read(self, sql):
        try:
            return self._db.read(sql)
        except sa.exc.ProgrammingError:
            return "gone"

    def fill(self):
        for sql in self._queries:
            wait_for(lambda: asked(self._tracked, sql)[1].outcome == "hit")  # noqa: B023
        return self

    def values(self):
        return [self._tracked(it) for it in self._queries]

    def truth(self):
        return [self._read(it) for it in self._queries]

    def why(self):
        """Once the agent has a lease, which it may lose on a busy machine."""
        return wait_for(lambda: "no agent" not in (why := self._why()) and why)

    def _why(self):
        return asked(self._tracked, self._queries[0])[1].why or "it is cached"


def test_djangos_migrations(shared):
    db, url = shared, urlsplit(shared.url)
    login = database_of(db.url), PASSWORD, url.hostname, url.port
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    django = Child([sys.executable, "-c", DJANGO, *login], **pipes)

    def migrate(operations):
        print(operations.replace("\n", " "), file=django.stdin, flush=True)
        assert django.stdout.readline() == "applied\n"

    try:
        migrate(MODELS)
        db.run("INSERT INTO shop_maker VALUES (1)")
        db.run("INSERT INTO shop_item (price, maker_id, code) VALUES (1.4, 1, 3)")
        db.watch("shop_*")
        row = "SELECT to_json(i)::text FROM shop_item i"
        reader = Reader(db, row, f"{row} WHERE id = 1")
        for operations in MIGRATIONS:
            before = reader.truth()
            if "gone" not in before:
                reader.fill()
            migrate(operations), db.notice()
            assert (operations, reader.values()) == (operations, reader.truth())
            assert reader.truth() != before
            if "gone" not in reader.truth():  # the triggers still work, with no new `distrib watch`
                reader.fill(), db.run("UPDATE shop_item SET price = price + 1"), db.settle()
                assert (operations, reader.values()) == (operations, reader.truth())
    finally:
        django.destroy()
        db.reset()


#: Each is one transaction, so no heartbeat sees its middle. With it is why nothing is then cached.
CHANGES = {
    "a disabled trigger": (
        f"ALTER TABLE items DISABLE TRIGGER {{trigger}}; {RAISE};"
        "ALTER TABLE items ENABLE ALWAYS TRIGGER {trigger}",
        None,
    ),
    "a revoked grant": (
        f"REVOKE INSERT ON distrib_purges FROM CURRENT_USER; {RAISE};"
        "GRANT INSERT ON distrib_purges TO CURRENT_USER",
        None,
    ),
    "a write under another name": (
        "ALTER TABLE items RENAME TO old; UPDATE old SET price = 0;ALTER TABLE old RENAME TO items",
        None,
    ),
    "a swap": (
        "ALTER TABLE items RENAME TO old; ALTER TABLE spare RENAME TO items;"
        "ALTER TABLE old RENAME TO spare",
        None,
    ),
    "row-level security": (
        "ALTER TABLE items ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
        "row-level security",
    ),
    "a partition": (
        "CREATE TABLE whole (LIKE items) PARTITION BY RANGE (id);"
        "ALTER TABLE whole ATTACH PARTITION items DEFAULT; UPDATE whole SET price = 0",
        "partitioned",
    ),
    "a view of a function": (
        "DROP TABLE items; CREATE FUNCTION items() RETURNS SETOF spare LANGUAGE sql"
        " AS 'SELECT * FROM spare'; CREATE VIEW items AS SELECT * FROM items()",
        "not a watched table",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_fires_no_trigger(db, name):
    (change, cause), reader = CHANGES[name], Reader(db).fill()
    ((trigger,),) = db.run("SELECT DISTINCT tgname FROM pg_trigger WHERE tgname ~ '_update_'")
    db.run(change.format(trigger=trigger)), db.notice()
    assert reader.values() == reader.truth() != [[(10,)]]
    if cause:
        assert cause in reader.why()
    else:
        reader.fill(), db.run(RAISE), db.settle()
        assert reader.values() == reader.truth()


def test_nothing_is_cached_while_neither_triggers_nor_agent_may_insert_a_purge(db):
    reader = Reader(db).fill()
    db.run(f"REVOKE INSERT ON distrib_purges FROM CURRENT_USER; {RAISE}")
    try:
        wait_for(lambda: "may not insert" in reader.why())
        assert reader.values() == [[(11,)]]
    finally:
        db.run("GRANT INSERT ON distrib_purges TO CURRENT_USER")


def test_more_rows_of_triggers_than_one_read_takes_are_drained(db):
    reader = Reader(db).fill()
    writes = f"FOR n IN 3..{BATCH // 2} LOOP INSERT INTO spare VALUES (n); END LOOP; {RAISE};"
    db.run(f"DO $$ BEGIN {writes} END $$")
    wait_for(lambda: db.run("SELECT count(*) FROM distrib_purges") == [(0,)])
    db.settle()
    assert reader.values() == [[(11,)]]


def tool(server, program, url, *args, admin=False):
    place = ["-h", server.folder, "-p", str(server.port), "-d", database_of(url)]
    user = ["-U", "postgres" if admin else database_of(url)]
    subprocess.run([server.programs / program, *place, *user, *args], check=True)


def test_a_restore_of_one_tables_rows_without_its_triggers(db, postgres, tmp_path):
    tool(postgres, "pg_dump", db.url, "-Fc", "-f", dump := tmp_path / "dump")
    db.run("DELETE FROM items"), db.settle()
    reader = Reader(db).fill()
    options = "--data-only", "--disable-triggers", "--table=items"
    tool(postgres, "pg_restore", db.url, *options, dump, admin=True)
    db.notice()
    assert reader.values() == [[(10,)]] and "not enabled always" in reader.why()
    db.watch("items"), reader.fill()


def test_a_plain_dump_is_watched_in_a_new_database(db, postgres, postgresql_url, tmp_path):
    tool(postgres, "pg_dump", db.url, "--no-owner", "--no-acl", "-f", dump := tmp_path / "dump")
    tool(postgres, "psql", postgresql_url, "-Xq", "-v", "ON_ERROR_STOP=1", "-f", dump)
    with Cluster(tmp_path, postgresql_url) as copy, open_tables(Config(copy.config)) as tables:
        assert [(it.problem, it.is_outdated) for it in tables.states()] == [("", False)] * 2
    with psycopg.connect(postgresql_url) as connection:
        connection.execute(RAISE)
        tags = connection.execute("SELECT string_agg(tag, ' ') FROM distrib_purges").fetchone()[0]
        assert "items.id=1" in tags.split()


def test_a_restore_over_the_live_database(db, postgres, tmp_path):
    tool(postgres, "pg_dump", db.url, "-Fc", "-f", dump := tmp_path / "dump")
    db.run(RAISE), db.settle()
    reader = Reader(db).fill()
    tool(postgres, "pg_restore", db.url, "--clean", "--single-transaction", dump)
    wait_for(lambda: reader.values() == [[(10,)]])
    db.notice(), reader.fill(), db.run(RAISE), db.settle()
    assert reader.values() == [[(11,)]]
