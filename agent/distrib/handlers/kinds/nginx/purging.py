"""Purges one cache as the current user, or says why that would fail."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby, islice

from distrib.common.grammar import parse_url
from distrib.handlers.folders.links import resolve
from distrib.handlers.folders.mounts import read_mounts
from distrib.handlers.folders.opening import Unclearable, explain, open_cache, open_resolved
from distrib.handlers.folders.protocol import HelperReply, Session

from .index import FILES_PER_TURN, Index
from .invalidating import Invalidator
from .keys import KeyForm
from .matching import by_tags, by_urls

_SAMPLE = 1000
_NO_PATH = "put $request_uri in the cache key"


def index_pages(session: Session, folder: str, missing_ok: bool) -> HelperReply:
    index = session.index = session.index or Index()
    return _with_index(index, folder, missing_ok, lambda root: HelperReply([]))


def check_pages(session: Session, folder: str, missing_ok: bool) -> HelperReply:
    index = Index(_SAMPLE)
    return _with_index(index, folder, missing_ok, lambda root: _check(index, root))


def purge_pages(
    session: Session, folder: str, missing_ok: bool, tags: list[str], urls: list[str], form: KeyForm
) -> HelperReply:
    """With neither tags nor URLs, it removes everything."""
    index = session.index = session.index or Index()
    return _with_index(index, folder, missing_ok, lambda _: _purge(index, folder, tags, urls, form))


def _with_index(
    index: Index, folder: str, missing_ok: bool, work: Callable[[str], HelperReply]
) -> HelperReply:
    """Updates the index, under the rules of `clear`. `work` gets the folder without links."""
    try:
        resolved = resolve(folder)
        with open_cache(resolved, missing_ok, {}, read_mounts()) as descriptor:
            if descriptor is None:
                return HelperReply([])
        index.update(resolved.path)
        return work(resolved.path)
    except NotADirectoryError:
        return HelperReply(
            [f"cannot purge {folder}: it is no folder: name the one in *_cache_path"]
        )
    except (Unclearable, OSError) as error:
        return HelperReply([f"cannot purge {folder}: {explain(error)}"])


def _purge(
    index: Index, folder: str, tags: Sequence[str], urls: Sequence[str], form: KeyForm
) -> HelperReply:
    pages, notes = index.pages, []
    if not index.watcher:
        notes.append("every file was read: raise the limits in fs.inotify to keep an index")
    if not pages and index.stranger:
        notes.append(f"{folder} holds other files, and no cached response")
    if tags and pages and not any(page.tags for page in pages.values()):
        notes.append("no cached response has a Cache-Tag header, or another with tags")
    if tags or urls:
        stale = by_urls(pages, [parse_url(url) for url in urls], form)
        if not all(pages[it].stem for it in stale):
            notes.append(f"all responses with no URL in their key were removed: {_NO_PATH}")
        stale |= by_tags(pages, tags)
    else:
        stale = set(pages)
    removed, failures = 0, list[OSError]()
    for level, paths in groupby(sorted(stale), os.path.dirname):
        while names := [os.path.basename(path) for path in islice(paths, FILES_PER_TURN)]:
            removed += _remove(level, names, failures)
            index.follow()  # or the notices of many deletions would overflow the queue
    return HelperReply(
        [f"cannot purge {folder}: {explain(it)}" for it in failures[:1]], removed, notes
    )


def _remove(path: str, names: list[str], failures: list[OSError]) -> int:
    """Follows no link, and deletes only what it finds to be a cache file."""
    removed, invalidator = 0, Invalidator()
    try:
        folder = open_resolved(path)
        try:
            for name in names:
                if invalidator.file(folder, name):
                    with suppress(FileNotFoundError):
                        os.unlink(name, dir_fd=folder)
                        removed += 1
        finally:
            os.close(folder)
    except FileNotFoundError:
        pass
    except OSError as error:
        failures.append(error)
    if invalidator.first_failure:
        failures.append(invalidator.first_failure)
    return removed


def _check(index: Index, root: str) -> HelperReply:
    if os.statvfs(root).f_flag & os.ST_RDONLY:
        raise Unclearable("it is read-only here: add it to ReadWritePaths= in the agent's unit")
    if not index.pages and index.stranger:
        raise Unclearable(f"it holds {index.stranger} and no cache: name the one in *_cache_path")
    for path in {*index.pages, *map(os.path.dirname, index.pages)}:
        if not os.access(path, os.W_OK, effective_ids=True) and os.path.exists(path):
            raise Unclearable(f"{path} is not writable: set user to that of nginx's workers")
    if index.pages and not any(page.stem for page in index.pages.values()):
        return HelperReply([f"no key in {root} has a path, so a URL clears all of it: {_NO_PATH}"])
    return HelperReply([])
