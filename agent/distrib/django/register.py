"""A `Fleet` on Django's own database, to wake the nodes after a purge and to wait for them.

No purge depends on it: if it cannot be made or used, an agent's poll still finds the rows.
"""

import os
import re
import threading
import time
from functools import cache
from typing import Any
from urllib.parse import quote, urlencode

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections

from distrib.config import Config
from distrib.errors import ConfigError
from distrib.fleet.client import Fleet
from distrib.fleet.model.scopes import Scope
from distrib.fleet.watch.broadcast import Broadcast

#: Options of Django and its drivers that say nothing of which server is meant, or how to log in.
_IGNORED = frozenset(
    """pool server_side_binding assume_role isolation_level cursor_factory prepare_threshold context
    client_encoding charset collation init_command sql_mode autocommit use_unicode local_infile
    read_timeout write_timeout""".split()  # noqa: SIM905
)
#: In seconds: for how long a worker keeps a connection that it has opened for this.
_KEPT = 5
_used_at: dict[Fleet, float] = {}
_closers: dict[Fleet, threading.Thread] = {}
#: Without DISTRIB_REGISTER, the fleet of the default name leads to the one that the database has.
_found: dict[Fleet, Fleet] = {}


def database_alias() -> str:
    return str(getattr(settings, "DISTRIB_DATABASE", DEFAULT_DB_ALIAS))


def database_url() -> str:
    """Raises ConfigError if it cannot be known. An unknown option is refused at the login."""
    connection = connections[database_alias()]
    given: dict[str, Any] = connection.settings_dict
    if connection.vendor == "sqlite":
        if connection.is_in_memory_db() or str(given["NAME"]).startswith("file:"):
            raise ConfigError("the database is no plain SQLite file")
        return f"sqlite:///{quote(os.path.abspath(given['NAME']))}"
    options = {name: it for name, it in given["OPTIONS"].items() if name not in _IGNORED}
    if "read_default_file" in options:
        raise ConfigError("distrib does not read MySQL's read_default_file")
    if role := given["OPTIONS"].get("assume_role"):
        options["options"] = f"{options.get('options', '')} -c role={role}".strip()
    if isinstance(options.get("ssl"), dict):  # MySQL's
        options |= {f"ssl_{name}": it for name, it in options.pop("ssl").items()}
        options |= {} if "ssl_mode" in options or "ssl_ca" in options else {"ssl": "true"}
    for name in sorted(it for it, value in options.items() if isinstance(value, dict)):
        raise ConfigError(f"distrib does not know the database's option {name!r}")
    user, password, name = (quote(str(given[it] or ""), "") for it in ("USER", "PASSWORD", "NAME"))
    host = quote(re.sub(r"^\[|\]$", "", given["HOST"] or ""), ",")
    port = f":{given['PORT']}" if given["PORT"] else ""
    return f"{connection.vendor}://{user}:{password}@{host}{port}/{name}?{urlencode(options)}"


class _DjangoConfig(Config):
    """`DISTRIB_URL` does not override it: the rows are in Django's database."""

    @property
    def url(self) -> str:
        return self.register.url or ""


@cache
def _open(url: str, name: str | None) -> Fleet:
    return Fleet(_DjangoConfig.from_mapping({"register": {"url": url, "name": name}}))


def probe() -> Fleet:
    """It connects only when it is used. Raises ConfigError, as when the driver is missing."""
    return _open(database_url(), getattr(settings, "DISTRIB_REGISTER", None))


def expect(scope: Scope, ticket: str) -> Broadcast | None:
    """For a purge whose rows have been committed. None if no agent has ever used the database."""
    return fleet.purger.expect(scope, ticket) if (fleet := fleet_of_database()) else None


def fleet_of_database() -> Fleet | None:
    fleet = _used(probe())
    if getattr(settings, "DISTRIB_REGISTER", None):
        return fleet
    if fleet not in _found:  # a row that names no register is for the only fleet, whatever its name
        if len(names := fleet.store.leases.fleets()) > 1:
            raise ConfigError(f"the database has the fleets {names}: set DISTRIB_REGISTER")
        if not names:
            return None
        _found[fleet] = fleet if names == [fleet.store.name] else _open(fleet.config.url, names[0])
    return _used(_found[fleet])


def _used(fleet: Fleet) -> Fleet:
    _used_at[fleet] = time.monotonic()
    if not ((closer := _closers.get(fleet)) and closer.is_alive()):
        closer = _closers[fleet] = threading.Thread(target=_let_go, args=[fleet], daemon=True)
        closer.start()
    return fleet


def _let_go(fleet: Fleet) -> None:
    """Closes its idle connections now and then, until well after its last use."""
    while time.monotonic() < _used_at[fleet] + _KEPT:
        time.sleep(_KEPT)
        fleet.store.close()
