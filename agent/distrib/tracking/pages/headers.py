"""The headers that tell proxies what a page depends on, and people what became of it."""

import re
from collections.abc import Collection
from typing import Any

from django.conf import settings

from distrib.common.grammar import words
from distrib.tracking.explaining import Outcome
from distrib.tracking.tags import ANY_WRITE, WATCHED, widened

#: For a page whose reads are not all known.
UNKNOWN_TAGS = frozenset([ANY_WRITE, WATCHED])
#: nginx has 4 KiB for all of a response's headers, by default.
_MOST_BYTES = 2000
_IS_PRINTABLE = re.compile(r"[!-~]+").fullmatch
#: In the terms of RFC 9211.
_STATUS = {"hit": "hit", "stored": "fwd=miss; stored", "uncached": "fwd=bypass"}


def add_tags(response: Any, tags: Collection[str], tables: Collection[str]) -> None:
    """Where they do not fit, wider tags stand for those of these watched tables."""
    given = words(response.get("Cache-Tag", ""))
    names = {it for tag in tags for it in words(tag) if _IS_PRINTABLE(it)}
    if _is_long(names) or ANY_WRITE in names:
        read = {table for it in names if (table := widened(it)) in tables}
        others = {it for it in names if widened(it) not in read}
        names = others | read
        if _is_long(names) or ANY_WRITE in names:
            names = others | UNKNOWN_TAGS
    response["Cache-Tag"] = ",".join(dict.fromkeys([*given, *sorted(names)]))


def _is_long(names: Collection[str]) -> bool:
    return sum(map(len, names)) + len(names) > _MOST_BYTES


def set_status(response: Any, outcome: Outcome, why: str | None) -> None:
    """The reason is for developers, and not for a site's visitors."""
    status = f"distrib; {_STATUS[outcome]}"
    if why and settings.DEBUG:
        status += '; detail="{}"'.format(re.sub(r"[^ !#-\[\]-~]", "?", why))
    response["Cache-Status"] = status
