import os
import stat
import subprocess

import pytest
import sqlalchemy as sa

from distrib.fleet.setup import initialise
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.link import link_class
from support.cluster import DISTRIB
from support.processes import environment


def distrib(folder, *args, env=None):
    return subprocess.run(
        [*DISTRIB, *args], cwd=folder, env=environment(env), capture_output=True, text=True
    )


def engine_for(url):
    address = Address(url)
    link = link_class(address)
    return sa.create_engine(
        link.engine_url, creator=lambda: link.connect(address, 30), poolclass=sa.NullPool
    )


def test_init_sets_up_a_folder_and_changes_nothing_the_second_time(tmp_path):
    assert distrib(tmp_path, "init").returncode == 0
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert {"distrib.toml", "signing.key", "signing.pub", "distrib.db"} <= files.keys()
    assert b"signing.key\n" in files[".gitignore"]
    assert stat.S_IMODE((tmp_path / "signing.key").stat().st_mode) == 0o600
    assert distrib(tmp_path, "init").returncode == 0
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files
    assert distrib(tmp_path, "broadcast", "ping").returncode == 4


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
def test_init_leaves_an_applications_tables_alone_and_its_password_private(url, tmp_path):
    with engine_for(url).begin() as connection:
        connection.exec_driver_sql("CREATE TABLE alembic_version (version_num varchar(32))")
        connection.exec_driver_sql("INSERT INTO alembic_version VALUES ('theirs')")
    assert distrib(tmp_path, "init", "--url", url).returncode == 0
    with engine_for(url).begin() as connection:
        tables = sa.inspect(connection).get_table_names()
        assert connection.exec_driver_sql("SELECT * FROM alembic_version").all() == [("theirs",)]
    assert sorted(tables) == [
        "alembic_version",
        "distrib_messages",
        "distrib_purges",
        "distrib_schema",
    ]
    assert url not in (tmp_path / "distrib.toml").read_text()
    assert stat.S_IMODE((tmp_path / "register.url").stat().st_mode) == 0o600
    assert distrib(tmp_path, "nodes", "--json").stdout == "[]\n"


def test_a_missing_or_mismatched_schema_names_the_fix(url, tmp_path):
    def nodes():
        done = distrib(tmp_path, "nodes", "--json", env={"DISTRIB_URL": url})
        return done.returncode, done.stderr

    code, message = nodes()
    assert (code, "distrib init" in message) == (2, True)
    assert distrib(tmp_path, "migrate", env={"DISTRIB_URL": url}).returncode == 0
    for version, expected, fix in (
        (0, 2, "distrib migrate"),
        (1, 0, ""),
        (3, 0, ""),
        (4, 2, "upgrade"),
    ):
        with engine_for(url).begin() as connection:
            connection.exec_driver_sql(f"UPDATE distrib_schema SET version_num = '{version}'")
        code, message = nodes()
        assert (code, fix in message) == (expected, True)


def test_the_printed_sql_makes_working_tables(url, tmp_path):
    script = distrib(tmp_path, "migrate", "--sql", env={"DISTRIB_URL": url}).stdout
    if file := Address(url).file:
        file.touch()
    with engine_for(url).begin() as connection:
        for statement in filter(str.strip, script.split(";")):
            connection.exec_driver_sql(statement)
    assert distrib(tmp_path, "nodes", env={"DISTRIB_URL": url}).returncode == 0


@pytest.mark.parametrize(
    ("url", "scheme", "options"),
    [
        ("postgresql", "postgres", "?sslmode=prefer"),
        ("postgresql", "postgresql+psycopg2", "?serverVersion=15&charset=utf8"),
        ("mysql", "mariadb", "?charset=utf8mb4"),
        ("mysql", "mysql+mysqldb", "?ssl-mode=DISABLED"),
    ],
    indirect=["url"],
)
def test_pasted_urls_work(url, scheme, options, tmp_path):
    pasted = f" {scheme}:{url.partition(':')[2]}{options}\n"
    assert distrib(tmp_path, "migrate", env={"DISTRIB_URL": pasted}).returncode == 0
    assert distrib(tmp_path, "nodes", env={"DISTRIB_URL": pasted}).returncode == 0


@pytest.mark.parametrize(
    ("url", "option"),
    [("postgresql", "sslmode=require"), ("mysql", "ssl-mode=REQUIRED")],
    indirect=["url"],
)
def test_a_url_that_demands_tls_is_not_served_without_it(url, option, tmp_path):
    done = distrib(tmp_path, "nodes", env={"DISTRIB_URL": f"{url}?{option}"})
    assert (done.returncode, "SSL" in done.stderr) == (5, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("redis://u:hunter2@127.0.0.1/0", "postgresql://"),
        ("postgresql://u:hunter2", "malformed"),
        ("postgresql://u:x@hunter2@127.0.0.1/app", "%40"),
        ("hunter2", "malformed"),
        ("mysql://u:hunter2@127.0.0.1", "names no database"),
        ("mysql://u:hunter2@127.0.0.1/app?colour=red", "colour"),
        ("postgres://u:hunter2@127.0.0.1/app?colour=red", "colour"),
        ("sqlite://distrib.db", "sqlite:///"),
    ],
)
def test_a_wrong_url_is_one_line_without_the_password(text, cause, tmp_path):
    done = distrib(tmp_path, "nodes", env={"DISTRIB_URL": text})
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr
    assert "hunter2" not in done.stderr


def test_a_missing_driver_names_the_extra(tmp_path):
    (tmp_path / "psycopg.py").write_text("raise ImportError('no module named psycopg')")
    env = {"DISTRIB_URL": "postgres://u@127.0.0.1/app", "PYTHONPATH": tmp_path}
    done = distrib(tmp_path, "nodes", env=env)
    assert (done.returncode, "[postgres]" in done.stderr) == (2, True)


def test_keygen_never_overwrites_a_key(tmp_path):
    assert distrib(tmp_path, "keygen", "ci").returncode == 0
    key = (tmp_path / "ci.key").read_text()
    assert distrib(tmp_path, "keygen", "ci").returncode == 2
    assert (tmp_path / "ci.key").read_text() == key


def test_the_demo_passes_and_leaves_nothing_behind(tmp_path):
    env = {"TMPDIR": tmp_path, "HOME": tmp_path, "DISTRIB_URL": "not://mine"}
    done = distrib(tmp_path, "demo", env=env)
    assert done.returncode == 0, done.stderr
    assert "web-3 200" in done.stdout
    assert "web-3  $13 uncached" in done.stdout
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("setting", ['url = "sqlite:///other.db"', 'url_file = "secret"'])
def test_init_takes_the_url_of_a_config_in_the_environment(tmp_path, monkeypatch, setting):
    (tmp_path / "secret").write_text("sqlite:///other.db")
    monkeypatch.setenv("DISTRIB_CONFIG_TOML", f"register.{setting}")
    assert initialise(str(tmp_path / "distrib.toml"), None)[1] == str(tmp_path / "other.db")
    assert (tmp_path / "signing.key").exists()
