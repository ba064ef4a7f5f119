"""Which directives are known to leave a request's URL as it was asked for."""

import re

from .statements import Directive, walk

_KEEPS_URI = re.compile(r"\$uri/?|[@=].*")
_SCRIPT = re.compile(r"\w+_by_lua\w*|js_\w+|perl\w*")
#: Directives that are newer than crossplane's list, or from common modules that change no URL.
_ALSO_HARMLESS = re.compile(
    r"(proxy|fastcgi|uwsgi|scgi|grpc|ssl|quic|keepalive|brotli|zstd|add|lua|geoip2)(_\w+)?"
    r"|http[23]\w*|early_hints|more_\w+_headers|vhost_traffic_status\w*|modsecurity\w*"
)


def is_script(directive: str) -> bool:
    return _SCRIPT.fullmatch(directive) is not None


def may_change_url(statement: Directive) -> bool:
    from crossplane.analyzer import DIRECTIVES

    name, args, block, _ = statement
    if name == "rewrite":
        is_redirect = args[1].startswith(("http://", "https://", "$scheme"))
        return not is_redirect and args[-1] not in ("redirect", "permanent")
    if name == "try_files":
        return not all(map(_KEEPS_URI.fullmatch, args))
    if name == "error_page":  # with =, the other page answers in this one's place
        return any(it.startswith("=") for it in args) and args[-1].startswith(("/", "$"))
    if name == "location":  # an internal one may lead on to a location that caches
        inner = {it.name for it in walk(block)}
        return "internal" in inner and not inner.isdisjoint(("try_files", "error_page"))
    if name == "set":
        return args[0] == "$args"
    if name == "index":
        return args[-1].startswith(("/", "$"))
    return is_script(name) or not (name in DIRECTIVES or _ALSO_HARMLESS.fullmatch(name))
