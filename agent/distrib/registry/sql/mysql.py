"""MySQL and MariaDB, through PyMySQL."""

import math
import ssl
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pymysql
from pymysql.constants import ER
from sqlalchemy import BigInteger, Column, ColumnElement, Insert, func, literal_column
from sqlalchemy.dialects import mysql

from distrib.errors import ConfigError, RegisterError, SetupError
from distrib.registry.sql.address import Address
from distrib.registry.sql.link import (
    STORED,
    DeadlockError,
    DuplicateKeyError,
    Link,
    Reply,
    Step,
    failure,
    missing_schema,
)
from distrib.registry.sql.schema import messages

_KINDS: dict[int, type[RegisterError]] = {
    ER.LOCK_DEADLOCK: DeadlockError,
    ER.DUP_ENTRY: DuplicateKeyError,
    ER.ACCESS_DENIED_ERROR: SetupError,
    ER.DBACCESS_DENIED_ERROR: SetupError,
    ER.TABLEACCESS_DENIED_ERROR: SetupError,
    ER.COLUMNACCESS_DENIED_ERROR: SetupError,
    ER.BAD_DB_ERROR: SetupError,
}
_MIB = 2**20
_TLS_MODES = {
    "disabled": "disabled disable false 0",
    "preferred": "preferred prefer",
    "required": "required require true 1",
    "verify_ca": "verify_ca",
    "verify_identity": "verify_identity verify_full",
}


class _Connection(pymysql.Connection):
    def _create_ssl_ctx(self, given: Any) -> ssl.SSLContext:
        """By default PyMySQL loads every CA for each connection, and then checks none."""
        return given or _unverified_context()


def _unverified_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class MysqlLink(Link):
    dialect = mysql.dialect(paramstyle="format")
    engine_url = "mysql+pymysql://"
    now = literal_column("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))", BigInteger)
    migration_lock = "SELECT GET_LOCK(CONCAT('distrib_', MD5(DATABASE())), 3600)"

    def __init__(self, address: Address, timeout: float) -> None:
        super().__init__(address, timeout)
        self._open = False
        # Gap locks would make senders, agents and the pruner deadlock.
        self.query("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        # A frozen client must not hold row locks for long. Only MariaDB has a setting for it.
        self.query(
            f"SET autocommit = 1, innodb_lock_wait_timeout = {math.ceil(timeout)}"
            f" /*M! , idle_transaction_timeout = {math.ceil(timeout)} */"
        )

    @classmethod
    def connect(cls, address: Address, timeout: float) -> Any:
        url = address.url
        options = {name.lower().replace("-", "_"): text for name, text in address.options.items()}
        settings = {
            "host": url.host,
            "port": url.port or 3306,
            "user": url.username,
            "password": (url.password or "").encode(),
            "database": url.database,
            "unix_socket": options.pop("unix_socket", options.pop("socket", None)),
            **_tls(options),
            **dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), timeout),
        }
        options.pop("connect_timeout", None)
        if options:
            raise ConfigError(
                f"unknown URL option {min(options)}: MySQL URLs take unix_socket, ssl_mode, "
                "ssl_ca, ssl_cert and ssl_key"
            )
        try:
            return _Connection(charset="utf8mb4", autocommit=None, **settings)
        except (pymysql.Error, OSError, ValueError) as error:
            raise _explain(address, error) from None

    @classmethod
    def upsert(cls) -> Insert:
        insert = mysql.insert(messages)
        return insert.on_duplicate_key_update({name: insert.inserted[name] for name in STORED})

    @classmethod
    def length(cls, column: Column[Any]) -> ColumnElement[int]:
        return func.length(column)

    def fileno(self) -> int:
        return int(self.driver._sock.fileno())

    def begin(self, step: Step) -> Reply:
        self._begin()
        return self._execute(step)

    def run(self, steps: Sequence[Step], durable: bool = True) -> list[Reply]:
        # PyMySQL splits a large insert into several statements.
        if not self._open and (len(steps) > 1 or any(_is_bulk(step) for step in steps)):
            self._begin()
        replies = [self._execute(step) for step in steps]
        if self._open:
            self.query("COMMIT")
            self._open = False
        return replies

    def _begin(self) -> None:
        self.query("BEGIN")
        self._open = True

    def _execute(self, step: Step) -> Reply:
        statement, params = step
        if isinstance(params, list):
            self._check_fits(max(len(row["body"]) for row in params))
            return self.query(statement.text, [statement.values(row) for row in params], many=True)
        return self.query(statement.text, statement.values(params))

    def _check_fits(self, body_bytes: int) -> None:
        """The server answers a larger packet by hanging up, which would pass for an outage."""
        needed = 2 * body_bytes + 4096  # PyMySQL sends bytes as hex
        if needed > _MIB and needed > self.query("SELECT @@max_allowed_packet").rows[0][0]:
            fix = f"raise max_allowed_packet to {math.ceil(needed / _MIB)}M"
            raise failure(self.address, f"to store {body_bytes:,} bytes, {fix}", SetupError)

    def query(self, text: str, values: Any = None, many: bool = False) -> Reply:
        try:
            cursor = self.driver.cursor()
            (cursor.executemany if many else cursor.execute)(text, values)
            return Reply(cursor.fetchall(), cursor.rowcount)
        except (pymysql.Error, OSError) as error:
            if self._open:
                self._open = False
                with suppress(pymysql.Error):
                    self.driver.rollback()
            raise _explain(self.address, error) from None

    def connection_use(self) -> list[tuple[int, int]]:
        ((_, used),) = self.query("SHOW GLOBAL STATUS LIKE 'Threads_connected'").rows
        ((allowed, per_user),) = self.query("SELECT @@max_connections, @@max_user_connections").rows
        use = [(int(used), allowed)]
        if per_user > 0:
            mine = "SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE USER = %s"
            use.append((self.query(mine, [self.address.url.username]).rows[0][0], per_user))
        return use


