"""The tables, as the newest migration leaves them."""

from sqlalchemy import (
    BLOB,
    VARBINARY,
    BigInteger,
    Column,
    Index,
    Integer,
    MetaData,
    SmallInteger,
    Table,
    Text,
    column,
    table,
    text,
)
from sqlalchemy.types import TypeEngine

from distrib.registry.store import FOREVER

VERSION = 1
version_table = table("distrib_schema", column("version_num"))


def _name(length: int) -> TypeEngine[str]:
    """Compared byte for byte."""
    return (
        Text()
        .with_variant(Text(collation="C"), "postgresql")
        .with_variant(VARBINARY(length), "mysql")
    )


metadata = MetaData()
messages = Table(
    "distrib_messages",
    metadata,
    Column("register", _name(64), primary_key=True),
    Column("topic", _name(512), primary_key=True),
    Column("key", _name(255), primary_key=True),
    Column("version", BigInteger, nullable=False, server_default=text("0")),
    Column("kill", SmallInteger, nullable=False, server_default=text("0")),
    Column("ready_at", BigInteger, nullable=False, server_default=text("0")),
    Column("expires_at", BigInteger, nullable=False, server_default=text(str(FOREVER))),
    Column("touched_at", BigInteger, nullable=False, server_default=text("0")),
    # Apart from expires_at so that a heartbeat changes no indexed column.
    Column("purge_at", BigInteger),
    Column("owner", _name(64)),
    Column("attempts", Integer, nullable=False, server_default=text("0")),
    Column(
        "body",
        Text().with_variant(BLOB(), "sqlite").with_variant(BLOB(2**32 - 1), "mysql"),
        nullable=False,
    ),
    # Led by the time, and partial, or a planner could take it for a way to one register's topics.
    Index(
        "distrib_messages_purge",
        "purge_at",
        "register",
        postgresql_where=text("purge_at IS NOT NULL"),
    ),
)
