"""A PostgreSQL database with one agent, for the tests of tracking."""

from contextlib import ExitStack

import psycopg

from distrib import Cache, Config
from distrib.tracking import explain
from distrib.tracking.queries.source import sources
from distrib.tracking.tables.catalog import DIGEST
from distrib.tracking.tables.definitions import any_watched
from distrib.tracking.tables.watching import open_tables
from support.cluster import Cluster
from support.nodes import catch_up
from support.purges import engine_for
from support.waiting import wait_for


class WatchedDatabase:
    """`run` is an outside writer, and `engine` the application's."""

    def __init__(self, server, folder, heartbeat=1):
        self._stack = stack = ExitStack()
        self.url = server.create_database()
        stack.callback(server.drop_database, self.url)
        self.cluster = stack.enter_context(Cluster(folder, self.url))
        self.memory = folder / "memory"
        stack.callback(sources.pop, str(self.memory), None)
        handlers = {"clearCache": {"memory": self.memory}}
        self.node = catch_up(
            self.cluster.node("web-1", handlers, instance={"heartbeat": heartbeat})
        )
        self.engine = stack.enter_context(engine_for(self.url))
        self.outside = stack.enter_context(psycopg.connect(self.url, autocommit=True))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def cache(self, **options):
        return Cache("test", path=self.memory, **options)

    def run(self, sql, params=None):
        cursor = self.outside.execute(sql, params)
        return cursor.fetchall() if cursor.description else None

    def read(self, sql, params=None):
        with self.engine.connect() as connection:
            return [tuple(it) for it in connection.exec_driver_sql(sql, params)]

    def watch(self, *patterns):
        """As the CLI does, and until the agent has nothing more to purge for it."""
        with open_tables(Config(self.cluster.config)) as tables:
            assert tables.change(tables.pick(patterns, False)[0], False, 30) == []
        self.notice()

    def notice(self):
        """Waits until the agent has seen the catalog as it is now, and its purge has come back."""
        stored = "SELECT body FROM distrib_messages WHERE topic = '/distrib/watched/'"
        if self.run(any_watched(self.cluster.fleet.store.name)):
            ((digest,),) = self.run(DIGEST)
            wait_for(lambda: self.run(stored) == [(f'"{digest}"',)], what="a look")
            wait_for(self.memory.with_suffix(".database").exists)
        else:
            wait_for(lambda: not self.run(stored), what="a last look")
        self.settle()

    def settle(self):
        """Waits until the purges of all committed writes have come back."""
        assert self.cluster.fleet.purge("settle").wait(30).ok

    def reset(self):
        empty(self.outside)
        assert self.node.events("unexpected error") == []


def empty(connection):
    """Drops the test's tables, views, functions and schemas."""
    for (drop,) in connection.execute(_DROPS).fetchall():
        connection.execute(drop)


_DROPS = """
SELECT format('DROP %s IF EXISTS %I CASCADE',
  CASE relkind WHEN 'v' THEN 'VIEW' WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'TABLE' END, relname)
FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p', 'v', 'm')
  AND relname !~ '^distrib_'
UNION ALL SELECT format('DROP FUNCTION IF EXISTS %s CASCADE', oid::regprocedure) FROM pg_proc
  WHERE pronamespace = 'public'::regnamespace
UNION ALL SELECT format('DROP SCHEMA %I CASCADE', nspname) FROM pg_namespace
  WHERE nspname !~ '^(pg_|public$|information_schema$)'
"""


def asked(call, *args, **kwargs):
    """The value of a tracked call, and its explanation."""
    with explain() as found:
        value = call(*args, **kwargs)
    return value, found[-1]
