"""`track=True`, for a `Cache`."""

import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from distrib.cache import Cache
from distrib.cache.cache import TRACKED
from distrib.cache.entries import MISSING
from distrib.cache.locking import lock
from distrib.common.grammar import Tags
from distrib.tracking.explaining import NOT_KEPT, Explanation, listeners, tell, warn_once
from distrib.tracking.queries.reading import TrackedRun
from distrib.tracking.queries.source import source_for
from distrib.tracking.queries.writes import written_tags
from distrib.tracking.values import holds_orm_object, packed, unpacked

Describe = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Hashable, Tags]]


class TrackedCalls:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._source = cache, source_for(cache)

    def memoized(self, function: Callable[..., Any], describe: Describe) -> Any:
        def plain(*args: Any, **kwargs: Any) -> Any:
            key, tags = describe(args, kwargs)
            return self.get_or_set(key, functools.partial(function, *args, **kwargs), tags)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            key, tags = describe(args, kwargs)
            return await self.aget_or_set(key, functools.partial(function, *args, **kwargs), tags)

        is_async = inspect.iscoroutinefunction(function)
        return functools.wraps(function)(awaiting if is_async else plain)

    def get_or_set(self, key: Hashable, compute: Callable[[], Any], tags: Tags) -> Any:
        name, written = (TRACKED, key), written_tags()
        readings: list[TrackedRun] = []
        if (found := self._find(name, tags, written)) is MISSING:

            def read() -> Any:
                with self._reading(compute, readings) as reading:
                    return packed(compute(), reading)

            found = self._cache._fill(name, read, tags, alone=bool(written))
        return self._finish(name, compute, found, readings)

    async def aget_or_set(
        self, key: Hashable, compute: Callable[[], Awaitable[Any]], tags: Tags
    ) -> Any:
        name, written = (TRACKED, key), written_tags()
        readings: list[TrackedRun] = []
        if (found := self._find(name, tags, written)) is MISSING:

            async def read() -> Any:
                with self._reading(compute, readings) as reading:
                    return packed(await compute(), reading)

            found = await self._cache._afill(name, read, tags, alone=bool(written))
        return self._finish(name, compute, found, readings)

    def _find(self, name: Hashable, tags: Tags, written: set[str]) -> Any:
        if not written:
            cache = self._cache  # with no tags to add, `get` is the quickest
            return cache._get_tagged(name, tags) if tags else cache.get(name, MISSING)
        with lock:  # so that the value is the one whose tags were looked at
            entry = self._cache._entries.get(name)
            is_usable = entry and written.isdisjoint(entry.basis.tags)
            return self._cache._find(name, tags, MISSING) if is_usable else MISSING

    @contextmanager
    def _reading(self, compute: Any, readings: list[TrackedRun]) -> Iterator[TrackedRun]:
        with TrackedRun(self._source, self._cache._table.ttl < math.inf) as reading:
            readings.append(reading)
            if holds_orm_object(*_given_to(compute)):
                reading.doubt("it was given an ORM object, which it did not read: pass its id")
            yield reading

    def _finish(self, name: Hashable, compute: Any, found: Any, readings: list[TrackedRun]) -> Any:
        why = readings[0].why if readings else None
        if why or listeners():
            function = getattr(compute, "func", compute)
            title = getattr(function, "__qualname__", None) or self._cache.name
            if why:
                warn_once(title, why)
            tell(self._explanation(name, title, found, readings))
        return unpacked(found)

    def _explanation(
        self, name: Hashable, title: str, found: Any, readings: list[TrackedRun]
    ) -> Explanation:
        entry = self._cache._entries.get(name)
        tags = entry.basis.tags if entry else frozenset()
        if not readings:
            return Explanation(title, "hit", None, tags)
        (reading,) = readings
        if entry and entry.value is found and not reading.why:
            return Explanation(title, "stored", None, tags)
        return Explanation(title, "uncached", reading.why or NOT_KEPT, frozenset(reading.tags))


def _given_to(compute: Any) -> list[Any]:
    if isinstance(compute, functools.partial):
        return [compute.args, compute.keywords, *_given_to(compute.func)]
    return [compute.__self__] if inspect.ismethod(compute) else []
