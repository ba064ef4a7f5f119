"""URLs as frameworks keep them, and URLs that name several servers."""

import select
import socket
from contextlib import ExitStack, closing
from urllib.parse import quote, urlsplit

import pytest

from distrib import Registry
from distrib.config import Config
from distrib.errors import RegisterError
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.link import link_class
from distrib.registry.sql.migrate import migrate, migration_sql
from support.servers import database_of
from support.servers.poolers import PgBouncer
from support.servers.ports import HOST, Port

servers = pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)


def works(url):
    with Registry(url) as registry:
        register = registry.register()
        register.subscribe("/t/")
        register.send("/t/", ["a", "b"])
        return register.read(poll_limit=1) == ["a", "b"]


def with_servers(url, *ports):
    return url.replace(f"{HOST}:{urlsplit(url).port}", ",".join(f"{HOST}:{it}" for it in ports))


def test_a_url_may_be_pasted_from_an_env_file(url, tmp_path, monkeypatch):
    migrate(url)
    config = tmp_path / "distrib.toml"
    config.write_text('register.url_file = "url"')
    for pasted in f'"{url}"', f"'{url}'\r\n", f'export DATABASE_URL="{url}"':
        (tmp_path / "url").write_text(pasted)
        assert works(pasted)
        assert works(Config(config))
        with monkeypatch.context() as patch:
            patch.setenv("DISTRIB_URL", pasted)
            assert Config(config).url == url


@servers
def test_a_frameworks_own_options_are_passed_over(url):
    migrate(url)
    for options in (
        "connection_limit=5&pool_timeout=2&socket_timeout=3&connect_timeout=10&pgbouncer=true",
        "pool=5&timeout=5000&encoding=unicode&prepared_statements=false&checkout_timeout=5",
        "conn_max_age=600&conn_health_checks=true&charset=utf8mb4",
        "parseTime=true&loc=Local&pool_max_conns=10",
    ):
        assert works(f"{url}?{options}")
    parts = urlsplit(url)
    login = f"user={parts.username}&password={parts.password.replace('%40', '@')}"
    options = "useSSL=false&serverTimezone=UTC&allowPublicKeyRetrieval=true&connectTimeout=5000"
    assert works(f"jdbc:{parts.scheme}://{HOST}:{parts.port}{parts.path}?{login}&{options}")


@servers
def test_the_first_server_that_answers_is_used(url):
    nobody = Port()
    listed = with_servers(url, nobody.number, urlsplit(url).port, nobody.number)
    try:
        assert migrate(listed)
        assert works(listed)
    finally:
        nobody.release()


def test_a_read_only_mysql_in_a_list_is_passed_over(mariadb, mysql_url):
    mariadb.sql("SET GLOBAL read_only = ON")
    try:
        with pytest.raises(RegisterError, match=f"{mariadb.port} is read-only"):
            migrate(with_servers(mysql_url, mariadb.port, mariadb.port))
    finally:
        mariadb.sql("SET GLOBAL read_only = OFF")


@pytest.mark.parametrize(("scheme", "timeout"), [("postgresql", 2), ("mysql", 0.3)])
def test_stalled_addresses_share_one_timeout_and_the_next_try_goes_on(scheme, timeout):
    """So that an agent is back to feed its watchdog, however many there are."""
    with ExitStack() as stack:
        silent = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(8)]
        listed = ",".join(f"{HOST}:{it.getsockname()[1]}" for it in silent)
        address = Address(f"{scheme}://u@{listed}/db")
        for tries in range(1, 3 if scheme == "mysql" else 2):
            with pytest.raises(RegisterError, match=r"timeout|timed out"):
                link_class(address)(address, timeout)
            tried = select.select(silent, [], [], 0)[0]
            assert tries <= len(tried) <= 2 * tries


@pytest.mark.parametrize(
    ("option", "schema"),
    [
        ("schema=ops", "ops"),
        ("schema=Ops", "Ops"),
        ("currentSchema=OPS,public", "ops"),
        ("options=" + quote("-c search_path=ops"), "ops"),
    ],
)
def test_a_schema_is_used_directly_and_through_a_pooler(postgres, postgresql_url, option, schema):
    url = postgresql_url
    postgres.sql(f'CREATE SCHEMA "{schema}" AUTHORIZATION {database_of(url)}', url)
    with PgBouncer(url, default_pool_size=1) as pooler:
        assert migrate(f"{pooler.url}?{option}")
        assert works(f"{pooler.url}?{option}")
        with pytest.raises(RegisterError, match="no distrib tables"):  # nothing stays behind
            works(pooler.url)
    assert works(f"{url}?{option}")
    tables = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'distrib%'"
    assert postgres.sql(tables, url) == [(schema,)]


def test_the_printed_sql_names_the_schema(postgres, postgresql_url):
    with closing(postgres.connect(postgresql_url)) as admin:
        admin.execute("CREATE SCHEMA ops")
        admin.execute(migration_sql(f"{postgresql_url}?schema=ops"))
        assert admin.execute("SELECT * FROM ops.distrib_messages").fetchall() == []
