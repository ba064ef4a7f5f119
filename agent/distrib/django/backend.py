"""Django's cache API on `Cache`. Values stay in their process; only their removal travels."""

import math
import pickle
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Any, NoReturn

from asgiref.sync import sync_to_async
from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache
from django.http import HttpResponse

from distrib.cache import Cache, FillToken
from distrib.cache.layout import Tags, listed, now
from distrib.common import limits
from distrib.django import requests
from distrib.django.purging import send
from distrib.errors import UsageError
from distrib.fleet.model.scopes import make_scope
from distrib.registry.forks import fork_safe_lock

#: Django's page cache sets keys that it has not missed, and they are fills all the same.
_PAGE_KEYS = "views.decorators.cache."
#: A changed value is kept until its own purge arrives. After a rollback none does.
_CHANGE_SECONDS = 5

_adding = fork_safe_lock()


class CacheBackend(BaseCache):  # type: ignore[misc]
    """A `set` after a miss of its key fills this process. Any other `set` is a change."""

    def __init__(self, location: str, params: Mapping[str, Any]) -> None:
        super().__init__(params)
        name, options = location or "default", params.get("OPTIONS", {})
        self._tag = f"django:{name}"
        if name not in requests.caches:
            cache = Cache(
                name,
                max_entries=int(options.get("MAX_ENTRIES", 10_000)),
                path=options.get("PATH"),
                stale_for=options.get("STALE_FOR", 0),
            )
            requests.caches.setdefault(name, cache)
        self._cache = requests.caches[name]

    def get(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        full_key = self.make_key(key, version)
        if held := self._cache.get(full_key):
            return pickle.loads(held[0])
        requests.current().note_miss(self._cache, full_key)
        return default

    def set(
        self,
        key: Any,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: int | None = None,
        tags: Tags = (),
    ) -> None:
        full_key, request = self.make_key(key, version), requests.current()
        token, seconds = request.take_miss(self._cache, full_key), self._seconds(timeout)
        if isinstance(key, str) and key.startswith(_PAGE_KEYS):
            if not (request.paths and (token := request.began.get(self._cache))):
                return  # without its path, a purge of its URL would not reach it
            tags = [*listed(tags), *request.paths, *_tags_in_headers(value)]
        elif token is None:
            before = self._cache.token()
            self._delete_everywhere([full_key])
            # Our own removal must not refuse the value, but any purge from now on must.
            token = before._replace(removals=self._cache.token().removals)
            seconds = min(seconds, _CHANGE_SECONDS)
        self._keep(full_key, _pickled(value), token, tags, seconds)

    def add(
        self,
        key: Any,
        value: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: int | None = None,
        tags: Tags = (),
    ) -> bool:
        """A fill of this process. It is no lock: each process can add the same key."""
        full_key, request, data = self.make_key(key, version), requests.current(), _pickled(value)
        token = request.take_miss(self._cache, full_key) or request.began.get(self._cache)
        with _adding:
            if self._cache.get(full_key):
                return False
            self._keep(full_key, data, token or self._cache.token(), tags, self._seconds(timeout))
        return True  # even if it was not kept: False would say that the key has a value

    def get_or_set(
        self,
        key: Any,
        default: Any,
        timeout: Any = DEFAULT_TIMEOUT,
        version: int | None = None,
        tags: Tags = (),
    ) -> Any:
        # Django's own reads again after `add`. That miss would make a later change pass for a fill.
        if (value := self.get(key, self._missing_key, version)) is self._missing_key:
            token = requests.current().take_miss(self._cache, self.make_key(key, version))
            assert token
            value = default() if callable(default) else default
            data, seconds = _pickled(value), self._seconds(timeout)
            self._keep(self.make_key(key, version), data, token, tags, seconds)
        return value

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        """Moves the expiry of this process's copy. A timeout of 0 is a `delete`."""
        if (seconds := self._seconds(timeout)) <= 0:
            return self.delete(key, version)
        full_key, token = self.make_key(key, version), self._cache.token()
        held = self._cache.get(full_key)
        return bool(held) and self._cache.set(
            full_key, held, token=token, tags=held[1], ttl=seconds
        )

    def delete(self, key: Any, version: int | None = None) -> bool:
        """In every process. Returns whether this one had a value."""
        had_value = bool(self._cache.get(full_key := self.make_key(key, version)))
        self._delete_everywhere([full_key])
        return had_value

    def delete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        if len(full_keys := [self.make_key(it, version) for it in keys]) > limits.PURGED:
            self.clear()
        elif full_keys:
            self._delete_everywhere(full_keys)

    def clear(self) -> None:
        """This cache, in every process."""
        send(make_scope(self._tag, None), self._cache.clear)

    def incr(self, key: Any, delta: int = 1, version: int | None = None) -> NoReturn:
        raise UsageError(
            f"cannot count {key!r:.60} in distrib's cache, where each process has its own copy: "
            "use a shared cache or the database"
        )

    async def aincr(self, key: Any, delta: int = 1, version: int | None = None) -> NoReturn:
        self.incr(key)

    # Django's async forms would not pass `tags` on.
    async def aset(self, *args: Any, **options: Any) -> None:
        await sync_to_async(self.set)(*args, **options)

    async def aadd(self, *args: Any, **options: Any) -> bool:
        return await sync_to_async(self.add)(*args, **options)

    async def aget_or_set(self, *args: Any, **options: Any) -> Any:
        return await sync_to_async(self.get_or_set)(*args, **options)

    def _seconds(self, timeout: Any) -> float:
        seconds = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return math.inf if seconds is None else float(seconds)

    def _keep(
        self, full_key: str, data: bytes, token: FillToken, tags: Tags, seconds: float
    ) -> None:
        tags = self._tag, self._tag_of(full_key), *listed(tags)
        token = token._replace(taken_at=now())  # Django's timeout counts from the `set`
        self._cache.set(full_key, (data, tags), token=token, tags=tags, ttl=seconds)

    def _delete_everywhere(self, full_keys: list[str]) -> None:
        def delete_here() -> None:
            for it in full_keys:
                self._cache.delete(it)

        send(make_scope(map(self._tag_of, full_keys), None), delete_here)

    def _tag_of(self, full_key: str) -> str:
        """A digest, since a key may be long, or a secret such as a session's."""
        digest = blake2b(full_key.encode(errors="surrogatepass"), digest_size=8)
        return f"{self._tag}:{digest.hexdigest()}"


def _pickled(value: Any) -> bytes:
    """Django's callers change what they get, such as a cached response's headers."""
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def _tags_in_headers(page: object) -> list[str]:
    if not isinstance(page, HttpResponse):
        return []
    names = [*page.get("Cache-Tag", "").split(","), *page.get("Surrogate-Key", "").split()]
    return [it for it in names if it.strip()]
