"""Finds the errors that nginx would keep in its keys zone, with no file for a purge to remove.

It does so with a response that `*_intercept_errors` hands to an `error_page`, and with its own
502 and 504.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

#: By directive, the arguments of each statement that is in force.
Settings = Mapping[str, list[list[str]]]

_LIFETIME_HEADERS = {"cache-control", "expires", "x-accel-expires"}
_OWN_ERRORS = 502, 504
_UP_TO_A_MINUTE = re.compile(r"([1-5]?\d|60)s?|1m")


class HeldError(NamedTuple):
    status: int
    fix: str
    #: A 5xx that is kept for a minute at most. No edit of the site makes that stale.
    is_brief_outage: bool = False


def held_errors(module: str, settings: Settings) -> Iterator[HeldError]:
    valid, intercept = f"{module}_cache_valid", f"{module}_intercept_errors"
    lifetimes, intercepted = settings.get(valid, []), set[int]()
    if settings.get(intercept) == [["on"]]:
        pages = settings.get("error_page", [])
        intercepted = {int(it) for args in pages for it in args[:-1] if it.isdecimal()}
    ignored = {it.lower() for args in settings.get(f"{module}_ignore_headers", []) for it in args}
    site_sets_lifetimes = not ignored >= _LIFETIME_HEADERS
    content = [
        it for it in intercepted if it < 500 and (site_sets_lifetimes or _lifetime(it, lifetimes))
    ]
    if content:
        yield HeldError(404 if 404 in content else min(content), f"set {intercept} off")
    outages = {
        status: lifetime
        for status in sorted({*_OWN_ERRORS, *intercepted})
        if status >= 500 and (lifetime := _lifetime(status, lifetimes))
    }
    if outages:
        fix = f"put `{valid} {' '.join(map(str, outages))} 0;` first"
        yield HeldError(min(outages), fix, all(map(_UP_TO_A_MINUTE.fullmatch, outages.values())))


def _lifetime(status: int, lifetimes: list[list[str]]) -> str | None:
    """None if it is not cached. The first line that names the status counts."""
    for *statuses, lifetime in lifetimes:
        if {str(status), "any"} & set(statuses or ["200", "301", "302"]):
            return lifetime if re.search("[1-9]", lifetime) else None
    return None
