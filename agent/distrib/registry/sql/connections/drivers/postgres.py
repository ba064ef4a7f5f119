"""PostgreSQL, through psycopg's libpq wrapper.

Its cursors cannot give up on a server that has stalled, and take a round trip per statement.
Pipeline mode does a transaction in one, and leaves the waiting to us.
"""

import select
from collections.abc import Sequence
from itertools import repeat

import msgspec
import psycopg
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult

from distrib.errors import RegisterError, SetupError
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.drivers.postgres_login import log_in
from distrib.registry.sql.connections.failures import (
    DeadlockError,
    DuplicateKeyError,
    failure,
    missing_schema,
)
from distrib.registry.sql.connections.link import (
    ABANDONED_AFTER,
    Link,
    Params,
    Reply,
    Step,
)
from distrib.registry.sql.statements import Statement
from distrib.registry.store import Draft

_KINDS: dict[bytes | None, type[RegisterError]] = {
    b"40P01": DeadlockError,
    b"40001": DeadlockError,
    b"23505": DuplicateKeyError,
    b"42501": SetupError,
}
_UNDEFINED_TABLE = b"42P01"
_SYNC, _FAILED = int(ExecStatus.PIPELINE_SYNC), int(ExecStatus.FATAL_ERROR)


def _plain(text: str) -> Step:
    return Step(Statement(text), {})


def _set(settings: dict[str, str], local: bool) -> Step:
    calls = (f"set_config('{name}', ${n}, {local})" for n, name in enumerate(settings, 1))
    return Step(Statement(f"SELECT {', '.join(calls)}", list(settings), settings, False), {})


_BEGIN, _COMMIT = _plain("BEGIN"), _plain("COMMIT")
_UNFLUSHED = _plain("SELECT set_config('synchronous_commit', 'off', true)")
#: Forces index scans, so a plan made on a small table or stale statistics stays fast later.
_PLANNER = dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit"), "off")
#: A client that vanishes in the middle of a pipeline is not idle, so only TCP can tell.
_KEEPALIVES = {
    "tcp_keepalives_idle": str(ABANDONED_AFTER),
    "tcp_keepalives_interval": "1",
    "tcp_keepalives_count": str(ABANDONED_AFTER),
    "tcp_user_timeout": f"{2 * ABANDONED_AFTER}s",
}
_CONNECTION_USE = _plain(
    "SELECT sum(numbackends), current_setting('max_connections')::int"
    " - current_setting('superuser_reserved_connections')::int"
    " - coalesce(current_setting('reserved_connections', true)::int, 0) FROM pg_stat_database"
    " UNION ALL SELECT pg_stat_get_db_numbackends(oid), datconnlimit FROM pg_database"
    " WHERE datname = current_database() AND datconnlimit > 0"
    " UNION ALL SELECT (SELECT count(*) FROM pg_stat_get_activity(NULL) a"
    " WHERE a.usesysid = r.oid), rolconnlimit FROM pg_roles r"
    " WHERE rolname = session_user AND rolconnlimit > 0"
)


