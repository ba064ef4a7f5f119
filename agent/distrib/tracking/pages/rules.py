"""Which requests and responses may be shared between visitors."""

import gzip
import re
import time
import zlib
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Any

from django.conf import settings
from django.utils.http import parse_http_date_safe

_CREDENTIALS = "HTTP_AUTHORIZATION", "HTTP_PROXY_AUTHORIZATION", "REMOTE_USER", "HTTP_REMOTE_USER"
_DIRECTIVE = re.compile(r'([\w-]+)\s*(?:=\s*"?([^,"\s]*))?')
_POLICIES = "Content-Security-Policy", "Content-Security-Policy-Report-Only"
_NONCE = re.compile(rb"""nonce=["']?[\w+/-]{8}""")


def against_request(request: Any) -> str | None:
    meta = request.META
    if request.method != "GET":
        return "it is no GET"
    if _has_body(request):
        return "the request has a body"
    if any(it in meta for it in _CREDENTIALS):
        return "the request has credentials"
    if "HTTP_COOKIE" in meta and settings.SESSION_COOKIE_NAME in request.COOKIES:
        return "the request has a session"
    return None


def _has_body(request: Any) -> bool:
    meta = request.META
    if meta.get("CONTENT_LENGTH") not in (None, "", "0") or "HTTP_TRANSFER_ENCODING" in meta:
        return True
    # Under ASGI it has been received, and HTTP/2 needs no header for it.
    if isinstance(body := getattr(request, "_stream", None), SpooledTemporaryFile) and body.read(1):
        body.seek(0)
        return True
    return False


def against_response(request: Any, response: Any) -> str | None:
    if response.status_code != 200:
        return f"its status is {response.status_code}"
    if response.streaming:
        return "it is streamed"
    if response.cookies or "Set-Cookie" in response:
        return "it sets a cookie"
    if lifetime(response) == 0 or "*" in response.get("Vary", ""):
        return "its Cache-Control, Expires or Vary forbids it"
    if _has_nonce(response):
        return "it has a nonce"
    if getattr(getattr(request, "session", None), "session_key", None):  # named by a header, say
        return "the request has a session"
    # Django's own lazy user is anonymous without a session. Others come from a token or the like.
    for name in "user", "_cached_user", "_acached_user":
        user = vars(request).get(name)
        is_unused = (
            type(vars(user).get("_wrapped")) is object if hasattr(user, "__dict__") else False
        )
        if not is_unused and getattr(user, "is_authenticated", False):
            return "its visitor is signed in"
    return None


def _has_nonce(response: Any) -> bool:
    """The policy may be in the page itself, or be added by a proxy."""
    if any("'nonce-" in response.get(it, "") for it in _POLICIES):
        return True
    content = response.content
    if response.get("Content-Encoding") == "gzip":
        with suppress(OSError, EOFError, zlib.error):
            content = gzip.decompress(content)
    return _NONCE.search(content) is not None


def lifetime(response: Any) -> float | None:
    """The seconds for which its headers still let a shared cache keep it, if they say."""
    directives = dict(_DIRECTIVE.findall(response.get("Cache-Control", "").lower()))
    if directives.keys() & {"private", "no-cache", "no-store"}:
        return 0
    if (most := directives.get("s-maxage", directives.get("max-age"))) is not None:
        return max(seconds(most) - seconds(response.get("Age", "")), 0)
    if "Expires" in response:
        return max((parse_http_date_safe(response["Expires"]) or 0) - time.time(), 0)
    return None


def seconds(text: str) -> int:
    return int(text) if re.fullmatch("[0-9]{1,12}", text) else 0
