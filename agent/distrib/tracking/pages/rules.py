"""Which requests and responses may be shared between visitors."""

import re
from typing import Any

from django.conf import settings

_CREDENTIALS = "HTTP_AUTHORIZATION", "HTTP_PROXY_AUTHORIZATION", "REMOTE_USER", "HTTP_REMOTE_USER"
_DIRECTIVE = re.compile(r'([\w-]+)\s*(?:=\s*"?([^,"\s]*))?')
_POLICIES = "Content-Security-Policy", "Content-Security-Policy-Report-Only"


def against_request(request: Any) -> str | None:
    meta = request.META
    if request.method != "GET":
        return "it is no GET"
    if meta.get("CONTENT_LENGTH") not in (None, "", "0") or "HTTP_TRANSFER_ENCODING" in meta:
        return "the request has a body"
    if any(it in meta for it in _CREDENTIALS):
        return "the request has credentials"
    if "HTTP_COOKIE" in meta and settings.SESSION_COOKIE_NAME in request.COOKIES:
        return "the request has a session"
    return None


def against_response(request: Any, response: Any) -> str | None:
    if response.status_code != 200:
        return f"its status is {response.status_code}"
    if response.streaming:
        return "it is streamed"
    if response.cookies or "Set-Cookie" in response:
        return "it sets a cookie"
    if lifetime(response) == 0 or "*" in response.get("Vary", ""):
        return "its Cache-Control or Vary forbids it"
    if any("'nonce-" in response.get(it, "") for it in _POLICIES):
        return "it has a nonce"
    # Django's own lazy user is anonymous without a session. Others come from a token or the like.
    for name in "user", "_cached_user", "_acached_user":
        user = vars(request).get(name)
        is_unused = (
            type(vars(user).get("_wrapped")) is object if hasattr(user, "__dict__") else False
        )
        if not is_unused and getattr(user, "is_authenticated", False):
            return "its visitor is signed in"
    return None


def lifetime(response: Any) -> int | None:
    """The seconds for which its headers let a shared cache keep it, if they say."""
    directives = dict(_DIRECTIVE.findall(response.get("Cache-Control", "").lower()))
    if directives.keys() & {"private", "no-cache", "no-store"}:
        return 0
    age = directives.get("s-maxage", directives.get("max-age"))
    return None if age is None else int(age) if re.fullmatch("[0-9]{1,12}", age) else 0
