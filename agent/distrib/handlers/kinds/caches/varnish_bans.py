"""The bans of a purge, over the headers that config/examples/varnish.vcl stores with an object.

Varnish panics if a pattern takes too many steps. So the VCL bounds the URLs that it stores, and
these patterns never nest one unbounded repeat in another.
"""

import string
from collections.abc import Iterator

from distrib.common.grammar import parse_url, tag_words
from distrib.fleet.model.scopes import Scope

BAN_EVERYTHING = "obj.status != 0"
# Only an object with this mark has all its tags and URLs stored. An older VCL's mark is 1.
_MARKED, _UNMARKED = "obj.http.Distrib-Marked == 2", "obj.http.Distrib-Marked != 2"
# By default, Varnish takes headers of 8 KiB. A byte of a URL takes up to 23 in a pattern.
_PATTERN_LENGTH = 7000
_URL_BYTES = 300
_LETTERS = (string.ascii_letters + string.digits).encode()
# Before a separator, or an escape that may be one.
_END_OF_PART = r"(?![^?&%\s])"


def scoped_bans(scope: Scope) -> Iterator[str]:
    """Users' text enters only as letters, digits and escapes, so it cannot change a ban."""
    yield _UNMARKED
    for tags in _alternatives([_literal(it) for it in tag_words(scope.tags)]):
        yield rf"{_MARKED} && obj.http.Distrib-Tags ~ [\s,](?:{tags})(?:$|[\s,])"
    # A * stands for an object that any URL may lead to.
    for urls in _alternatives([_url_pattern(url) for url in scope.urls]):
        yield rf"{_MARKED} && obj.http.Distrib-Urls ~ ^\*|(?:^|\s)(?:{urls})"


def _alternatives(patterns: list[str]) -> Iterator[str]:
    joined = ""
    for pattern in patterns:
        if joined and len(joined) + len(pattern) >= _PATTERN_LENGTH:
            yield joined
            joined = ""
        joined += f"|{pattern}" if joined else pattern
    if joined:
        yield joined


def _url_pattern(text: str) -> str:
    """A VCL may sort or drop parameters, so only one with another value spares an object."""
    url = parse_url(text)
    is_prefix = url.is_prefix or len(url.target) > _URL_BYTES
    path, has_query, query = url.target[:_URL_BYTES].partition(b"?")
    if not has_query:
        return _spelled(path) + ("" if is_prefix else r"(?:$|[?&\s])")
    pattern, parameters = _spelled(path) + _END_OF_PART, query.split(b"&")
    for number, parameter in enumerate(parameters, start=1):
        name, has_value, _ = parameter.partition(b"=")
        end = "" if is_prefix and number == len(parameters) else _END_OF_PART
        same_or_absent = rf"(?i:(?=\S*?{_spelled(parameter)}{end})|(?!\S*?[?&]{_literal(name)}=))"
        if has_value and len(pattern) + len(same_or_absent) < _PATTERN_LENGTH:
            pattern += same_or_absent
    return pattern


def _spelled(text: bytes) -> str:
    return "".join(map(_any_spelling, text))


def _any_spelling(byte: int) -> str:
    if byte in _LETTERS:  # the VCL records no URL that escapes one
        return chr(byte)
    if byte == ord("/"):
        return "(?i:/|%(?:25)?2f)++"
    if byte == ord(" "):
        return "(?i:[+]|%(?:25)?2[0b])"
    return f"(?i:{_literal(bytes([byte]))}|%(?:25)?{byte:02x})"


def _literal(text: bytes) -> str:
    return "".join(chr(it) if it in _LETTERS else rf"\x{it:02x}" for it in text)
