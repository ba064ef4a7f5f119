"""The tags that triggers purge and that reads depend on."""

import re
from hashlib import sha256
from uuid import UUID

#: Every tracked value has it. It is purged when a watched table's definition changes.
WATCHED = "distrib:watched"
#: Every write to a watched table purges it. It is for pages whose reads are not known.
ANY_WRITE = "distrib:any"
#: A statement that changes more rows purges the whole table, and so does a longer IN list.
MOST_ROWS = 100
UUID_DIGITS = 16

is_taggable = re.compile(r"[\w-]+", re.ASCII).fullmatch


def bulk_tag(table: str) -> str:
    """Purged in place of the rows' tags, so whatever has one of those has this too."""
    return f"{table}.*"


def row_tag(table: str, column: str, value: int | UUID) -> str:
    """A UUID is hashed, since it may be a secret and tags are not."""
    if isinstance(value, UUID):
        return f"{table}.{column}={sha256(str(value).encode()).hexdigest()[:UUID_DIGITS]}"
    return f"{table}.{column}={value}"


def widened(tag: str) -> str:
    """The table's own tag for a row's, which every write to the table purges."""
    found = re.fullmatch(r"([\w-]+)\.(?:\*|[\w-]+=-?[0-9a-f]+)", tag, re.ASCII)
    return found[1] if found else tag
