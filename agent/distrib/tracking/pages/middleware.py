"""`PageCacheMiddleware`: keeps whole pages in this process, for as long as their rows stand."""

import math
import os
from collections.abc import Hashable
from typing import Any, NamedTuple
from urllib.parse import quote

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse
from django.utils.module_loading import import_string

from distrib.cache import Cache
from distrib.cache.basis import Basis, merge
from distrib.cache.layout import now
from distrib.cache.locking import lock
from distrib.cache.trails import Trail
from distrib.common.durations import parse_duration
from distrib.django import requests
from distrib.django.development import is_testing
from distrib.errors import UsageError
from distrib.tracking.explaining import NOT_KEPT, Explanation, Outcome, listeners, tell, warn_once
from distrib.tracking.pages import fragments, rules  # noqa: F401  (fragments only hooks in)
from distrib.tracking.pages.headers import UNKNOWN_TAGS, add_tags, own_tags, set_status
from distrib.tracking.pages.inputs import InputNames, Inputs, address_of
from distrib.tracking.queries.reading import USUAL_TTL, TrackedRun
from distrib.tracking.queries.source import source_for

_DEFAULTS = {"MAX_BYTES": 32 * 2**20, "TTL": USUAL_TTL, "PATH": None, "LAG": 60}
_MOST_SIGNATURES = 16
#: What an entry and each of its tags take besides their text, in bytes.
_ENTRY_BYTES, _TAG_BYTES = 2500, 350


class StoredPage(NamedTuple):
    content: bytes
    headers: dict[str, str]
    tags: frozenset[str]
    #: When its age was 0, if its headers give it a lifetime that browsers would start anew.
    born: float | None


class PageTable:
    def __init__(self) -> None:
        given = getattr(settings, "DISTRIB_PAGES", {})
        if not isinstance(given, dict) or given.keys() - _DEFAULTS.keys():
            raise ImproperlyConfigured(
                f"DISTRIB_PAGES is a dict with any of {', '.join(_DEFAULTS)}"
            )
        options: dict[str, Any] = _DEFAULTS | given
        if type(most := options["MAX_BYTES"]) is not int or most < 1:
            raise ImproperlyConfigured(
                f"DISTRIB_PAGES: MAX_BYTES is a number of bytes, not {most!r}"
            )
        if not isinstance(path := options["PATH"], str | os.PathLike | None):
            raise ImproperlyConfigured(f"DISTRIB_PAGES: PATH names a memory file, not {path!r}")
        for name in "TTL", "LAG":
            try:
                options[name] = parse_duration(options[name])
            except UsageError as error:
                raise ImproperlyConfigured(f"DISTRIB_PAGES: {name}: {error}") from None
        ttl, lag = options["TTL"], options["LAG"]
        self.cache = Cache("pages", max_entries=most, ttl=ttl, path=path, lag=lag)
        self.entries = self.cache._table
        self.entries.max_bytes = most
        self.source = source_for(self.cache)
        #: The newest first. A site's pages have few of them.
        self.signatures: tuple[InputNames, ...] = ()

    def find(self, address: Hashable, request: Any) -> StoredPage | None:
        """A page that read only values which this request has too would be made again the same."""
        for it in self.signatures:
            if (key := (address, it, it.values_in(request))) in self.entries.entries and (
                page := self.cache.get(key)
            ):
                return page  # type: ignore[no-any-return]
        return None

    def remember(self, signature: InputNames) -> None:
        others = (it for it in self.signatures if it != signature)
        self.signatures = (signature, *others)[:_MOST_SIGNATURES]