def _is_bulk(step: Step) -> bool:
    return isinstance(step.params, list) and len(step.params) > 1


def _tls(options: dict[str, str]) -> dict[str, Any]:
    """Takes the TLS options out of a URL's, and returns the driver's arguments for them."""
    authority = options.pop("ssl_ca", options.pop("sslca", None))
    certificate, key = options.pop("ssl_cert", None), options.pop("ssl_key", None)
    implied = "verify_ca" if authority else "required" if certificate else "preferred"
    for flag, meaning in (
        ("ssl_disabled", "disabled"),
        ("ssl_verify_cert", "verify_ca"),
        ("ssl_verify_identity", "verify_identity"),
    ):
        if options.pop(flag, "").lower() in ("1", "true", "yes", "on"):
            implied = meaning
    given = [options.pop(name) for name in ("ssl_mode", "sslmode", "ssl") if name in options]
    spelling = (given[0] if given else implied).lower().replace("-", "_")
    mode = next((mode for mode, words in _TLS_MODES.items() if spelling in words.split()), None)
    if mode is None:
        raise ConfigError(f"the URL's ssl_mode must be one of {', '.join(_TLS_MODES)}")
    if mode in ("disabled", "preferred"):
        return {"ssl_disabled": mode == "disabled"}
    verifies = mode != "required" or implied.startswith("verify")
    try:
        context = (
            ssl.create_default_context(cafile=authority) if verifies else _unverified_context()
        )
        if certificate:
            context.load_cert_chain(certificate, key)
    except OSError as error:
        raise ConfigError(f"cannot load the URL's ssl_ca, ssl_cert or ssl_key: {error}") from None
    context.check_hostname = mode == "verify_identity" or implied == "verify_identity"
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the server's generated certificates fail it
    return {"ssl": context}


def _explain(address: Address, error: Exception) -> RegisterError:
    code = error.args[0] if error.args else 0
    if code == ER.NO_SUCH_TABLE:
        return missing_schema(address)
    cause = error.args[-1] if error.args else None
    return failure(address, cause or "the connection is closed", _KINDS.get(code, RegisterError))


LINK = MysqlLink
