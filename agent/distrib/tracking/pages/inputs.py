"""Records which parts of a request a page was made from.

`Vary` cannot be relied on: a middleware may pick a tenant or a language by a header and not say so.
"""

import sys
from collections.abc import Callable, Hashable
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

from django.conf import settings
from django.http.request import HttpHeaders
from django.middleware.common import CommonMiddleware
from django.middleware.csrf import CsrfViewMiddleware

from distrib.common.grammar import words

#: They are in every page's key. The content type's charset decides how the query is decoded.
_ADDRESS = "HTTP_HOST", "SCRIPT_NAME", "QUERY_STRING", "CONTENT_TYPE"
_SIMPLE = str, bytes, int, bool, type(None)
_ABSENT = object()
_PARTS = "META", "COOKIES", "scope"


class InputNames(NamedTuple):
    """The names that were read, in each of `_PARTS`."""

    meta: tuple[str, ...]
    cookies: tuple[str, ...]
    scope: tuple[str, ...]

    def values_in(self, request: Any) -> Hashable:
        values = []
        for part, names in zip(_PARTS, self, strict=True):
            found = getattr(request, part, {}) if names else {}
            values += [found.get(it, _ABSENT) for it in names]
        # Any other object is equal to no other request's.
        return tuple(it if it is _ABSENT or type(it) in _SIMPLE else object() for it in values)


def address_of(request: Any) -> Hashable:
    return request.path, request.path_info, request._get_scheme(), *map(request.META.get, _ADDRESS)


class Recorded(dict[str, Any]):
    """A copy of a dict, which notes what is read from it."""

    def __init__(self, original: dict[str, Any], harmless: set[CodeType]) -> None:
        super().__init__(original)
        self.names: set[str] = set()
        self.was_listed = False
        self._harmless = harmless

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)


def _noting_name(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(self: Recorded, name: str, *default: Any) -> Any:
        if isinstance(name, str) and sys._getframe(1).f_code not in self._harmless:
            self.names.add(name)
        return method(self, name, *default)

    return read


def _noting_all(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(self: Recorded, *args: Any) -> Any:
        self.was_listed = True
        return method(self, *args)

    return read


for _name in "__getitem__", "__delitem__", "__contains__", "get", "pop", "setdefault":
    setattr(Recorded, _name, _noting_name(getattr(dict, _name)))
for _name in (
    *("keys", "values", "items", "copy", "popitem", "__iter__", "__reversed__", "__len__"),
    *("__repr__", "__eq__", "__ne__", "__or__", "__ror__"),
):
    setattr(Recorded, _name, _noting_all(getattr(dict, _name)))


class RecordedHeaders(HttpHeaders):  # type: ignore[misc]
    """Django's own reads all of META when it is made."""

    def __init__(self, meta: Recorded) -> None:
        self._meta = meta

    def __getitem__(self, name: str) -> Any:
        if "_store" in vars(self):  # a site may have changed it
            return super().__getitem__(name)
        return self._meta[self.to_wsgi_name(name)]

    @cached_property
    def _store(self) -> Any:
        """All of Django's other methods go through it."""
        return HttpHeaders(self._meta)._store


def _harmless_readers() -> set[CodeType]:
    """Django's, whose reads leave no trace in a page. They would give each visitor a key."""
    readers = {CsrfViewMiddleware._get_secret.__code__}  # a page that shows it reads CSRF_COOKIE
    if not settings.DISALLOWED_USER_AGENTS:
        readers.add(CommonMiddleware.process_request.__code__)
    return readers


class Inputs:
    """Takes the place of a request's dicts."""

    def __init__(self, request: Any) -> None:
        harmless = _harmless_readers()
        self._servers = request.META
        #: As they were, under the same names, whatever the site does to the copies.
        for part in _PARTS:
            setattr(self, part, dict(getattr(request, part, {})))
        self._copies = [Recorded(getattr(self, it), harmless) for it in _PARTS]
        request.META, request.COOKIES, scope = self._copies
        request.headers = RecordedHeaders(request.META)
        if hasattr(request, "scope"):
            request.scope = scope
        else:
            request.environ = request.META

    def signature(self, vary: str) -> InputNames:
        meta, cookies, scope = self._copies
        # Sessions add `Vary: Cookie`, but it is known which cookies were read.
        varied = {HttpHeaders.to_wsgi_name(it) for it in words(vary)}
        names = (meta.names | (varied - {"HTTP_COOKIE"})) - set(_ADDRESS)
        return InputNames(*(tuple(sorted(it)) for it in (names, cookies.names, scope.names)))

    def doubt(self) -> str | None:
        for part, copy in zip(_PARTS, self._copies, strict=True):
            if copy.was_listed:
                return f"it read all of request.{part}"
            for name in copy.names:
                if type(getattr(self, part).get(name)) not in _SIMPLE:
                    return f"it read request.{part}[{name!r}], which is no plain value"
        return "it has a CSRF token" if "CSRF_COOKIE" in self._copies[0].names else None

    def finish(self) -> None:
        """A server may log what the site has added, such as REMOTE_USER."""
        self._servers.update(dict.items(self._copies[0]))
