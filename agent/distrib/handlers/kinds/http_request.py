"""The request that an `http` handler's config describes, and how arguments enter it."""

import re
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

import msgspec

from distrib.config.settings import Duration, Text
from distrib.errors import UsageError
from distrib.handlers import templates
from distrib.handlers.templates import PathText

_URL = re.compile(r"(https?)://(?:([^/?#]*)@)?([^/?#@]+)([/?][^#]*)?(?:#.*)?", re.IGNORECASE)
_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_SECRET_NAME = re.compile("auth|cookie|key|pass|secret|sig|token", re.IGNORECASE)
_IN_PATH = "/:@!$&'()*+,;=[]"
_SHORTEST_SECRET = 4  # hiding every "1" would garble the answer


class Origin(NamedTuple):
    tls: bool
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class HttpRequest(NamedTuple):
    address: Origin
    method: str
    target: str
    headers: dict[str, str]
    body: bytes | None
    secrets: list[str]

    def redact(self, text: str) -> str:
        """Hides the secrets, since some servers quote the request in their answer."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return text


class RequestTemplate(msgspec.Struct):
    """No message here quotes the URL or a header's value: either may be a credential."""

    url: str
    method: str | None = None
    headers: dict[str, Text] = {}
    body: Any = None
    expect_status: list[int] | None = None
    retry_for: Duration = 0

    def __post_init__(self) -> None:
        self.url = self.url.strip()
        if not _URL.fullmatch(self.url) or _CONTROL.search(self.url):
            raise ValueError("url must be one line that starts with http://HOST or https://HOST")
        if not self.host_arguments():
            self.address({})
        if self.method is not None and not _TOKEN.fullmatch(self.method):
            raise ValueError('method must be one word, such as "POST"')
        for name, value in self.headers.items():
            if not _TOKEN.fullmatch(name) or _CONTROL.search(value):
                raise ValueError('write each header on one line: headers = { Name = "value" }')
        if not isinstance(self.body, str | dict | list | None):
            raise ValueError("body must be text, or a table to send as JSON")
        expected = self.expect_status
        if expected is not None and not (expected and all(200 <= code < 600 for code in expected)):
            raise ValueError("expect_status must be a status from 200 to 599, or a list of them")

    def templates(self) -> list[str]:
        return [self.url, *self.headers.values(), *_strings(self.body)]

    def host_arguments(self) -> list[str]:
        return templates.names(self._parts()[2])

    def vet(self, texts: Mapping[str, str], free: frozenset[str]) -> None:
        for name in (*self.host_arguments(), *templates.names(self._header("host"))):
            if name in free:
                raise _refusal(name, "would choose the host")
        for name in templates.names(self._path()):
            if isinstance(text := texts.get(name), PathText) and re.search(r"[?#]|^\w+://", text):
                raise UsageError(f"argument {name} must be a path alone: no host, ? or #")
        for segment in self._path().split("/"):
            for name in free.intersection(templates.names(segment)):
                if templates.fill(segment, texts) in (".", ".."):
                    raise _refusal(name, "would lead to another path")
        for header, value in self.headers.items():
            for name in templates.names(value):
                if _CONTROL.search(texts.get(name, "")):
                    raise UsageError(f"argument {name} must be one line of text: it is in {header}")
        self.address(texts)

    def address(self, texts: Mapping[str, str]) -> Origin:
        scheme, _, host, _ = self._parts()
        tls = scheme.lower() == "https"
        try:
            parts = urlsplit("//" + templates.fill(host, texts, lambda text: quote(text, ":[]")))
            name = (parts.hostname or "").encode("idna").decode()
            if re.fullmatch(r"[\w.:-]+", name) and parts.port != 0:
                return Origin(tls, name, parts.port or (443 if tls else 80))
        except ValueError:
            pass
        raise UsageError("url has no valid host and port; in a password, percent-encode / ? and #")

    def fill(
        self, texts: Mapping[str, str], args: Mapping[str, Any], json: bytes | None = None
    ) -> HttpRequest:
        """`json` is the body, unless the template has one."""
        _, login, _, target = self._parts()
        query = templates.fill(target.removeprefix(self._path()), texts, _percent)
        target = quote(self._fill_path(texts) + query, f"%?{_IN_PATH}")
        headers = {"User-Agent": "distrib", "Connection": "close"}
        pairs = (pair.partition("=") for pair in target.partition("?")[2].split("&"))
        secrets = [value for name, _, value in pairs if _SECRET_NAME.search(name)]
        if login:
            user, _, password = templates.fill(login, texts, _percent).partition(":")
            token = b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
            headers["Authorization"] = f"Basic {token}"
            secrets += [password or user, token]
        secrets += [unquote(secret) for secret in secrets]
        body = None
        if isinstance(self.body, str):
            body = templates.fill(self.body, texts, self._body_escape()).encode()
        elif self.body is not None:
            body = msgspec.json.encode(_fill_json(self.body, texts, args), enc_hook=float)
            headers["Content-Type"] = "application/json"
        elif json is not None:
            body, headers["Content-Type"] = json, "application/json"
        for name, template in self.headers.items():
            headers[name.title()] = value = templates.fill(template, texts)
            if _SECRET_NAME.search(name):
                secrets += [value, value.rpartition(" ")[2]]
        method = (self.method or ("GET" if body is None else "POST")).upper()
        target = target if target.startswith("/") else f"/{target}"
        return HttpRequest(self.address(texts), method, target, headers, body, secrets)

    def encoded_slashes(self, texts: Mapping[str, str]) -> list[str]:
        """The arguments that look like paths, and are sent as one segment."""
        found = {name: texts.get(name, "") for name in templates.names(self._path())}
        return [name for name, it in found.items() if "/" in it and not isinstance(it, PathText)]

    def _path(self) -> str:
        return self._parts()[3].partition("?")[0]

    def _fill_path(self, texts: Mapping[str, str]) -> str:
        path, encoded = self._path(), {}
        for name, text in texts.items():
            if isinstance(text, PathText):
                # Caches key on the exact URL, so encode it as a browser would.
                text = re.sub("%(?![0-9A-Fa-f]{2})", "%25", text)
                text = text.lstrip("/") if f"/{{{name}}}" in path else text
                encoded[name] = quote(text, f"%{_IN_PATH}")
            else:
                encoded[name] = _percent(text)
        return templates.fill(path, encoded)

    def _parts(self) -> tuple[str, ...]:
        """Scheme, login, host and target, split before filling, so no argument can alter that."""
        match = _URL.fullmatch(self.url)
        assert match
        return match.groups("")

    def _header(self, wanted: str) -> str:
        return next((value for name, value in self.headers.items() if name.lower() == wanted), "")

    def _body_escape(self) -> Callable[[str], str]:
        content_type = self._header("content-type").lower()
        if "json" in content_type:
            return lambda text: msgspec.json.encode(text).decode()[1:-1]
        if "xml" in content_type or "html" in content_type:
            from html import escape

            return escape
        return _percent if "urlencoded" in content_type else str


def _percent(text: str) -> str:
    return quote(text, safe="")


def _refusal(name: str, problem: str) -> UsageError:
    return UsageError(f"argument {name} {problem}; a pattern or choices can allow that")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _fill_json(value: Any, texts: Mapping[str, str], args: Mapping[str, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _fill_json(item, texts, args) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill_json(item, texts, args) for item in value]
    if not isinstance(value, str):
        return value
    if value[1:-1] in texts and value == f"{{{value[1:-1]}}}":
        return args[value[1:-1]]
    return templates.fill(value, texts)
