"""The memory file: an array of 64-bit words that one agent writes and any process reads.

Each purge has a sequence number. The agent writes it into the slots of the purge's tags, and then
into `SEQUENCE`. A value is fresh while none of its slots is above the `SEQUENCE` that was read
before its computation began. Tags that share a slot purge each other, which is safe.
"""

import os
import re
import time
from collections.abc import Iterable
from urllib.parse import unquote_to_bytes
from zlib import crc32

from distrib.errors import UsageError

#: Indexes of words. The lease is in microseconds of `CLOCK`. No sequence number is 0, so a part of
#: the file that has been zeroed counts as purged.
FORMAT, FILE_ID, SEQUENCE, LEASE_START, LEASE_END, EVERYTHING, ALL_PATHS = range(7)
_FIRST_TAG = 8
WORDS = 2**18
SIZE = 8 * WORDS

SIGNATURE = b"distrib1"
MAGIC = memoryview(SIGNATURE).cast("Q")[0]

#: It runs while the machine is suspended. A developer's macOS has no such clock, and no agent.
CLOCK: int = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
#: Readers notice within this many seconds that the path names another file.
RECHECK = 0.05

_ORIGIN = re.compile(r"^https?://[^/?#]*", re.IGNORECASE)

Tags = str | Iterable[str]


def now() -> float:
    return time.clock_gettime(CLOCK)


def default_path() -> str:
    return os.environ.get("DISTRIB_MEMORY") or "/run/distrib/memory"


def entry_slots(tags: Tags) -> tuple[int, ...]:
    """The slots that make a value with these tags stale."""
    names = listed(tags)
    has_path = any(it.startswith("/") for it in names)
    return EVERYTHING, *map(_slot, names), *([ALL_PATHS] if has_path else [])


def purged_slots(tags: Tags, urls: Tags) -> set[int]:
    """With neither tags nor URLs, it is everything."""
    names = listed(tags)
    names += [word for it in names for word in it.replace(",", " ").split() if word != it]
    slots = set(map(_slot, names))
    for url in listed(urls):
        path = _ORIGIN.sub("", url)
        slots.add(ALL_PATHS if "*" in url else _slot("/" + path.removeprefix("/")))
    return slots or {EVERYTHING}


def listed(tags: Tags) -> list[str]:
    names = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
    for name in names:
        if not isinstance(name, str):
            raise UsageError(f"a tag is text, not {name!r:.60}")
    return [it.strip() for it in names]  # as a purge does


def _slot(tag: str) -> int:
    data = tag.encode(errors="surrogatepass")
    if tag.startswith("/"):  # a path matches with any query, and however it is escaped
        data = unquote_to_bytes(data).partition(b"?")[0].partition(b"#")[0]
    return _FIRST_TAG + crc32(data) % (WORDS - _FIRST_TAG)
