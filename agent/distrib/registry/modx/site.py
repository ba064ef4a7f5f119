"""A MODX site's database: its URL, the shape of its tables, and its local time."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from distrib.errors import ConfigError, SetupError, UsageError
from distrib.registry.modx.payloads import SECOND
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.database import Database
from distrib.registry.sql.connections.link import Link

if TYPE_CHECKING:
    from distrib.registry.sql.connections.drivers.mysql import MysqlLink

T = TypeVar("T")
#: Runs a statement with values, and returns its rows.
Sql = Callable[..., Any]

_NAME_CHARACTERS = 191
_BEYOND_THREE_BYTES = re.compile("[\U00010000-\U0010ffff]")
_TABLES = ("queues", "topics", "messages")
_SHAPE = """
    SELECT t.TABLE_NAME, t.ENGINE, c.CHARACTER_SET_NAME
    FROM information_schema.TABLES t JOIN information_schema.COLUMNS c USING (TABLE_NAME)
    WHERE t.TABLE_SCHEMA = DATABASE() AND c.TABLE_SCHEMA = DATABASE() AND t.TABLE_NAME = %s
      AND c.COLUMN_NAME IN ('id', 'name', 'payload') AND c.CHARACTER_SET_NAME IS NOT NULL"""


class Site(Database):
    def __init__(self, url: str, folder: Path) -> None:
        address = Address(url[len("modx+") :], folder)
        prefix = address.options.pop("prefix", "modx_")
        if re.search(r"[?&]prefix=(&|$)", url):  # the URL's parser drops an empty value
            prefix = ""
        if not re.fullmatch(r"[A-Za-z0-9_$-]{0,47}", prefix):
            raise ConfigError("the URL's prefix must be up to 47 letters, digits and _ - $")
        zone = dict(address.url.query).get("timezone")
        self._zone = _zone(zone)
        # With no zone given, backdate messages so that they are due in the site's zone too.
        self._backdating = timedelta(hours=0 if zone else 12)
        self._tables = {name: f"{prefix}register_{name}" for name in _TABLES}
        self._quoted = {name: f"`{table}`" for name, table in self._tables.items()}
        self._holds_emoji = False
        super().__init__(address)

    def _check_schema(self, link: Link) -> None:
        charsets = set()
        for table in self._tables.values():
            rows = cast("MysqlLink", link).query(_SHAPE, [table]).rows
            if not rows:
                raise SetupError(f"{self.address} has no table {table}: check the URL's ?prefix=")
            for _, engine, charset in rows:
                if engine != "InnoDB":
                    raise SetupError(
                        f"{table} has no transactions: run ALTER TABLE {table} ENGINE=InnoDB"
                    )
                if not charset.startswith("utf8"):
                    raise SetupError(f"{table} is in {charset}: convert it to utf8mb4")
                charsets.add(charset)
        self._holds_emoji = charsets == {"utf8mb4"}
        self._schema_checked = True

    def run(self, work: Callable[[Sql], T], transaction: bool = False) -> T:
        """In statements, {queues}, {topics} and {messages} stand for the tables."""

        def lend(link: Link) -> T:
            mysql = cast("MysqlLink", link)

            def sql(text: str, *values: Any, many: bool = False) -> Any:
                return mysql.query(text.format_map(self._quoted), values, many).rows

            # An error rolls back, or closes the connection.
            if transaction:
                mysql.start_transaction()
            result = work(sql)
            if transaction:
                mysql.commit()
            return result

        return self.use(lend)

    def text_fault(self, text: str) -> str | None:
        if not self._schema_checked:
            self.use(lambda link: None)
        if not self._holds_emoji and _BEYOND_THREE_BYTES.search(text):
            return "they are in utf8mb3, which has no emoji or other characters past U+FFFF"
        return None

    def name_fault(self, name: str) -> str | None:
        if len(name) > _NAME_CHARACTERS:
            return f"it is over {_NAME_CHARACTERS} characters"
        return self.text_fault(name)

    def local(self, moment: int) -> datetime:
        """The site's wall clock, in whole seconds."""
        try:
            return datetime.fromtimestamp(moment // SECOND, self._zone)
        except (ValueError, OverflowError):
            raise UsageError("MODX's tables cannot hold a time after the year 9999") from None

    def valid_from(self, ready_at: int, now: int) -> datetime:
        """MODX's `valid`. Never early: rounded up, and past an hour that DST is about to repeat."""
        if ready_at <= now:
            return self.local(now) - self._backdating
        valid = self.local(ready_at + SECOND - 1)
        if valid.fold and self.local(now).utcoffset() != valid.utcoffset():
            return valid + _repeated(valid)
        return valid

    def moment(self, local: datetime) -> int:
        return int(local.replace(tzinfo=self._zone).timestamp()) * SECOND


def _repeated(local: datetime) -> timedelta:
    """By how much the clocks have gone back, while they show a time for the second time."""
    return timedelta(seconds=local.timestamp() - local.replace(fold=0).timestamp())


def _zone(name: str | None) -> tzinfo:
    try:
        return UTC if name in (None, "UTC") else ZoneInfo(str(name))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ConfigError(
            f"the URL's timezone {name!r:.60} is unknown: name one such as Europe/Moscow"
        ) from None
