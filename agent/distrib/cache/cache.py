"""An in-process cache that the fleet's purges reach."""

import functools
import inspect
import math
import os
from collections.abc import Awaitable, Callable, Hashable
from time import clock_gettime
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast, overload

from distrib.cache.entries import FillToken
from distrib.cache.flights import MISSING
from distrib.cache.layout import CLOCK, EVERYTHING, SEQUENCE, Tags, entry_slots, listed
from distrib.cache.process import enrol
from distrib.cache.reader import Reader
from distrib.cache.store import EntryTable
from distrib.common.durations import DurationLike, parse_duration
from distrib.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")
_USED_UP_BY_READING = GeneratorType, AsyncGeneratorType, map, filter, zip


class Stats(NamedTuple):
    hits: int
    misses: int
    #: Purged and expired entries count until they are read or evicted.
    entries: int
    max_entries: int
    #: False while there is no valid lease, so that every read computes.
    serving: bool


class Cache:
    """Values in this process's memory, served only while the node's agent vouches for them.

    `ttl` counts from the start of a value's computation. `path` names the agent's memory file.
    `stale_for` goes on serving for that long after the agent's lease has ended.
    """

    def __init__(
        self,
        name: str,
        *,
        max_entries: int = 10_000,
        ttl: DurationLike | None = None,
        path: str | os.PathLike[str] | None = None,
        stale_for: DurationLike = 0,
    ) -> None:
        if not isinstance(max_entries, int) or max_entries < 1:
            raise UsageError(f"max_entries must be a whole number from 1, not {max_entries!r:.60}")
        self.name = name
        reader = Reader(os.path.abspath(path) if path else None, parse_duration(stale_for))
        self._store = EntryTable(
            reader, max_entries, math.inf if ttl is None else parse_duration(ttl)
        )
        self._entries = self._store.entries
        self._hits = self._misses = 0
        enrol(self._store)

    def __repr__(self) -> str:
        return f"<Cache {self.name!r}>"

    def get(self, key: Hashable, default: Any = None) -> Any:
        try:
            entry = self._entries[key]
        except KeyError:
            pass
        else:
            view, now = entry.view, clock_gettime(CLOCK)
            if (
                now < view.trusted_until
                and now < entry.expires
                and (view.words[SEQUENCE] == entry.checked or entry.outlives_purges())
            ):
                entry.was_read = True
                self._hits += 1
                return entry.value
            if (value := self._store.find(key)) is not MISSING:
                self._hits += 1
                return value
        self._misses += 1
        return default

    def get_or_set(self, key: Hashable, compute: Callable[[], T], tags: Tags = ()) -> T:
        """Callers that miss at the same time share one call of `compute`, and its exception."""
        # The quick hit of `get` again: calling it would add a fifth to the time.
        try:
            entry = self._entries[key]
        except KeyError:
            pass
        else:
            view, now = entry.view, clock_gettime(CLOCK)
            if (
                now < view.trusted_until
                and now < entry.expires
                and (view.words[SEQUENCE] == entry.checked or entry.outlives_purges())
            ):
                entry.was_read = True
                self._hits += 1
                return entry.value  # type: ignore[no-any-return]
        value: T = self.get(key, MISSING)
        return self._fill(key, compute, tags) if value is MISSING else value

    async def aget_or_set(
        self, key: Hashable, compute: Callable[[], Awaitable[T]], tags: Tags = ()
    ) -> T:
        """`get_or_set` for an async `compute`."""
        value: T = self.get(key, MISSING)
        return await self._afill(key, compute, tags) if value is MISSING else value

    @overload
    def memoize(self, function: Callable[P, T], /) -> Callable[P, T]: ...

    @overload
    def memoize(
        self, /, *, tags: Tags | Callable[..., Tags] = ()
    ) -> Callable[[Callable[P, T]], Callable[P, T]]: ...

    def memoize(self, function: Any = None, /, *, tags: Tags | Callable[..., Tags] = ()) -> Any:
        """Caches a plain or async function by its arguments. A callable `tags` gets them too."""
        if not (function is None or callable(function)):
            raise UsageError(f"name the tags, as in memoize(tags={function!r:.60})")
        fixed = [] if callable(tags) else listed(tags)  # an iterator would serve only one miss
        get = self.get

        def tags_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tags:
            return tags(*args, **kwargs) if callable(tags) else fixed

        def decorate(function: Callable[P, T]) -> Callable[P, T]:
            call: Callable[..., Any] = function

            def plain(*args: Any, **kwargs: Any) -> Any:
                key = (call, args, *kwargs.items()) if kwargs else (call, args)
                if (value := get(key, MISSING)) is not MISSING:
                    return value
                compute = functools.partial(call, *args, **kwargs)
                return self._fill(key, compute, tags_of(args, kwargs))

            async def awaiting(*args: Any, **kwargs: Any) -> Any:
                key = (call, args, *kwargs.items()) if kwargs else (call, args)
                if (value := get(key, MISSING)) is not MISSING:
                    return value
                compute = functools.partial(call, *args, **kwargs)
                return await self._afill(key, compute, tags_of(args, kwargs))

            wrapper = awaiting if inspect.iscoroutinefunction(function) else plain
            return cast(Callable[P, T], functools.wraps(function)(wrapper))

        return decorate if function is None else decorate(function)

    def _fill(self, key: Hashable, compute: Callable[[], T], tags: Tags) -> T:
        slots = entry_slots(tags)
        while True:
            flight, is_ours = self._store.join(key, slots, None)
            if is_ours:
                with self._store.computing(key, flight):
                    flight.value = _reusable(compute())
            flight.ended.result()
            if (value := flight.outcome()) is not MISSING:
                return cast(T, value)

    async def _afill(self, key: Hashable, compute: Callable[[], Awaitable[T]], tags: Tags) -> T:
        import asyncio

        slots = entry_slots(tags)
        while True:
            flight, is_ours = self._store.join(key, slots, asyncio.current_task())
            if is_ours:
                with self._store.computing(key, flight):
                    flight.value = _reusable(await compute())
            else:
                await asyncio.wrap_future(flight.ended)
            if (value := flight.outcome()) is not MISSING:
                return cast(T, value)

    def token(self) -> FillToken:
        """Take one before reading the data that a value is made from, and give it to `set`."""
        return self._store.token()

    def set(
        self,
        key: Hashable,
        value: Any,
        *,
        token: FillToken,
        tags: Tags = (),
        ttl: DurationLike | None = None,
    ) -> bool:
        """Stores nothing, and returns False, if there is no lease, or if since `token` a purge has
        reached `tags` or the key was deleted. `ttl` replaces the cache's, and may be `math.inf`."""
        ttl = self._store.ttl if ttl is None else ttl
        seconds = ttl if isinstance(ttl, int | float) else parse_duration(ttl)
        return self._store.keep(key, value, token, entry_slots(tags), seconds)

    def delete(self, key: Hashable) -> bool:
        """In this process alone. Returns whether the key had a value."""
        return self._store.delete(key)

    def clear(self) -> None:
        """In this process alone."""
        self._store.purge({EVERYTHING})

    def stats(self) -> Stats:
        store, is_serving = self._store, self.token().view is not None
        return Stats(self._hits, self._misses, len(store.entries), store.max_entries, is_serving)


def _reusable(value: T) -> T:
    if inspect.iscoroutine(value):
        value.close()
        raise UsageError("a coroutine cannot be cached: use aget_or_set, or memoize an async def")
    if isinstance(value, _USED_UP_BY_READING):
        raise UsageError(f"a {type(value).__name__} can be read only once: cache a list instead")
    return value
