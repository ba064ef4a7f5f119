"""Create the table of messages."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def _name(length: int) -> sa.types.TypeEngine[str]:
    text = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    return text.with_variant(sa.VARBINARY(length), "mysql")


def upgrade() -> None:
    # MySQL commits each statement on its own, so an earlier try may have got part of the way.
    found = None if op.get_context().as_sql else sa.inspect(op.get_bind())
    if not (found and found.has_table("distrib_messages")):
        _create_table()
    if not (found and found.has_index("distrib_messages", "distrib_messages_purge")):
        op.create_index(
            "distrib_messages_purge",
            "distrib_messages",
            ["purge_at", "register"],
            postgresql_where=sa.text("purge_at IS NOT NULL"),
        )


def _create_table() -> None:
    zero = sa.text("0")
    body = sa.Text().with_variant(sa.BLOB(), "sqlite").with_variant(sa.BLOB(2**32 - 1), "mysql")
    op.create_table(
        "distrib_messages",
        sa.Column("register", _name(64), primary_key=True),
        sa.Column("topic", _name(512), primary_key=True),
        sa.Column("key", _name(255), primary_key=True),
        sa.Column("version", sa.BigInteger, nullable=False, server_default=zero),
        sa.Column("kill", sa.SmallInteger, nullable=False, server_default=zero),
        sa.Column("ready_at", sa.BigInteger, nullable=False, server_default=zero),
        sa.Column("expires_at", sa.BigInteger, nullable=False, server_default=sa.text(str(2**62))),
        sa.Column("touched_at", sa.BigInteger, nullable=False, server_default=zero),
        sa.Column("purge_at", sa.BigInteger),
        sa.Column("owner", _name(64)),
        sa.Column("attempts", sa.Integer, nullable=False, server_default=zero),
        sa.Column("body", body, nullable=False),
        mysql_engine="InnoDB",
    )
