"""A URL that asks for TLS or verification gets it, or is refused."""

import os
from contextlib import closing
from urllib.parse import quote

import pytest

from distrib import Registry
from distrib.config import Config
from distrib.errors import ConfigError, RegisterError
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.link import Step, link_class
from distrib.registry.sql.migrate import migrate
from distrib.registry.sql.statements import Statement
from distrib.registry.sql.store import SqlStore
from support.configs import write_toml
from support.modx import create_tables
from support.servers import Postgres, database_of, mysql_server
from support.servers.certificates import Certificates
from support.servers.ports import HOST

ENCRYPTS = """
    sslmode=require ssl_mode=REQUIRED ssl-mode=Required ssl=true ssl=1 ssl useSSL=true
    requireSSL=true tls=skip-verify sslmode=no-verify sslaccept=accept_invalid_certs
    sslmode=require&sslmode=prefer ssl_mode=PREFERRED&ssl_cert=cert.pem&ssl_key=key.pem
    sslcert=cert.pem&sslkey=key.pem""".split()  # noqa: SIM905
CHECKS_AUTHORITY = """
    sslrootcert={ca} sslca={ca} ssl_ca={ca} sslcert={ca} sslmode=require&sslrootcert={ca}
    sslmode=prefer&sslrootcert={ca} ssl_mode=PREFERRED&ssl_ca={ca} ssl_mode=VERIFY_CA&ssl_ca={ca}
    ssl_verify_cert=required&ssl_ca={ca} ssl=verify-ca&sslrootcert=~/{ca}""".split()  # noqa: SIM905
CHECKS_NAME = [
    *("ssl=verify-full", "sslmode=verify-full", "sslMode=VERIFY_IDENTITY", "tls=true"),
    *("ssl_verify_identity=y", "ssl_check_hostname=True", "sslaccept=strict"),
    *("sslmode=require&ssl=verify-full", "ssl_mode=PREFERRED&ssl_verify_identity=1"),
    "ssl=" + quote('{"rejectUnauthorized":true}'),
]
TRUSTS_SYSTEM = ["sslrootcert=system", "ssl_mode=VERIFY_CA", "ssl_verify_cert=required"]
UNVERIFIED = "verify failed|does not match"


@pytest.fixture(scope="module")
def certificates():
    with Certificates() as certificates:
        yield certificates


@pytest.fixture(autouse=True)
def surroundings(certificates, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(certificates.folder))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates.folder / "other-ca.pem"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module", params=["postgresql", "mysql"])
def server(request, certificates):
    ca, cert, key = certificates.ca, certificates.cert, certificates.key
    if request.param == "mysql":
        server = mysql_server(ssl="ON", ssl_ca=ca, ssl_cert=cert, ssl_key=key)
    else:
        server = Postgres(
            ssl="on", ssl_ca_file=ca, ssl_cert_file=cert, ssl_key_file=key, fsync="off"
        )
    with server:
        server.url = server.create_database().replace(HOST, "localhost")
        migrate(server.url)
        yield server


@pytest.fixture
def session(certificates, tmp_path):
    """Connects. Returns whether the server sees TLS, and on PostgreSQL the client's name."""
    folder = tmp_path / "config"
    folder.mkdir()
    for file in certificates.folder.glob("*.pem"):  # libpq wants a key of the client's own
        (folder / file.name).write_bytes(file.read_bytes())
        (folder / file.name).chmod(0o600)

    def session(url):
        address = Address(url, folder)
        with closing(link_class(address)(address, 30)) as link:
            if address.kind == "mysql":
                return bool(link.query("SHOW STATUS LIKE 'Ssl_cipher'").rows[0][1]), None
            text = "SELECT ssl, client_dn FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
            ((ssl, client),) = link.run([Step(Statement(text, (), {}, False), {})])[0].rows
            return ssl == b"t", client

    return session


def refused(session, url, cause=UNVERIFIED):
    try:
        session(url)
    except RegisterError as error:
        return any(it in str(error) for it in cause.split("|"))
    return False


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
def test_a_server_without_tls_serves_no_url_that_asks_for_it(url, session):
    asking = [*ENCRYPTS, *CHECKS_AUTHORITY, *CHECKS_NAME, *TRUSTS_SYSTEM]
    urls = [f"{url}?{it.format(ca='ca.pem')}" for it in asking] + [url.replace(":", "+ssl:", 1)]
    assert [it for it in urls if not refused(session, it, "SSL")] == []


