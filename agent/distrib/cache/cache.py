"""An in-process cache that the fleet's purges reach.

The quick hit is written out three times, since a call would add a fifth to its time.
"""

import functools
import inspect
import math
import os
import threading
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast, overload

from distrib.cache.basis import NEVER, Basis
from distrib.cache.entries import MISSING, CacheEntry
from distrib.cache.flights import Miss, basis_of_fill
from distrib.cache.frames import Frame
from distrib.cache.inputs import PLAIN, call_key, reusable, unhashable
from distrib.cache.layout import SEQUENCE, now
from distrib.cache.locking import lock
from distrib.cache.process import process
from distrib.cache.reader import Reader
from distrib.cache.snapshots.libraries import watch_libraries
from distrib.cache.store import EntryTable
from distrib.cache.trails import current_trail, open_trail, pass_on
from distrib.common.durations import DurationLike, parse_duration
from distrib.common.grammar import Tags, listed
from distrib.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")
TagsOfCall = Tags | Callable[..., Tags]
#: The first part of a tracked value's key, so that no untracked value is taken for one.
TRACKED = object()


class Stats(NamedTuple):
    hits: int
    misses: int
    entries: int
    max_entries: int
    #: False while there is no valid lease, so that every read computes.
    serving: bool


class Cache:
    """Values in this process's memory, served only while the node's agent vouches for them.

    `ttl` counts from the start of a value's computation. `path` names the agent's memory file.
    `stale_for` goes on serving for that long after the agent's lease has ended. For `lag` after a
    purge, values live only briefly, since they may be from a replica that is behind.
    """

    def __init__(
        self,
        name: str,
        *,
        max_entries: int = 10_000,
        ttl: DurationLike | None = None,
        path: str | os.PathLike[str] | None = None,
        stale_for: DurationLike = 0,
        lag: DurationLike = 60,
    ) -> None:
        if not isinstance(max_entries, int) or max_entries < 1:
            raise UsageError(f"max_entries must be a whole number from 1, not {max_entries!r:.60}")
        self.name = name
        self._path = os.path.abspath(path) if path else None
        self._tracked_calls: Any = None
        reader = Reader(self._path, parse_duration(stale_for))
        seconds = math.inf if ttl is None else parse_duration(ttl)
        self._table = EntryTable(reader, max_entries, seconds, parse_duration(lag))
        self._entries = self._table.entries
        self._misses = 0
        watch_libraries()

    def __repr__(self) -> str:
        return f"<Cache {self.name!r}>"

    def _tracked(self) -> Any:
        if not self._tracked_calls:
            self._tracked_calls = import_module("distrib.tracking.calls").TrackedCalls(self)
        return self._tracked_calls

    def get(self, key: Hashable, default: Any = None) -> Any:
        try:
            entry = self._entries[key]
        except (KeyError, TypeError):
            pass
        else:
            value, trust = entry.value, entry.trust
            if (
                (at := now()) < trust.until
                and at < entry.expires
                and (trust.words[SEQUENCE] == entry.checked or entry.outlives_purges())
            ):
                if (trail := current_trail()) is not None:
                    trail.reads.append(entry.basis)
                entry.hits += 1
                return value
        return self._find(key, None, default)

    def get_or_set(
        self, key: Hashable, compute: Callable[[], T], tags: Tags = (), track: bool = False
    ) -> T:
        """Callers that miss at the same time share one call of `compute`, and its exception.

        With `track`, the value also depends on the rows that its queries read.
        """
        if track:
            return cast(T, self._tracked().get_or_set(_hashable(key), compute, _copied(tags)))
        try:
            entry = self._entries[key]
        except (KeyError, TypeError):
            pass
        else:
            value, trust = entry.value, entry.trust
            if (
                entry.given == tags
                and (at := now()) < trust.until
                and at < entry.expires
                and (trust.words[SEQUENCE] == entry.checked or entry.outlives_purges())
            ):
                if (trail := current_trail()) is not None:
                    trail.reads.append(entry.basis)
                entry.hits += 1
                return value  # type: ignore[no-any-return]
        tags = _copied(tags)
        found: T = self._find(key, tags, MISSING)
        return self._fill(key, compute, tags) if found is MISSING else found

    async def aget_or_set(
        self,
        key: Hashable,
        compute: Callable[[], Awaitable[T]],
        tags: Tags = (),
        track: bool = False,
    ) -> T:
        """`get_or_set` for an async `compute`."""
        tags = _copied(tags)
        if track:
            return cast(T, await self._tracked().aget_or_set(_hashable(key), compute, tags))
        found: T = self._get_tagged(key, tags)
        return await self._afill(key, compute, tags) if found is MISSING else found

    @overload
    def memoize(self, function: Callable[P, T], /) -> Callable[P, T]: ...

    @overload
    def memoize(
        self,
        /,
        *,
        tags: TagsOfCall = (),
        key: Callable[..., Hashable] | None = None,
        track: bool = False,
    ) -> Callable[[Callable[P, T]], Callable[P, T]]: ...

    def memoize(
        self,
        function: Any = None,
        /,
        *,
        tags: TagsOfCall = (),
        key: Callable[..., Hashable] | None = None,
        track: bool = False,
    ) -> Any:
        """Caches a plain or async function by its arguments, or by what `key` makes of them.

        A callable `tags` gets the arguments too.
        """
        if not (function is None or callable(function)):
            raise UsageError(f"name the tags, as in memoize(tags={function!r:.60})")
        if not (key is None or callable(key)):
            raise UsageError(f"key must be a function of the arguments, not {key!r:.60}")
        tags = tags if callable(tags) else listed(tags)  # an iterator would serve only one miss
        decorate = functools.partial(self._memoized, tags, key, track)
        return decorate if function is None else decorate(function)

    def _memoized(
        self,
        tags: TagsOfCall,
        key: Callable[..., Hashable] | None,
        track: bool,
        function: Callable[..., Any],
    ) -> Any:
        entries = self._entries

        tags_of = tags if callable(tags) else None
        fixed = () if callable(tags) else tags

        by_args: dict[Hashable, CacheEntry] = {}  # a sixth faster than a key with the function

        def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, Tags]:
            given = _copied(tags_of(*args, **kwargs)) if tags_of else fixed
            return call_key(function, key, args, kwargs), given

        if track:
            return self._tracked().memoized(function, describe)

        def plain(*args: Any, **kwargs: Any) -> Any:
            # Plain arguments need no types in the key, and their tags can only be the filler's.
            is_plain = not (kwargs or key)
            for it in args:
                if type(it) not in PLAIN:
                    is_plain = False
            try:
                entry = (
                    by_args[args] if is_plain else entries[call_key(function, key, args, kwargs)]
                )
            except (KeyError, TypeError):
                pass
            else:
                value, trust = entry.value, entry.trust
                if (
                    (is_plain or entry.given == (tags_of(*args, **kwargs) if tags_of else fixed))
                    and (at := now()) < trust.until
                    and at < entry.expires
                    and (trust.words[SEQUENCE] == entry.checked or entry.outlives_purges())
                ):
                    if (trail := current_trail()) is not None:
                        trail.reads.append(entry.basis)
                    entry.hits += 1
                    return value
            name, given = describe(args, kwargs)
            if (found := self._find(name, given, MISSING)) is MISSING:
                found = self._fill(name, functools.partial(function, *args, **kwargs), given)
            if is_plain:
                with lock:
                    self._table.add_to_index(name, by_args, args)
            return found

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            name, given = describe(args, kwargs)
            if (found := self._get_tagged(name, given)) is not MISSING:
                return found
            return await self._afill(name, functools.partial(function, *args, **kwargs), given)

        return functools.wraps(function)(
            awaiting if inspect.iscoroutinefunction(function) else plain
        )

    def _get_tagged(self, key: Hashable, tags: Tags) -> Any:
        """The value or MISSING. The cache may keep `tags`."""
        entry = self._entries.get(_hashable(key))
        is_known = entry is not None and entry.given == tags
        return self.get(key, MISSING) if is_known else self._find(key, tags, MISSING)

    def _find(self, key: Hashable, tags: Tags | None, default: Any) -> Any:
        names = () if tags is None else listed(tags)
        with lock:
            process.sweep()
            if entry := self._table.find(_hashable(key), names):
                entry.given = entry.given if tags is None else tags
                pass_on(entry.basis)
                entry.hits += 1
                return entry.value
        self._misses += 1
        return default

    def _fill(self, key: Hashable, compute: Callable[[], T], tags: Tags, alone: bool = False) -> T:
        miss = Miss(self._table, key, listed(tags), None, alone)
        while miss.must_wait():
            woken = threading.Event()
            try:
                woken.wait(miss.wait_with(woken.set))
            finally:
                miss.stop_waiting()
        if miss.value is MISSING:
            with miss:
                miss.value = reusable(compute())
        return cast(T, _ended(miss, tags))

    async def _afill(
        self, key: Hashable, compute: Callable[[], Awaitable[T]], tags: Tags, alone: bool = False
    ) -> T:
        import asyncio

        miss = Miss(self._table, key, listed(tags), loop := asyncio.get_running_loop(), alone)
        while miss.must_wait():
            woken = asyncio.Event()
            wake = functools.partial(loop.call_soon_threadsafe, woken.set)
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(miss.wait_with(wake)):
                        await woken.wait()
            finally:
                miss.stop_waiting()
        if miss.value is MISSING:
            with miss:
                miss.value = reusable(await compute())
        return cast(T, _ended(miss, tags))

    def token(self) -> Frame:
        """Take one before reading the data that a value is made from, and give it to `set`."""
        with lock:
            return self._table.begin(open_trail())

    def set(
        self,
        key: Hashable,
        value: Any,
        *,
        token: Frame,
        tags: Tags = (),
        ttl: DurationLike | None = None,
    ) -> bool:
        """Stores nothing, and returns False, if there is no lease, or if since `token` a purge has
        reached `tags` or the key was deleted. `ttl` replaces the cache's, and may be `math.inf`."""
        if not isinstance(token, Frame):
            raise UsageError(f"token must come from Cache.token(), not be {token!r:.60}")
        ttl = self._table.ttl if ttl is None else ttl
        seconds = ttl if isinstance(ttl, int | float) else parse_duration(ttl)
        return self._set(_hashable(key), reusable(value), token, tags, token.began + seconds)

    def _set(
        self, key: Hashable, value: Any, frame: Frame, tags: Tags, expires: float, size: int = 0
    ) -> bool:
        with lock:
            process.sweep()
            if not frame.is_here:  # what its caller has read since the token is not known
                pass_on(Basis(frozenset(listed(tags)), expires=NEVER))
                return False
            basis = frame.gather(listed(tags))
            entry = self._table.keep(key, value, frame, basis, expires, size)
            for it in basis_of_fill(basis, entry):
                frame.pass_on_fill(it)
        return entry is not None

    def delete(self, key: Hashable) -> bool:
        """In this process alone. Returns whether the key had a value."""
        with lock:
            had_value = self._table.delete(_hashable(key))
            return bool(self._tracked_calls and self._table.delete((TRACKED, key))) or had_value

    def clear(self) -> None:
        """In this process alone."""
        with lock:
            self._table.clear()

    def stats(self) -> Stats:
        with lock:
            table, is_serving = self._table, self._table.read_lease() is not None
            table.sweep(math.inf)
            hits, entries = table.count_hits(), len(table.entries)
        return Stats(hits, self._misses, entries, table.max_entries, is_serving)


def _copied(tags: Tags) -> Tags:
    """Equal to `tags` if they can be compared, and safe from changes and from being used up."""
    if type(tags) in (str, tuple, frozenset):
        return tags
    return set(tags) if type(tags) is set else list(tags) if type(tags) is list else listed(tags)


def _ended(miss: Miss, tags: Tags) -> Any:
    if miss.entry:
        miss.entry.given = tags
    return miss.value


def _hashable(key: Hashable) -> Hashable:
    try:
        hash(key)
    except TypeError as error:
        raise unhashable(error) from None
    return key
