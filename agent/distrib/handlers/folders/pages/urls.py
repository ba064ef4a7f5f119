"""Brings a purge's URLs and a cache's keys into one spelling, so that they can be compared.

Hosts are left out: a key often has the upstream's name, and a site often has several.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

_ORIGIN = re.compile(r"https?://[^/?#]*", re.IGNORECASE)
# A key's path starts at its first slash, except for those of a scheme or an upstream's socket.
_BEFORE_PATH = re.compile(rb"(?:[^/]*://(?:unix:[^:\0]*[:\0]?)?)?[^/]*")
_SLASHES = re.compile(rb"//+")
#: What ends a URL in a key: the query, the separator before another variable, or $slice_range.
END = re.compile(rb"[?& \t|:;,#@$!^*=(\[{]|bytes=|\Z")


class Url(NamedTuple):
    #: The path and the query, normalized.
    target: bytes
    is_prefix: bool


def parse_url(text: str) -> Url:
    """From a path or a whole URL. A * makes a prefix of what comes before it."""
    text = text.partition("#")[0]
    is_prefix = "*" in text
    if origin := _ORIGIN.match(text):
        text = text[origin.end() :]
    if is_prefix:
        # Half an escape cannot be decoded, and the dot may be a regular expression's.
        text = re.sub(r"(%[0-9a-fA-F]?|\.)?\*.*", "", text)
    return Url(_normalize(b"/" + text.rstrip("?").encode()), is_prefix)


def key_target(key: bytes) -> bytes:
    """A key from its path on, normalized. Empty if it has no path."""
    return _normalize(_BEFORE_PATH.sub(b"", key, count=1))


def split(target: bytes) -> tuple[bytes, bytes]:
    """The part before the first possible end of the URL, and the rest."""
    end = END.search(target)
    assert end
    return target[: end.start()], target[end.start() :]


def tag_words(tags: Iterable[str]) -> list[bytes]:
    """Headers separate tags with spaces and commas, and people type several in the same way."""
    return list(dict.fromkeys(it for tag in tags for it in words(tag.encode()) or [b","]))


def words(tags: bytes) -> list[bytes]:
    return tags.replace(b",", b" ").split()


def _normalize(target: bytes) -> bytes:
    # $uri is decoded and $request_uri is not, so only decoding to the end makes them agree.
    while b"%" in target and (decoded := unquote_to_bytes(target)) != target:
        target = decoded
    return _SLASHES.sub(b"/", target).replace(b"+", b" ")
