"""Where a cache key holds the URL. A cache file alone does not show where the URL ends."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from distrib.common.grammar import normalize

#: How a cache's keys hold the URL:
#: - exact: all of it, and it is plain where it ends;
#: - loose: its path, which anything may follow;
#: - buried: its path, which anything may precede or follow;
#: - opaque: not in a way that can be matched.
KeyForm = Literal["exact", "loose", "buried", "opaque"]

# A key's path starts at its first slash, except for those of a scheme or an upstream's socket.
_BEFORE_PATH = re.compile(rb"(?:[^/]*://(?:unix:[^:\0]*[:\0]?)?)?[^/]*")
#: What ends a URL in a key: the query, the separator before another variable, or $slice_range.
END = re.compile(rb"[?& \t|:;,#@$!^*=(\[{]|bytes=|\Z")
VARIABLE = re.compile(r"(\$\{\w+\}|\$\d|\$\w+)")
_URL = re.compile(
    r"\$\{(?:(?P<asked>request_uri|request)\}"
    r"|(?:document_)?uri\}(?P<query>(?:\$\{is_args\}|\?)\$\{(?:args|query_string)\})?)"
)
#: The variables that are known to hold no slash, which would be taken for the start of the path.
_NO_SLASH = re.compile(
    r"\$\{(scheme|https|request_method|host|hostname|http_host|proxy_host|proxy_port|remote_addr"
    r"|server_(name|addr|port)|ssl_(protocol|server_name)|geoip_country_code"
    r"|http_x_forwarded_(proto|scheme|host|port))\}"
)


class Verdict(NamedTuple):
    form: KeyForm
    #: Why it is not exact.
    why: str = ""


def widest(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda it: get_args(KeyForm).index(it.form))


def key_target(key: bytes) -> bytes:
    """A key from its path on, normalized. Empty if it has no path."""
    return normalize(_BEFORE_PATH.sub(b"", key, count=1))


def split(target: bytes) -> tuple[bytes, bytes]:
    """The part before the first possible end of the URL, and the rest."""
    end = END.search(target)
    assert end
    return target[: end.start()], target[end.start() :]


def judge(key: str) -> Verdict:
    """The form of a `*_cache_key`, for a server that rewrites no URL."""
    key = braced(key)
    if not (url := _find_url(key)):
        return Verdict("opaque", "its keys are not known to hold the URL")
    before = _NO_SLASH.sub("-", key[: url.start()]).replace("://", "", 1).rstrip("/")
    if found := VARIABLE.search(before) or re.search("/", before):
        return Verdict("buried", f"its keys have {re.sub('[{}]', '', found[0])} before the URL")
    if not (url["asked"] or url["query"]):
        return Verdict("loose", "its keys may lack the query")
    after = key[url.end() :].replace("${slice_range}", "bytes=")
    if after.startswith("$") or not END.match(after.encode()):
        return Verdict("loose", "its keys have no separator after the URL")
    return Verdict("exact")


def follows_rewrites(key: str) -> bool:
    """Whether it holds the URL that nginx has made of a request, not the one that was asked for."""
    url = _find_url(braced(key))
    return not (url and url["asked"])


def _find_url(key: str) -> re.Match[str] | None:
    """The one that was asked for, if the key has both."""
    return min(_URL.finditer(key), key=lambda it: not it["asked"], default=None)


def braced(key: str) -> str:
    """With each variable as ${name}. nginx ignores the case of names."""
    return VARIABLE.sub(lambda it: f"${{{variable_name(it[0])}}}", key)


def variable_name(variable: str) -> str:
    return variable.strip("${}").lower()
