"""The grammar of tags and URLs, which senders and every kind of cache share.

nginx's helper process imports it without the project's dependencies.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from distrib.errors import UsageError

#: One tag or URL, or several.
Tags = str | Iterable[str]
#: The response headers in which a page names its tags, between commas or spaces.
TAG_HEADERS = (
    "Cache-Tag",  # Cloudflare
    "Cache-Tags",  # Drupal's Varnish purger
    "Surrogate-Key",  # Fastly
    "X-Cache-Tags",  # FOSHttpCache
    "X-Drupal-Cache-Tags",  # Drupal
    "Purge-Cache-Tags",  # Drupal's HTTP purger
    "X-Magento-Tags",  # Magento
    "xkey",  # Varnish's xkey module
)

_WORD = re.compile(r"[^,\s]+", re.ASCII)
_URL = re.compile(r"/|https?://[^/?#*\s]+([/?#]|\*?$)", re.IGNORECASE)
_ORIGIN = re.compile(r"^https?://[^/?#]*", re.IGNORECASE)
_SLASHES = re.compile(rb"//+")


class Url(NamedTuple):
    #: The path and the query, normalized.
    target: bytes
    is_prefix: bool


def listed(tags: Tags) -> list[str]:
    """From what a user has given."""
    is_one = isinstance(tags, str | bytes) or not hasattr(tags, "__iter__")
    names: list[object] = [tags] if is_one else list(tags)
    if len(texts := [it.strip() for it in names if isinstance(it, str)]) < len(names):
        wrong = next(it for it in names if not isinstance(it, str))
        raise UsageError(f"tags and URLs are text, not {wrong!r:.60}")
    return texts


def words(tags: str) -> list[str]:
    """Headers separate tags with spaces and commas, and people type several in the same way."""
    return _WORD.findall(tags)


def tag_words(tags: Iterable[str]) -> list[bytes]:
    """What to look for in a cached page's headers."""
    return list(dict.fromkeys(it.encode() for tag in tags for it in words(tag) or [","]))


def is_url(text: str) -> bool:
    """A path, or a whole URL."""
    return _URL.match(text) is not None


def without_origin(url: str) -> str:
    """Hosts are never compared: a key often has the upstream's name, and a site has several."""
    return "/" + _ORIGIN.sub("", url).removeprefix("/")


def parse_url(text: str) -> Url:
    """From a path or a whole URL. A * makes a prefix of what comes before it."""
    text = text.partition("#")[0]
    # Half an escape cannot be decoded, and the dot may be a regular expression's.
    start = re.sub(r"(%[0-9a-fA-F]?|\.)?\*.*", "", without_origin(text))
    return Url(normalize(start.rstrip("?").encode(errors="surrogatepass")), "*" in text)


def normalize(target: bytes) -> bytes:
    """One spelling for all that a server may take for the same path and query."""
    # $uri is decoded and $request_uri is not, so only decoding to the end makes them agree.
    while b"%" in target and (decoded := unquote_to_bytes(target)) != target:
        target = decoded
    return _SLASHES.sub(b"/", target).replace(b"+", b" ")