class PostgresLink(Link):
    kind = "postgres"
    engine_url = "postgresql+psycopg://"
    migration_lock = "SELECT pg_advisory_xact_lock(28263364822264162)"
    connect = staticmethod(log_in)

    def __init__(self, address: Address, timeout: float) -> None:
        super().__init__(address, timeout)
        self._pg: PGconn = self.driver.pgconn
        self._pg.enter_pipeline_mode()
        self._poller = select.poll()
        self._poller.register(self._pg.socket, select.POLLIN)
        self._prepared: dict[str, bytes] = {}
        self._open = False
        settings = _PLANNER | {
            "idle_in_transaction_session_timeout": f"{min(timeout, ABANDONED_AFTER) * 1000:.0f}",
            **({"search_path": address.search_path} if address.search_path else {}),
        }
        #: Sent with each transaction behind a pooler, which keeps no session settings.
        self._set_once = _set(settings, local=True)
        self.direct = False  # until the backend's real pid matches the one given at login
        if address.is_pooled:
            return
        try:
            ((backend,),) = self.run([_plain("SELECT pg_backend_pid()")])[0].rows
            if int(backend) == self._pg.backend_pid:
                self._set_up_session(settings)
            address.is_pooled = not self.direct
        except BaseException:
            self.close()
            raise

    def _set_up_session(self, common: dict[str, str]) -> None:
        settings = {
            **common,
            **_KEEPALIVES,
            "plan_cache_mode": "force_generic_plan",
            "default_transaction_isolation": "read committed",
            # A statement that we have given up on must not hold a connection for long.
            "statement_timeout": f"{self.timeout * 2000:.0f}",
        }
        self.run([_set(settings, local=False)])
        self.direct = True

    def put_step(self, register: str, rows: list[tuple[Draft, Params]], replace: bool) -> Step:
        drafts = [{**row, "topics": d.topics, "body": d.body.decode()} for d, row in rows]
        params = {"register": register, "drafts": msgspec.json.encode(drafts)}
        return Step(self.statement("insert_drafts", replace), params)

    def wake_steps(self, channels: Sequence[str], hint: bytes) -> list[Step]:
        return [Step(self.statement("notify"), {"channels": ",".join(channels), "hint": hint})]

    def fileno(self) -> int:
        return self._pg.socket

    def connection_use(self) -> list[tuple[int, int]]:
        rows = self.run([_CONNECTION_USE])[0].rows
        return [(int(used), int(allowed)) for used, allowed in rows]

    def listen(self, channels: Sequence[str]) -> None:
        self.run([_plain(f"LISTEN {channel}") for channel in channels])
        self.listening = True

    def drain(self) -> list[bytes]:
        try:
            self._pg.consume_input()
            return [notification.extra for notification in iter(self._pg.notifies, None)]
        except psycopg.Error as error:
            self.close()
            raise failure(self.address, str(error).splitlines()[0]) from None

    def begin(self, step: Step) -> Reply:
        self._open = True
        first = [] if self.direct else [self._set_once]
        return _reply(self._exchange([_BEGIN, *first, step])[-1])

    def run(self, steps: Sequence[Step], durable: bool = True) -> list[Reply]:
        last = [_COMMIT] if self._open else [] if durable else [_UNFLUSHED]
        first = [] if self.direct or self._open else [self._set_once]
        self._open = False
        results = self._exchange([*first, *steps, *last])[len(first) :]
        return [_reply(result) for result in results[: len(steps)]]

    def _exchange(self, steps: Sequence[Step]) -> list[PGresult]:
        try:
            preparing = self._send(steps)
            results = self._receive()
        except psycopg.Error as error:
            raise failure(self.address, str(error).splitlines()[0]) from None
        for result in results:
            if result.status == _FAILED:
                raise self._abandon(result)
        return [r for n, r in enumerate(results) if n not in preparing] if preparing else results

    def _send(self, steps: Sequence[Step]) -> set[int]:
        """Returns the places in the pipeline that only prepare a statement."""
        pg = self._pg
        preparing: set[int] = set()
        for place, step in enumerate(steps):
            statement, params = step.statement, step.params
            assert isinstance(params, dict)
            values = [
                value if value is None or type(value) is bytes else str(value).encode()
                for value in statement.values(params)
            ]
            if not self.direct:
                pg.send_query_params(statement.text.encode(), values)
                continue
            if (name := self._prepared.get(statement.text)) is None:
                name = self._prepared[statement.text] = b"s%d" % len(self._prepared)
                pg.send_prepare(name, statement.text.encode())
                preparing.add(place + len(preparing))
            pg.send_query_prepared(name, values)
        pg.pipeline_sync()
        while pg.flush():
            self._poller.modify(pg.socket, select.POLLIN | select.POLLOUT)
            self._wait()
            self._poller.modify(pg.socket, select.POLLIN)
        return preparing

    def _receive(self) -> list[PGresult]:
        pg = self._pg
        results: list[PGresult] = []
        while True:
            while pg.is_busy():
                self._wait()
            if (result := pg.get_result()) is not None:
                if result.status == _SYNC:
                    return results
                results.append(result)
            elif pg.status:
                raise psycopg.OperationalError("the server closed the connection")

    def _wait(self) -> None:
        if not self._poller.poll(self.timeout * 1000):
            raise failure(self.address, f"no answer within {self.timeout:g} s")
        self._pg.consume_input()

    def _abandon(self, result: PGresult) -> RegisterError:
        state = result.error_field(DiagnosticField.SQLSTATE)
        self._open = False
        # Some statements of the aborted pipeline were never prepared, so start again with none.
        self._prepared.clear()
        if self._pg.transaction_status == TransactionStatus.INERROR:
            self._pg.send_query_params(b"ROLLBACK", None)
        if self.direct:
            self._pg.send_query_params(b"DEALLOCATE ALL", None)
        self._exchange([])
        if state == _UNDEFINED_TABLE:
            return missing_schema(self.address)
        cause = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        kind = _KINDS.get(state, RegisterError)
        return failure(self.address, cause.decode(errors="replace"), kind)


def _reply(result: PGresult) -> Reply:
    if not result.ntuples:
        return Reply((), result.command_tuples or 0)
    value, numbers = result.get_value, range(result.ntuples)
    columns = [map(value, numbers, repeat(column)) for column in range(result.nfields)]
    return Reply(list(zip(*columns, strict=True)), result.command_tuples or 0)


LINK = PostgresLink
