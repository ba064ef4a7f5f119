"""Runs the checks in order, and skips those that depend on one that has failed."""

from collections.abc import Iterator
from contextlib import closing

from distrib.config import Config, read_variable
from distrib.doctor import fleet, register
from distrib.doctor.connector import check_connector, check_stores
from distrib.doctor.findings import Finding, note, ok, problem
from distrib.doctor.keys import check_key_files, sender_fingerprint
from distrib.doctor.node import check_node
from distrib.doctor.service import check_node_as, check_url_files, find_service
from distrib.doctor.site import check_site
from distrib.doctor.watched import check_watched
from distrib.errors import DistribError, RegisterError
from distrib.fleet.store import FleetStore
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.database import Database
from distrib.registry.sql.store import SqlStore
from distrib.registry.sql.wakeups import Wakeups

_TIMEOUT = 5


def examine(path: str | None, user: str | None = None) -> Iterator[Finding]:
    """`user` is the one as whom the agent runs, if that is not the caller."""
    try:
        config = Config(path)
    except DistribError as error:
        yield problem("config", str(error), "correct the file: its other settings were not checked")
        if url := read_variable("DISTRIB_URL"):
            yield from _check_url_alone(url)
        return
    service = find_service(config, user)
    try:
        address = Address.from_config(config)
    except DistribError as error:
        address = None
        yield problem("config", str(error), "correct register.url, url_file or DISTRIB_URL")
    else:
        yield ok(
            "config", f"{config.path} is valid" if config.path else "from the environment alone"
        )
    yield from check_key_files(config)
    if service:
        yield from check_url_files(service, config)
    hooks = config.alerts or config.purges
    if config.handlers or config.schedule or hooks or config.security.trusted_keys:
        yield from check_node_as(service, config) if service else check_node(config)
    else:
        yield ok("handlers", "none are configured, as on a sender")
    yield from check_site(config)
    yield from check_connector(config)
    yield from check_stores(config)
    if address:
        yield from _check_remote(config, address)


def _check_url_alone(url: str) -> Iterator[Finding]:
    try:
        yield from register.check_connection(Address(url), _TIMEOUT)
    except DistribError as error:
        yield register.unreachable(error)


def _check_remote(config: Config, address: Address) -> Iterator[Finding]:
    try:
        for finding in register.check_connection(address, _TIMEOUT):
            yield finding
            if finding.check == "schema" and finding.level == "problem":
                return
        database = Database(address, _TIMEOUT)
    except DistribError as error:
        yield register.unreachable(error)
        return
    with closing(database):
        try:
            store = SqlStore(database, Wakeups(database, "off"), config.register.name)
            yield register.check_writing(store)
            yield from register.check_purge_table(store, bool(config.handlers))
            yield from check_watched(config)
            yield register.check_wakeup(database, config)
            yield from fleet.check_fleet(FleetStore(store), sender_fingerprint(config))
        except RegisterError as error:
            yield register.unreachable(error)
            yield note("nodes", "the fleet was not fully checked", "run `distrib doctor` again")
