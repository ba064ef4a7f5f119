"""The cookie of a signed-in browser. It names a token, and is worthless once that is replaced."""

import hmac
import secrets
import time
from collections.abc import Mapping

from distrib.common.durations import DAY
from distrib.connector.tokens import Token
from distrib.fleet.model.signing import Signer

COOKIE = "distrib_session"
LIFETIME = 7 * DAY


class Sessions:
    def __init__(self, tokens: Mapping[str, Token], signer: Signer | None) -> None:
        self._tokens = tokens
        # With a signing key, a cookie outlives a restart, and holds on each replica.
        self._key = signer.derive(b"page sessions") if signer else secrets.token_bytes(32)

    def open(self, name: str) -> str:
        claim = f"{int(time.time() + LIFETIME)}-{secrets.token_hex(8)}-{name}"
        return f"{self._seal('session', claim, self._tokens[name].hash)}-{claim}"

    def name_in(self, cookie: str) -> str | None:
        seal, _, claim = cookie.partition("-")
        expires, _, rest = claim.partition("-")
        name = rest.partition("-")[2]
        token = self._tokens.get(name)
        is_ours = token and _equal(seal, self._seal("session", claim, token.hash))
        return name if is_ours and time.time() < int(expires) else None

    def csrf_token(self, cookie: str) -> str:
        return self._seal("csrf", cookie)

    def is_csrf_token(self, cookie: str, given: str) -> bool:
        return _equal(given, self.csrf_token(cookie))

    def _seal(self, *parts: str) -> str:
        return hmac.digest(self._key, "\n".join(parts).encode(), "sha256").hex()


def _equal(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(), wanted.encode())