def test_encryption_alone_takes_any_certificate(server, session):
    assert [it for it in ENCRYPTS if not session(f"{server.url}?{it}")[0]] == []
    assert not session(f"{server.url}?sslmode=disable")[0]


def test_a_certificate_of_another_authority_is_refused(server, session):
    by_address = server.url.replace("localhost", HOST)
    for options in CHECKS_AUTHORITY:
        assert session(f"{by_address}?{options.format(ca='ca.pem')}")[0], options
        assert refused(session, f"{server.url}?{options.format(ca='other-ca.pem')}"), options


def test_a_certificate_of_another_host_is_refused(server, session):
    for options in CHECKS_NAME:
        url = f"{server.url}?{options}&sslrootcert=ca.pem"
        assert session(url)[0], options
        assert refused(session, url.replace("localhost", HOST), "match"), options


def test_with_the_systems_authorities_the_name_is_checked_too(server, session, certificates):
    urls = [f"{server.url}?{it}" for it in (*TRUSTS_SYSTEM, *CHECKS_NAME)]
    if server.scheme == "postgresql":
        urls.append(f"jdbc:{server.url}?ssl=true")
    assert [it for it in urls if not refused(session, it)] == []
    os.environ["SSL_CERT_FILE"] = str(certificates.ca)
    for url in urls:
        assert session(url)[0], url
        assert refused(session, url.replace("localhost", HOST), "match"), url


def test_a_clients_certificate_is_presented(server, session):
    url = server.create_database()
    if server.scheme == "mysql":
        server.sql(f"ALTER USER {database_of(url)} REQUIRE X509")
        assert refused(session, f"{url}?ssl=true", "Access denied")
    is_encrypted, name = session(f"{url}?ssl_mode=PREFERRED&ssl_cert=cert.pem&ssl_key=key.pem")
    assert is_encrypted
    assert server.scheme == "mysql" or name == b"/CN=localhost"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("sslmode=require&sslrootcert=absent.pem", "cannot read /.*/config/absent.pem"),
        ("sslcert=absent.pem&sslkey=key.pem", "cannot read /.*/config/absent.pem"),
        ("sslmode=require&sslrootcert=", "sslrootcert is empty"),
        ("sslmode=require&sslcrl=absent.pem", "absent.pem|sslcrl"),
        ("sslkey=key.pem", "no certificate"),
        ("ssl=verify", "ssl must be one of .*verify-full"),
        ("ssl_verify_cert=maybe", "ssl_verify_cert must be one of true, false"),
        ("sslmode=disable&ssl=true", "sslmode turns TLS off"),
        ("ssl_disabled=true&ssl_ca=ca.pem", "ssl_disabled turns TLS off"),
        ("sslidentity=client.p12", "sslidentity"),
    ],
)
@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
def test_what_cannot_be_given_is_refused_by_name(scheme, session, options, cause):
    with pytest.raises(ConfigError, match=cause):
        session(f"{scheme}://u@{HOST}:1/db?{options}")


def test_every_url_of_a_config_finds_certificates_in_its_folder(server, certificates, sqlite_url):
    """The working folder is another one."""

    def configure(**sections):
        write_toml(certificates.folder / "distrib.toml", sections)
        return Config(certificates.folder / "distrib.toml")

    def as_register(url):
        with Registry(configure(register={"url": url})) as registry:
            registry.register().connect()

    def as_store(url):
        with Registry(configure(register={"url": sqlite_url}, stores={"other": url})) as registry:
            registry.register("shop", registry.store_url("other")).connect()

    def as_wakeup(url):
        config = configure(register={"url": server.url, "wakeup": url})
        with closing(SqlStore.from_config(config)) as store:
            store.listen(["/t/"]).close()

    uses = [(as_register, server.url), (as_store, server.url)]
    if server.scheme == "mysql":
        uses.append((as_store, create_tables(server, server.url).partition("?")[0]))
    else:
        uses.append((as_wakeup, server.url))
    for use, url in uses:
        use(f"{url}?sslmode=require&sslrootcert=ca.pem")
        with pytest.raises(RegisterError, match=UNVERIFIED):
            use(f"{url}?sslmode=require&sslrootcert=other-ca.pem")
