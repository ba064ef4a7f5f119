"""What the backend knows of the current request: when it began, its path, and its misses.

Django's `set` does not say when its value's computation began, so the backend has to remember.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote
from weakref import WeakKeyDictionary

from asgiref.sync import SyncToAsync
from django.conf import settings
from django.core.signals import request_finished, request_started

from distrib.cache import Cache, FillToken

#: Outside a request, nothing else ends a miss that is never filled.
_MISS_SECONDS, _MOST_MISSES = 60, 10_000

#: By LOCATION. Django makes a backend for each thread, and they share these.
caches: dict[str, Cache] = {}


class CurrentRequest:
    """Outside a request it stands for the thread, and has no path."""

    def __init__(self, paths: Sequence[str] = ()) -> None:
        self.paths = paths
        self.began = {it: it.token() for it in list(caches.values())} if paths else {}
        self._misses: OrderedDict[tuple[Cache, str], tuple[FillToken, float]] = OrderedDict()

    def note_miss(self, cache: Cache, key: str) -> None:
        token = self.take_miss(cache, key) or self.began.get(cache) or cache.token()
        self._misses[cache, key] = token, time.monotonic()
        if len(self._misses) > _MOST_MISSES:
            self._misses.popitem(last=False)

    def take_miss(self, cache: Cache, key: str) -> FillToken | None:
        """The token for filling this key, if it has been missed and not yet filled."""
        token, missed_at = self._misses.pop((cache, key), (None, 0.0))
        return token if self.paths or time.monotonic() < missed_at + _MISS_SECONDS else None


_requests: WeakKeyDictionary[object, CurrentRequest] = WeakKeyDictionary()
#: Under WSGI. It follows an async view into the thread that runs it.
_wsgi_request: ContextVar[CurrentRequest | None] = ContextVar("distrib", default=None)


def current() -> CurrentRequest:
    owner = _owner()
    return (
        _wsgi_request.get() or _requests.get(owner) or _requests.setdefault(owner, CurrentRequest())
    )


def _owner() -> object:
    # Not a ContextVar: under ASGI, what a signal's receiver sets in one does not reach the view.
    return SyncToAsync.thread_sensitive_context.get(None) or threading.current_thread()


def _start(environ: Any = None, scope: Any = None, **_: object) -> None:
    if environ:
        script, rest = (
            environ.get(it, "").encode("latin-1") for it in ("SCRIPT_NAME", "PATH_INFO")
        )
        _wsgi_request.set(CurrentRequest(_paths(quote(script), quote(script + rest))))
    else:
        root, path = (quote((scope or {}).get(it) or "") for it in ("root_path", "path"))
        _requests[_owner()] = CurrentRequest(_paths(root, path))


def _paths(root: str, path: str) -> list[str]:
    """As the server has it, and as visitors do if a proxy has taken off a prefix."""
    prefix = quote((settings.FORCE_SCRIPT_NAME or "").rstrip("/"))
    return [path or "/", *([prefix + path.removeprefix(root)] if prefix else [])]


def _finish(**_: object) -> None:
    _wsgi_request.set(None)
    _requests.pop(_owner(), None)


request_started.connect(_start)
request_finished.connect(_finish)
