"""The headers that tell proxies what a page depends on, and people what became of it."""

import re
from collections.abc import Collection
from typing import Any

from django.conf import settings
from django.utils.cache import patch_cache_control

from distrib.common.grammar import TAG_HEADERS, words
from distrib.tracking.explaining import Outcome, warn_once
from distrib.tracking.tags import ANY_WRITE, WATCHED, widened

#: For a page whose reads are not all known.
UNKNOWN_TAGS = frozenset([ANY_WRITE, WATCHED])
#: By default nginx has 4 KiB for all of a response's headers and its URL, or it answers 502.
_MOST_TAG_BYTES, _MOST_HEADER_BYTES = 2000, 3400
_IS_PRINTABLE = re.compile(r"[!-~]+").fullmatch
#: In the terms of RFC 9211.
_STATUS = {"hit": "hit", "stored": "fwd=miss; stored", "uncached": "fwd=bypass"}


def own_tags(response: Any) -> list[str]:
    return [it for header in TAG_HEADERS for it in words(response.get(header, ""))]


def add_tags(request: Any, response: Any, tags: Collection[str], tables: Collection[str]) -> None:
    """Where they do not fit, wider tags stand for those of these watched tables."""
    names = {it for tag in tags for it in words(tag) if _IS_PRINTABLE(it)} - {*own_tags(response)}
    taken = len(response.serialize_headers()) + len(response.cookies.output())
    room = min(_MOST_TAG_BYTES, _MOST_HEADER_BYTES - taken - len(request.get_full_path()))
    if _length(names) > room or ANY_WRITE in names:
        read = {table for it in names if (table := widened(it)) in tables}
        others = {it for it in names if widened(it) not in read}
        names = others | read
        if _length(names) > room or ANY_WRITE in names:
            names = others | UNKNOWN_TAGS
        if _length(names) > room and names != UNKNOWN_TAGS:
            patch_cache_control(response, private=True)  # a purge of those would miss it
            warn_once("a page", "the tags of its cached values do not fit in its Cache-Tag")
            names = set(UNKNOWN_TAGS)
    response["Cache-Tag"] = ",".join([*words(response.get("Cache-Tag", "")), *sorted(names)])


def _length(names: Collection[str]) -> int:
    return sum(map(len, names)) + len(names)


def set_status(response: Any, outcome: Outcome, why: str | None) -> None:
    """The reason is for developers, and not for a site's visitors."""
    status = f"distrib; {_STATUS[outcome]}"
    if why and settings.DEBUG:
        status += '; detail="{}"'.format(re.sub(r"[^ !#-\[\]-~]", "?", why))
    response["Cache-Status"] = status
