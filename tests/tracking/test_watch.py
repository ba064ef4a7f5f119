"""`distrib watch`, what its triggers do to writers, and the agent's duty."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import quote

import psycopg
import pytest

from distrib import Config, cli
from distrib.doctor.watched import check_watched
from distrib.tracking.tables.catalog import DIGEST, QUERY
from distrib.tracking.tables.watching import open_tables
from support.cluster import Cluster
from support.configs import write_toml
from support.nodes import QUICK, catch_up, problems
from support.servers import PASSWORD, database_of
from support.servers.poolers import PgBouncer
from support.waiting import wait_for
from support.watched import WatchedDatabase, asked, empty

ITEMS = """
CREATE TABLE items (id serial PRIMARY KEY, price int);
INSERT INTO items (price) VALUES (10), (20);
"""
PRICE = "SELECT price FROM items WHERE id = 1"
ROW = ["distrib:any", "items", "items.id=1"]
BULK = ["distrib:any", "items", "items.*"]


class Site:
    """A database with no agent, so that its purges stay in their table."""

    def __init__(self, server, cluster, connection, monkeypatch, capsys):
        self.server, self.cluster, self.url = server, cluster, cluster.url
        self._connection, self._monkeypatch, self._capsys = connection, monkeypatch, capsys

    def run(self, sql):
        cursor = self._connection.execute(sql)
        return cursor.fetchall() if cursor.description else None

    def purged(self, table="distrib_purges", prefix="''"):
        rows = self.run(f"DELETE FROM {table} RETURNING {prefix}, tag")
        return sorted(start + it for start, tags in rows for it in tags.split())

    def watch(self, *args, **register):
        """The exit code and both outputs of the CLI. It runs in this process, which is quicker."""
        config = self.cluster.folder / "other.toml"
        write_toml(config, {"register": {"url": self.url, **register}})
        self._monkeypatch.setenv("DISTRIB_CONFIG", str(config))
        self._capsys.readouterr()
        return cli._exit_code(["watch", *args]), *self._capsys.readouterr()

    def listed(self, **register):
        return {it["table"]: it for it in json.loads(self.watch("--list", "--json", **register)[1])}

    def doctor(self):
        return [(it.level, it.message, it.fix) for it in check_watched(Config(self.cluster.config))]

    def psql(self, script):
        command = [self.server.programs / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-U", "postgres"]
        place = ["-h", self.server.folder, "-p", str(self.server.port), database_of(self.url)]
        done = subprocess.run([*command, *place], input=script, text=True, capture_output=True)
        assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def idle_cluster(postgres, tmp_path_factory):
    url = postgres.create_database()
    with Cluster(tmp_path_factory.mktemp("idle"), url) as cluster:
        yield cluster
    postgres.drop_database(url)


@pytest.fixture
def site(postgres, idle_cluster, monkeypatch, capsys):
    with psycopg.connect(idle_cluster.url, autocommit=True) as connection:
        connection.execute(f"DELETE FROM distrib_purges; {ITEMS}")
        yield Site(postgres, idle_cluster, connection, monkeypatch, capsys)
    with postgres.connect(idle_cluster.url) as admin:
        empty(admin)


def login(server, url, *grants):
    """The URL of a new login, with grants such as "SELECT ON items"."""
    name = database_of(url)
    role = f"{name}_{server.sql('SELECT count(*) FROM pg_roles')[0][0]}"
    server.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    for it in grants:
        server.sql(f"GRANT {it} TO {role}", url)
    return url.replace(name, role, 1)


def test_watch_takes_names_and_globs_and_lists_and_removes(site):
    site.run("""
        CREATE TABLE shop_a (id uuid PRIMARY KEY, b bigint, name text);
        CREATE INDEX ON shop_a (b, name); CREATE INDEX ON shop_a (name);
        CREATE TABLE shop_b (); CREATE VIEW shop_view AS SELECT 1""")
    assert "No table is watched" in site.watch("--list")[1] and site.doctor() == []
    done = site.cluster.cli("watch", "public.items", "shop_*")
    assert [it.split() for it in done.stdout.splitlines()] == [
        ["TABLE", "KEYS", "STATE"],
        ["public.items", "id", "watched"],
        ["public.shop_a", "id,", "b", "watched"],
        ["public.shop_b", "-", "watched"],
    ]
    assert done.returncode == 0 and "Passed over public.shop_view" in done.stderr
    assert site.watch("--list") == (0, done.stdout, "")
    site.purged(), site.run("INSERT INTO shop_b DEFAULT VALUES")
    assert site.purged() == ["distrib:any", "shop_b"]

    removed = {"removed": ["public.shop_a", "public.shop_b"], "busy": [], "denied": []}
    assert json.loads(site.watch("--remove", "shop_*", "--json")[1]) == removed
    assert site.watch("--remove", "shop_*") == (0, "Stopped watching no table.\n", "")
    assert site.run("SELECT count(*) FROM pg_proc WHERE proname ~ '^distrib_watch'") == [(1,)]
    assert list(site.listed()) == ["public.items"] and "distrib:watched" in site.purged()


def test_a_second_run_takes_no_lock_and_purges_nothing(site):
    site.watch("items"), site.purged()
    with psycopg.connect(site.url) as holder:
        holder.execute("ALTER TABLE items RENAME TO goods"), holder.commit()
        holder.execute("LOCK goods")
        code, out, _ = site.watch("goods", "--wait", "0", "--json")
    state = {"table": "public.goods", "keys": ["id"], "problem": "", "is_outdated": False}
    assert (code, json.loads(out)) == (0, {"watched": [state], "busy": [], "denied": []})
    assert site.purged() == []


def test_two_runs_that_saw_the_same_catalog_both_succeed(site):
    config = Config(site.cluster.config)
    for is_removal in False, True:
        with open_tables(config) as first, open_tables(config) as second:
            picked = first.pick(["items"], is_removal)[0]
            assert [it.change(picked, is_removal, 0) for it in (first, second)] == [[], []]
        assert len(site.listed()) == (not is_removal)


def test_a_refusal_names_its_cause_and_changes_nothing(site):
    site.run("""
        CREATE TABLE parted (id int) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF parted DEFAULT;
        CREATE TABLE parent (); CREATE TABLE child () INHERITS (parent);
        CREATE UNLOGGED TABLE brief (); CREATE TABLE "größe" ();
        CREATE VIEW seen AS SELECT 1; CREATE MATERIALIZED VIEW kept AS SELECT 1""")
    causes = {
        **dict.fromkeys(["parted", "part", "parent", "child"], "partitioned or inherited"),
        **dict.fromkeys(["seen", "kept"], "is a view"),
        "brief": "unlogged",
        "größe": "ASCII",
        "distrib_purges": "distrib's own",
        "itmes": "did you mean items?",
        "--list": "takes no tables",
    }
    for name, cause in causes.items():
        code, out, error = site.watch("items", name)
        assert (name, code, out) == (name, 2, "") and cause in error
    for url, cause in ("mysql://app@localhost/app", "cascade"), ("sqlite:///app.db", "migrations"):
        code, _, error = site.watch("items", url=url)
        assert code == 2 and cause in error
    assert "none of these" in site.watch("par*")[2] and "name the tables" in site.watch()[2]
    assert site.listed() == {} and site.purged() == []


def test_a_login_without_rights_is_told_so_and_an_administrator_runs_its_sql(site):
    site.server.sql("CREATE TABLE admins (id int PRIMARY KEY)", site.url)
    code, out, error = site.watch("admins", "items")
    assert code == 2 and "public.items" in out
    assert "public.admins was not changed: permission denied" in error and "--sql" in error
    guest = login(site.server, site.url)
    script = site.watch("--remove", "items", "--sql", url=guest)[1]
    assert list(site.listed()) == ["public.items"]
    site.psql(script)
    script = json.loads(site.watch("items", "--sql", "--json", url=guest)[1])["sql"]
    site.psql(script), site.psql(script), site.purged()
    site.run("UPDATE items SET price = 0 WHERE id = 1")
    assert site.purged() == ROW
    # The function is the administrator's, so the owner must make another.
    site.run("ALTER TABLE items DISABLE TRIGGER USER")
    assert site.watch("items")[0] == 0 and site.doctor()[0][0] == "ok"


def test_odd_names_another_schema_two_registers_and_a_pooler(site):
    odd = '''"a 'b"" \\ %s $$.c"'''
    site.run(f"""
        CREATE SCHEMA {odd}; CREATE TABLE {odd}.distrib_purges (LIKE distrib_purges INCLUDING ALL);
        CREATE TABLE {odd}."Odd-1" (
            lines int UNIQUE, most int UNIQUE, r int UNIQUE, "Order" int UNIQUE,
            {odd} int UNIQUE)""")
    with PgBouncer(site.url) as pooler:
        url = f"{pooler.url}?schema={quote(odd)}"
        for name in "one", "two":
            assert site.watch("Odd-1", url=url, name=name)[0] == 0
        assert site.listed() == {} and site.watch("--remove", "*")[0] == 0
        purges = f"{odd}.distrib_purges"
        site.purged(purges), site.run(f'INSERT INTO {odd}."Odd-1" VALUES (1, 2, NULL, -4, 5)')
        tags = ["Odd-1", "Odd-1.Order=-4", "Odd-1.lines=1", "Odd-1.most=2", "distrib:any"]
        expected = [f"{name} {tag}" for name in ("one", "two") for tag in tags]
        assert site.purged(purges, "register || ' '") == expected
        site.psql(site.watch("--remove", "Odd-1", "--sql", url=url, name="one")[1])
        assert [len(site.listed(url=url, name=it)) for it in ("one", "two")] == [0, 1]

    site.run(f"ALTER SCHEMA {odd} RENAME TO plain")
    moved = {"url": f"{site.url}?options=-csearch_path%3Dplain", "name": "two"}
    assert "renamed; watch it again" in site.watch("--list", **moved)[1]
    assert site.watch("Odd-1", **moved)[1].endswith(" watched\n") and site.purged() == []


def test_doctor_names_each_fault_and_watch_mends_it(site):
    site.watch("items")
    sound = [("ok", "triggers see every write to public.items", None)]
    trigger = "(SELECT tgname FROM pg_trigger WHERE tgname ~ '^distrib_watch_update')"
    for change, level, cause in [
        ("ALTER TABLE items DISABLE TRIGGER USER", "problem", "not enabled"),
        ("ALTER TABLE items ENABLE TRIGGER USER", "problem", "not enabled always"),
        (f"DROP TRIGGER {site.run(trigger)[0][0]} ON items", "problem", "missing"),
        ("CREATE INDEX ON items (price)", "note", "out of date"),
    ]:
        assert site.doctor() == sound
        site.run(change)
        (found,) = site.doctor()
        assert found[0] == level and cause in found[1] and "`distrib watch`" in found[2]
        assert "watch it again" in site.watch("--list")[1] and site.watch("items")[0] == 0
    site.run("ALTER TABLE items ENABLE ROW LEVEL SECURITY, DROP price")
    findings = site.cluster.json("doctor")[1]["findings"]
    (found,) = [it for it in findings if it["check"] == "watch"]
    assert "row-level security" in found["message"] and "--remove" in found["fix"]


def test_a_busy_table_is_named_and_its_writers_go_on(site):
    site.run("CREATE TABLE other ()")
    waiting = "SELECT FROM pg_locks WHERE NOT granted AND relation = 'items'::regclass"
    with psycopg.connect(site.url) as holder, ThreadPoolExecutor() as pool:
        holder.execute("UPDATE items SET price = 0 WHERE id = 2")
        code, out, error = site.watch("items", "other", "--wait", "0")
        assert code == 1 and "public.other" in out and "public.items was not changed" in error
        watching = pool.submit(site.watch, "items")
        try:
            wait_for(lambda: site.run(f"SELECT EXISTS ({waiting})")[0][0] or watching.done())
            site.run("SET lock_timeout = '5s'; UPDATE items SET price = 0 WHERE id = 1")
            assert not watching.done()
        finally:
            holder.commit()
        assert watching.result()[0] == 0
    assert list(site.listed()) == ["public.items", "public.other"]


def test_every_writer_purges_and_notices_nothing(site):
    site.watch("items"), site.purged()
    guest = login(site.server, site.url, "ALL ON items", "ALL ON items_id_seq")
    with psycopg.connect(guest, autocommit=True) as writer:
        cursor = writer.execute("INSERT INTO items (price) VALUES (30), (40) RETURNING id")
        assert (cursor.rowcount, cursor.fetchall()) == (2, [(3,), (4,)])
        assert writer.execute("SELECT lastval(), currval('items_id_seq')").fetchone() == (4, 4)
    assert set(site.purged()) == {"distrib:any", "items", "items.id=3", "items.id=4"}
    site.psql("SET session_replication_role = replica; UPDATE items SET price = 0 WHERE id = 1")
    assert site.purged() == ROW
    for write, expected in {
        "UPDATE items SET price = 0 WHERE false": [],
        "UPDATE items SET id = 5 WHERE id = 1": [*ROW, "items.id=5"],
        "INSERT INTO items VALUES (2) ON CONFLICT (id) DO UPDATE SET id = 1": [*ROW, "items.id=2"],
        "INSERT INTO items SELECT generate_series(1001, 1101)": BULK,
        "UPDATE items SET price = 1": BULK,
        "TRUNCATE items": BULK,
    }.items():
        site.run(write)
        assert (write, sorted(set(site.purged()))) == (write, expected)


def test_serializable_writers_do_not_conflict(site):
    site.watch("items")
    with psycopg.connect(site.url) as one, psycopg.connect(site.url) as two:
        for writer in one, two:
            writer.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        for writer in one, two, one, two:
            writer.execute("INSERT INTO items (price) VALUES (0)")
        assert site.run("SELECT count(*) FROM pg_locks WHERE mode = 'SIReadLock'") == [(0,)]
    assert len(site.purged()) == 1 + 4 * len(ROW)


def test_a_key_that_has_changed_its_type_or_name_puts_no_value_into_a_tag(site):
    site.watch("items"), site.run("UPDATE items SET price = 1")
    site.run("ALTER TABLE items ALTER id DROP DEFAULT, ALTER id TYPE text"), site.purged()
    site.run("INSERT INTO items VALUES (E'a\\nsecret')")
    assert site.purged() == ["distrib:any", "items"]
    site.run("ALTER TABLE items RENAME id TO name; UPDATE items SET price = 2")
    assert site.purged() == BULK


@pytest.mark.parametrize(
    "loss",
    [
        "DROP TABLE distrib_purges",
        "REVOKE INSERT ON distrib_purges FROM {0}",
        "REVOKE ALL ON SCHEMA public FROM PUBLIC, {0}",
    ],
)
def test_writes_go_on_when_the_triggers_cannot_purge(site, loss):
    site.watch("items")
    with site.server.connect(site.url) as admin, admin.transaction(force_rollback=True):
        admin.execute("ALTER SCHEMA public OWNER TO postgres")
        admin.execute(loss.format(database_of(site.url)))
        assert admin.execute("UPDATE items SET price = 0").rowcount == 2
        (table,) = json.loads(admin.execute(QUERY).fetchone()[0])["tables"]
        assert not any(it["may_purge"] for it in table["triggers"])


def test_upkeep_and_writes_leave_the_digest_as_it_is(site):
    site.watch("items")
    before = site.run(DIGEST)
    for it in [
        "UPDATE items SET price = 0; TRUNCATE items; DELETE FROM distrib_purges",
        "CREATE TEMP TABLE a (id serial PRIMARY KEY, b int REFERENCES a ON DELETE CASCADE)",
        "CREATE TEMP VIEW b AS SELECT * FROM items; CREATE TABLE unwatched (id int PRIMARY KEY)",
        "VACUUM (FREEZE, ANALYZE)",
        "VACUUM FULL items",
        "REINDEX TABLE CONCURRENTLY items",
        "SET enable_seqscan = off; SET enable_sort = off",
    ]:
        site.run(it)
        assert (it, site.run(DIGEST)) == (it, before)


def test_the_catalog_takes_work_in_proportion_to_its_tables(site):
    """With the stale statistics that follow a migration. Pages are counted, not seconds."""
    pages = []
    for numbers in range(30), range(30, 120):
        site.run(";".join(f"CREATE TABLE t{it} (id int)" for it in numbers))
        site.watch("t*")
        plan = site.run(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {QUERY}")[0][0][0]["Plan"]
        pages.append(plan["Shared Hit Blocks"] + plan["Shared Read Blocks"])
    assert pages[1] < 5 * pages[0]


def heartbeats(db, count=2):
    """Waits for so many, of each node."""
    for _ in range(count):
        seen = {it.id: it.last_seen for it in db.cluster.fleet.nodes()}
        wait_for(lambda: all(it.last_seen != seen[it.id] for it in db.cluster.fleet.nodes()))  # noqa: B023


def catalog_purges(db):
    entries = db.cluster.fleet.store.log.newest_first()
    return sum("distrib:watched" in it.command.scope.tags for it in entries if it.command.scope)


@contextmanager
def no_purge(db):
    db.settle()
    before = catalog_purges(db)
    yield
    heartbeats(db), db.settle()
    assert catalog_purges(db) == before


def test_the_duty_begins_with_the_first_table_moves_on_and_ends_with_the_last(postgres, tmp_path):
    with WatchedDatabase(postgres, tmp_path, QUICK["heartbeat"]) as db:
        leases, read = db.cluster.fleet.store.leases, db.cache().memoize(track=True)(db.read)
        note = db.memory.with_suffix(".database")
        db.run(ITEMS)
        write_toml(other := tmp_path / "other.toml", {"register": {"url": db.url, "name": "other"}})
        with no_purge(db), open_tables(Config(other)) as tables:
            tables.change(tables.pick(["items"], False)[0], False, 30)
            assert db.cluster.fleet.broadcast("clearCache").wait(30).ok  # the agent asks again
        assert leases.get("watching") is None and not note.exists()

        db.watch("items")
        documented = [
            "SELECT ON distrib_schema",
            "SELECT, INSERT, UPDATE, DELETE ON distrib_messages",
            "SELECT, INSERT, DELETE ON distrib_purges",
        ]
        url = login(postgres, db.url, *documented)
        db.notice()
        with no_purge(db):
            first = leases.get("watching").owner
            handlers = {"clearCache": {"memory": tmp_path / "second"}}
            second = db.cluster.node("web-2", handlers, register={"url": url}, instance=QUICK)
            catch_up(second), wait_for((tmp_path / "second.database").exists)
            db.node.kill()
            wait_for(lambda: leases.get("watching").owner != first)
            catch_up(db.node.start())
        wait_for(lambda: asked(read, PRICE)[1].outcome == "hit")
        db.run("ALTER TABLE items ALTER price TYPE int USING price + 1"), db.notice()
        assert read(PRICE) == [(11,)] and not problems(second)

        db.run("DROP TABLE items;" + ITEMS)
        wait_for(lambda: not (note.exists() or leases.get("watching").owner))
        with no_purge(db):
            db.run("CREATE FUNCTION one() RETURNS int LANGUAGE sql AS 'SELECT 1'")
        assert read(PRICE) == [(10,)] and "no table is watched" in asked(read, PRICE)[1].why
