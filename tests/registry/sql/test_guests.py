"""A sender takes few connections, and leaves no lock behind."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from distrib import Fleet, Registry
from distrib.config import Config
from distrib.errors import RegisterError
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.database import Database
from distrib.registry.sql.connections.link import Step
from distrib.registry.sql.migrate import migrate
from distrib.registry.sql.store import SqlStore
from distrib.registry.sql.wakeups import Wakeups
from distrib.registry.store import Draft
from support.configs import write_toml
from support.servers.poolers import PgBouncer
from support.waiting import wait_for

THREADS = 200


def open_store(url, timeout=30):
    database = Database(Address(url), timeout)
    return closing(SqlStore(database, Wakeups(database), "test"))


def count_uses(database):
    uses = []
    database.pulse = lambda: uses.append(1)
    return uses


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
def test_threads_that_share_a_fleet_share_a_few_connections_through_a_stall(url, proxy, tmp_path):
    migrate(url)
    write_toml(tmp_path / "distrib.toml", {"register": {"url": proxy.url_for(url)}})
    with Fleet(Config(tmp_path / "distrib.toml")) as fleet, ThreadPoolExecutor(THREADS) as pool:
        uses = count_uses(fleet.store.sql.database)
        proxy.pause()
        calls = [pool.submit(fleet.nodes) for _ in range(THREADS)]
        wait_for(lambda: len(uses) == THREADS)
        proxy.resume()
        assert [list(it.result()) for it in calls] == [[]] * THREADS
    assert proxy.accepted <= 4


def test_threads_that_wait_for_a_connection_give_up_on_a_dead_server(mysql_url, proxy):
    proxy.pause()
    with open_store(proxy.url_for(mysql_url), 0.5) as store, ThreadPoolExecutor(THREADS) as pool:
        calls = [pool.submit(store.count, "/t/") for _ in range(THREADS)]
        assert all(isinstance(it.exception(), RegisterError) for it in calls)
    assert proxy.accepted < THREADS / 2  # most never had a turn


def test_only_a_few_readers_get_a_connection_to_listen_on(postgresql_url):
    migrate(postgresql_url)
    with open_store(postgresql_url) as store:
        for _ in range(2):
            listeners = list(filter(None, (store.listen(["/t/"]) for _ in range(20))))
            for listener in listeners:
                listener.close()
            assert len(listeners) == 4


def test_a_vanished_senders_locks_end_on_postgresql_pgbouncer_and_mysql(postgresql_url, mysql_url):
    """All in one, so that the wait is paid once. The default timeout is 30 s."""
    migrate(postgresql_url)
    migrate(mysql_url)
    with ExitStack() as stack:
        pooler = stack.enter_context(PgBouncer(postgresql_url))
        rivals = {}
        for key, url in enumerate((postgresql_url, pooler.url, mysql_url)):
            sender = stack.enter_context(open_store(url))
            sender.put([Draft(["/t/"], str(key), b"1")])
            params = sender._at(sender.get("/t/", str(key)), None) | {"new_version": 1}
            link = stack.enter_context(closing(sender.database.connect()))
            assert link.begin(Step(link.statement("lock"), params)).changed
            rivals[str(key)] = stack.enter_context(open_store(url, timeout=20))
        for key, rival in rivals.items():
            rival.put([Draft(["/t/"], key, b"2")])
            assert rival.get("/t/", key).body == b"2"


def test_mysql_keeps_an_idle_connection_that_has_had_a_transaction(mysql_url):
    migrate(mysql_url)
    with open_store(mysql_url) as store:
        for is_new in True, False:
            assert store.put_new([Draft(["/a/", "/b/"], "k", b"1")]) is is_new
            state = "SELECT @@autocommit, @@wait_timeout = @@global.wait_timeout"
            assert store.database.use(lambda link: link.query(state)).rows == ((1, 1),)  # noqa: B023


def test_a_locked_sqlite_file_does_not_hold_up_another(tmp_path):
    locked, free = (Registry(f"sqlite:///{tmp_path}/{name}.db") for name in ("locked", "free"))
    with locked, free, ThreadPoolExecutor(2) as pool:
        store, is_writing = locked.register().store, threading.Event()
        driver = store.database.use(lambda link: link.driver)
        driver.set_trace_callback(lambda text: "BEGIN" in text and is_writing.set())
        with closing(sqlite3.connect(tmp_path / "locked.db")) as holder:
            holder.execute("BEGIN IMMEDIATE")
            waiting = pool.submit(store.put, [Draft(["/t/"], "k", b"1")])
            assert is_writing.wait(30)
            assert pool.submit(free.register().send, "/t/", "x").result(20)
            assert not waiting.done()
        waiting.result()
