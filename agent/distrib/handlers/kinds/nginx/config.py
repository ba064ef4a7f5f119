"""Reads from nginx's config how far the files of one cache can be trusted to show what is stale."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from distrib.common.grammar import TAG_HEADERS, words
from distrib.handlers.folders import below

from .held_errors import HeldError, Settings, held_errors
from .keys import Verdict, follows_rewrites, judge, key_target, widest
from .rewrites import may_change_url
from .statements import Directive, read_http, walk
from .variables import Values, known_values, spellings

_DEFAULT_PROXY_KEY = "$proxy_host$uri$is_args$args"
_TAG_HEADERS = {it.lower() for it in TAG_HEADERS}
_STORED_TAGS = {f"$upstream_http_{it.replace('-', '_')}" for it in _TAG_HEADERS}


class CacheConfig(NamedTuple):
    """What holds for any of the locations that use the cache."""

    key: Verdict
    #: The tags that nginx adds as it sends a page, so that no file has them. Some may be variables.
    added_tags: frozenset[str] = frozenset()
    held_errors: tuple[HeldError, ...] = ()


class _Use(NamedTuple):
    """A `*_pass` whose responses go into the cache."""

    module: str
    upstream: str
    settings: Settings
    #: A directive that may have changed the URL on its way here.
    rewriter: str | None


def read_config(config: Path, folder: Path) -> CacheConfig | None:
    """None if it cannot be read, or no location in it uses the caches in `folder`."""
    try:
        http = read_http(config) or []
        zones = _zones(http, config, folder)
        if not (uses := list(_uses(http, {}, zones, None)) if zones else []):
            return None
        values = known_values(http)
        return CacheConfig(
            widest(verdict for it in uses for verdict in _verdicts(it, values)),
            frozenset(tag for it in uses for tag in _added_tags(it.settings)),
            tuple(dict.fromkeys(e for it in uses for e in held_errors(it.module, it.settings))),
        )
    except (IndexError, ValueError):  # a directive lacks an argument, so nginx refuses it too
        return None


def _zones(http: list[Directive], config: Path, folder: Path) -> set[str]:
    top = os.path.realpath(folder)
    return {
        arg.removeprefix("keys_zone=").partition(":")[0]
        for it in http
        if it.name.endswith("_cache_path")
        and below(os.path.realpath(config.parent / it.args[0]), top) is not None
        for arg in it.args
        if arg.startswith("keys_zone=")
    }


def _uses(
    block: list[Directive], outer: Settings, zones: set[str], rewriter: str | None
) -> Iterator[_Use]:
    own: dict[str, list[list[str]]] = {}
    for statement in block:
        if statement.name != "location":
            own.setdefault(statement.name, []).append(statement.args)
    # nginx inherits a directive only if the block has none of that name. This module's add up.
    own["more_set_headers"] = own.get("more_set_headers", []) + outer.get("more_set_headers", [])
    settings, rewriter = {**outer, **own}, rewriter or _rewriter(block)
    for name, args, inner, _ in block:
        if inner:
            # A request may come to a location from any other of its server.
            anywhere = _rewriter(list(walk(inner))) if name == "server" else None
            yield from _uses(inner, settings | {name: [args]}, zones, rewriter or anywhere)
        elif name.endswith("_pass"):
            module = name.removesuffix("_pass")
            zone = _value(settings, f"{module}_cache")
            if zone in zones or "$" in zone:
                yield _Use(module, args[0], settings, rewriter)


def _rewriter(block: list[Directive]) -> str | None:
    return next((it.name for it in block if may_change_url(it)), None)


def _value(settings: Settings, name: str) -> str:
    return " ".join(settings.get(name, [[]])[-1])


def _verdicts(use: _Use, values: Values) -> Iterator[Verdict]:
    location = _value(use.settings, "location").removeprefix("^~").strip()
    key = _value(use.settings, f"{use.module}_cache_key")
    if use.module == "proxy" and not key:
        # nginx's own key has the path that it sends to the upstream.
        if "$" in use.upstream or key_target(use.upstream.encode()) not in (b"", location.encode()):
            yield Verdict("opaque", "proxy_pass may change the path in its keys")
        key = _DEFAULT_PROXY_KEY
    # An internal location is reached under another URL, as by X-Accel-Redirect.
    rewriter = "internal" if "internal" in use.settings else use.rewriter
    for spelling in sorted(spellings(key, values)):
        yield judge(spelling)
        if not follows_rewrites(spelling):
            continue
        if rewriter:
            yield Verdict("opaque", f"`{rewriter}` may change the URL in its keys")
        elif not re.fullmatch(r"/(.*/)?|@.*", location):
            yield Verdict("loose", "`index` may add a file's name to the URL in its keys")


def _added_tags(settings: Settings) -> Iterator[str]:
    headers = [(name, value) for name, value, *_ in settings.get("add_header", [])]
    headers += [it.partition(":")[::2] for args in settings["more_set_headers"] for it in args]
    for name, value in headers:
        if name.lower() in _TAG_HEADERS:
            yield from (it for it in words(value) if it.lower() not in _STORED_TAGS)