class Rendering:
    """One miss. The block makes the response."""

    def __init__(self, pages: PageTable, address: Hashable, request: Any) -> None:
        self._pages, self._address, self._request = pages, address, request
        self._paths = {quote(it, errors="replace") for it in (request.path, request.path_info)}
        self._paths.update(requests.paths())
        with lock:
            self._frame = pages.entries.begin(Trail())
        self._inputs, self._reading = Inputs(request), TrackedRun(pages.source, has_ttl=True)

    def __enter__(self) -> None:
        self._frame.trail.__enter__()
        self._reading.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._reading.__exit__(*error)
        self._frame.trail.__exit__()
        self._inputs.finish()

    def finish(self, response: Any) -> None:
        request, reading = self._request, self._reading
        with lock:
            basis = self._frame.gather(own_tags(response))
        is_known = not (reading.why or response.streaming or basis.is_private)
        known = self._pages.source.known()
        tags = basis.tags if is_known else basis.tags | UNKNOWN_TAGS
        add_tags(request, response, tags, known.watched if known else ())
        why = rules.against_response(request, response)
        if not why and (why := reading.why or self._inputs.doubt()):
            self._warn(why)
        why = why or self._keep(response, basis)
        _report(request, response, "uncached" if why else "stored", why, basis.tags)

    def _warn(self, why: str) -> None:
        if self._frame.view:
            match = self._request.resolver_match
            warn_once(f"a page of {match.view_name if match else 'a middleware'}", why)
        elif not is_testing():  # with no agent, one line stands for all pages
            warn_once("a page", why)

    def _keep(self, response: Any, basis: Basis) -> str | None:
        """Returns why not."""
        pages, frame = self._pages, self._frame
        signature = self._inputs.signature(response.get("Vary", ""))
        key = self._address, signature, signature.values_in(self._inputs)
        lifetime = rules.lifetime(response)
        born = None if lifetime is None else now() - rules.seconds(response.get("Age", ""))
        page = StoredPage(response.content, dict(response.items()), basis.tags, born)
        size = len(page.content) + len(repr((key, page.headers, self._paths)))
        size += _ENTRY_BYTES + _TAG_BYTES * len(basis.tags)
        if size > pages.entries.max_bytes:
            return "it is larger than MAX_BYTES"
        paths = Basis(frozenset(self._paths), is_from_primary=True)  # for purges by URL
        expires = frame.began + min(pages.entries.ttl, math.inf if lifetime is None else lifetime)
        with lock:
            basis = merge([basis, paths], basis.file_id)
            if not pages.entries.keep(key, page, frame, basis, expires, size):
                return NOT_KEPT
            pages.remember(signature)
        return None


def _report(
    request: Any, response: Any, outcome: Outcome, why: str | None, tags: frozenset[str]
) -> None:
    set_status(response, outcome, why)
    if listeners():
        tell(Explanation(request.path, outcome, why, tags))


class PageCacheMiddleware:
    sync_capable = async_capable = True

    def __init__(self, get_response: Any) -> None:
        names = settings.MIDDLEWARE
        if [at for at, it in enumerate(names) if import_string(it) is type(self)] != [0]:
            raise ImproperlyConfigured(
                "put PageCacheMiddleware first in MIDDLEWARE, and only there: it cannot see what "
                "the ones before it read of a request, such as its tenant or its language. "
                f"MIDDLEWARE starts with {list(names[:2])}"
            )
        self._respond, self._pages = get_response, PageTable()
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: Any) -> Any:
        if self._is_async:
            return self._call_async(request)
        if why := rules.against_request(request):
            return _passed(request, self._respond(request), why)
        if page := self._pages.find(address := address_of(request), request):
            return _served(request, page)
        with (rendering := Rendering(self._pages, address, request)):
            response = self._respond(request)
        rendering.finish(response)
        return response

    async def _call_async(self, request: Any) -> Any:
        if why := rules.against_request(request):
            return _passed(request, await self._respond(request), why)
        if page := self._pages.find(address := address_of(request), request):
            return _served(request, page)
        with (rendering := Rendering(self._pages, address, request)):
            response = await self._respond(request)
        rendering.finish(response)
        return response


def _served(request: Any, page: StoredPage) -> Any:
    response = HttpResponse(page.content, headers=page.headers)
    if page.born is not None:
        response["Age"] = int(now() - page.born)
    _report(request, response, "hit", None, page.tags)
    return response


def _passed(request: Any, response: Any, why: str) -> Any:
    if request.method in ("GET", "HEAD"):  # a proxy may have other rules, and keep it
        add_tags(request, response, UNKNOWN_TAGS, ())
    _report(request, response, "uncached", why, frozenset())
    return response
