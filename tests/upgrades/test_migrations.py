"""Migrations: their outcome, many at once, and one that was cut short."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from distrib import Fleet, Registry
from distrib.cli import main
from distrib.errors import SetupError
from distrib.fleet.model.signing import Signer, TrustedKeys
from distrib.registry.sql import schema, versions
from distrib.registry.sql.migrate import migrate, migration_sql
from support.servers import database_of

AT_ONCE = 20


def describe(engine):
    """The tables as the server tells them, with types, collations and defaults."""
    tables = [sa.Table(it, sa.MetaData(), autoload_with=engine) for it in schema.metadata.tables]
    indexes = (index for table in tables for index in table.indexes)
    parts = [*map(sa.schema.CreateTable, tables), *map(sa.schema.CreateIndex, indexes)]
    return sorted(str(part.compile(engine)) for part in parts)


def run_at_once(folder, *args):
    """Each process's JSON output. They are forked, since imports would spread their starts."""
    forking = multiprocessing.get_context("fork")
    barrier = forking.Barrier(AT_ONCE)
    outputs = [folder / f"output-{number}" for number in range(AT_ONCE)]

    def run(output):
        os.chdir(folder)
        sys.argv = ["distrib", *args, "--json"]
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), 1)
        barrier.wait(60)
        main()

    processes = [forking.Process(target=run, args=[output], daemon=True) for output in outputs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * AT_ONCE
    return [json.loads(output.read_text()) for output in outputs]


def test_replayed_migrations_equal_a_fresh_schema(url, engine):
    schema.metadata.create_all(engine)
    fresh = describe(engine)
    schema.metadata.drop_all(engine)
    assert migrate(url)
    assert describe(engine) == fresh
    with engine.connect() as connection:
        assert connection.scalars(sa.select(schema.version_table)).all() == [str(versions.CURRENT)]


def test_of_twenty_migrations_at_once_one_does_the_work(url, tmp_path, monkeypatch, request):
    if url.startswith("postgres"):
        # A snapshot taken before the wait for the lock would hide the winner's tables.
        request.getfixturevalue("postgres").sql(
            f"ALTER ROLE {database_of(url)} SET default_transaction_isolation = 'serializable'"
        )
    monkeypatch.setenv("DISTRIB_URL", url)
    assert sum(it["changed"] for it in run_at_once(tmp_path, "migrate")) == 1


def test_twenty_inits_at_once_write_each_file_once(url, tmp_path):
    created = [path for it in run_at_once(tmp_path, "init", "--url", url) for path in it["created"]]
    assert len(created) == len(set(created)) >= 3
    signer, trusted = Signer(tmp_path / "signing.key"), TrustedKeys([tmp_path / "signing.pub"])
    assert trusted.refusal(b"data", signer.fingerprint, signer.sign(b"data")) is None
    with Fleet.from_config(tmp_path / "distrib.toml") as fleet:
        assert fleet.nodes() == []


def test_threads_can_create_different_databases_at_once(tmp_path):
    def use(number):
        with Registry(f"sqlite:///{tmp_path}/{number}.db") as registry:
            return registry.exchanges().bindings("amq.direct")

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(use, range(16))) == [[]] * 16


@pytest.mark.parametrize("url", ["mysql"], indirect=True)
@pytest.mark.parametrize("done", [1, 2, 3, 5])
def test_a_migration_that_was_cut_short_is_finished_by_the_next(url, engine, done):
    """MySQL commits each CREATE on its own."""
    with engine.begin() as connection:
        for statement in migration_sql(url).split(";")[:done]:
            connection.exec_driver_sql(statement)
    assert migrate(url)
    finished = describe(engine)
    schema.metadata.drop_all(engine)
    schema.metadata.create_all(engine)
    assert finished == describe(engine)
    assert not migrate(url)


def test_a_migration_that_does_not_get_its_lock_changes_nothing(mariadb, mysql_url):
    from distrib.registry.sql.connections.drivers.mysql import MysqlLink

    mariadb.sql(f"ALTER USER {database_of(mysql_url)} WITH MAX_STATEMENT_TIME 0.2")
    with mariadb.connect(mysql_url) as other:
        other.cursor().execute(MysqlLink.migration_lock)
        with pytest.raises(SetupError, match="another migration"):
            migrate(mysql_url)
    assert mariadb.sql("SHOW TABLES", mysql_url) == []
