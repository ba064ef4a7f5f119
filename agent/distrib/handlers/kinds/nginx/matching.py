"""Finds the pages that a purge makes stale. In doubt, a page is stale."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence

from distrib.common.grammar import Url, tag_words

from .files import ANY_TAG, Page
from .keys import END, KeyForm, split

Pages = Mapping[str, Page]
_FEW_PREFIXES = 8
#: Searching every key for more paths than this would take longer than a whole clear.
_MOST_SEARCHED = 200


def by_tags(pages: Pages, tags: Sequence[str]) -> set[str]:
    if not tags:
        return set()
    is_fresh = {ANY_TAG, *(it.decode("latin-1") for it in tag_words(tags))}.isdisjoint
    return {path for path, page in pages.items() if not is_fresh(page.tags)}


def by_urls(pages: Pages, urls: Sequence[Url], form: KeyForm) -> set[str]:
    """A page whose key has no path matches every URL."""
    if not urls:
        return set()
    if form == "exact":
        return _exactly(pages, urls)
    paths = {url.target.partition(b"?")[0] for url in urls}  # the key may lack the query
    if form == "loose":
        return _starting_with(pages, paths) | {path for path, it in pages.items() if not it.stem}
    if form == "buried" and len(paths) <= _MOST_SEARCHED:
        search = re.compile(b"|".join(map(re.escape, paths))).search
        return {path for path, it in pages.items() if not it.stem or search(it.stem + it.rest)}
    return set(pages)


def _exactly(pages: Pages, urls: Sequence[Url]) -> set[str]:
    wanted: dict[bytes, set[bytes]] = {b"": set()}
    for url in urls:
        if not url.is_prefix:
            stem, rest = split(url.target)
            wanted.setdefault(stem, set()).add(rest)
    found = _starting_with(pages, [url.target for url in urls if url.is_prefix])
    for path, page in [it for it in pages.items() if it[1].stem in wanted]:
        ends = (page.rest[: end.start()] for end in END.finditer(page.rest))
        if not page.stem or not wanted[page.stem].isdisjoint(ends):
            found.add(path)
    return found


def _starting_with(pages: Pages, prefixes: Iterable[bytes]) -> set[str]:
    shortest: list[bytes] = []
    for prefix in sorted(prefixes):
        if not (shortest and prefix.startswith(shortest[-1])):
            shortest.append(prefix)
    if not shortest:
        return set()
    if len(few := tuple(shortest)) <= _FEW_PREFIXES:
        return {path for path, it in pages.items() if (it.stem + it.rest).startswith(few)}
    # No prefix starts with another, so only the last that sorts before a key can match it.
    targets = ((path, it.stem + it.rest) for path, it in pages.items())
    return {path for path, it in targets if it.startswith(few[bisect_right(few, it) - 1])}
