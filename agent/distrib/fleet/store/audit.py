"""What people have done to a command since it was sent, what nodes' configs declare, which
browsers have signed out, and the forms that they have previewed."""

from collections.abc import Sequence
from hashlib import sha256

import msgspec

from distrib.common import limits
from distrib.common.durations import DAY, micros
from distrib.fleet.model.commands import Command
from distrib.fleet.model.instances import Catalog
from distrib.fleet.model.records import Act, Verb
from distrib.fleet.store import topics
from distrib.fleet.store.section import Section, decode
from distrib.registry.sql.wakeups import Wake
from distrib.registry.store import Draft

#: Each agent looks after its catalog this often, in seconds.
CATALOG_RENEWAL = DAY


class AuditStore(Section):
    def note(self, command: Command, verb: Verb, by: str, retry: str | None = None) -> None:
        now = self._sql.now()
        key = f"{command.id}/{self._sql.new_key(now)}"
        body = msgspec.json.encode(Act(verb, by, now, retry))
        self._sql.put([Draft([topics.ACTS], key, body, expires_at=command.keep_until)], Wake(()))

    def acts(self, command_id: str) -> list[Act]:
        """Oldest first."""
        rows = sorted(self._sql.scan_prefix(topics.ACTS, f"{command_id}/"), key=lambda it: it.key)
        return [act for it in rows if (act := decode(it, Act))]

    def publish_catalog(self, digest: str, catalog: Catalog) -> None:
        """Nodes with equal configs share one row, which most of them only read."""
        body, now = msgspec.json.encode(catalog), self._sql.now()
        found, life = self._sql.get(topics.CATALOGS, digest), micros(CATALOG_RENEWAL)
        if not (found and found.body == body and found.expires_at > now + 2 * life):
            draft = Draft([topics.CATALOGS], digest, body, expires_at=now + 3 * life)
            self._sql.put([draft], Wake(()))

    def catalogs(self, digests: Sequence[str]) -> dict[str, Catalog]:
        digests = list(filter(limits.is_id, digests))  # anybody may have registered them
        found = self._sql.get_all([topics.CATALOGS], digests, limits.BODY_BYTES)
        return {it.key: catalog for it in found if (catalog := decode(it, Catalog))}

    def sign_out(self, cookie: str, seconds: float) -> None:
        until = self._sql.now() + micros(seconds)
        self._sql.put([Draft([topics.SIGNED_OUT], _digest(cookie), b"null", 0, until)], Wake(()))

    def has_signed_out(self, cookie: str) -> bool:
        return self._sql.get(topics.SIGNED_OUT, _digest(cookie)) is not None

    def keep_form(self, secret: str, content: bytes, seconds: float) -> None:
        body, until = msgspec.json.encode(content), self._sql.now() + micros(seconds)
        self._sql.put([Draft([topics.FORMS], _digest(secret), body, 0, until)], Wake(()))

    def form(self, secret: str) -> bytes | None:
        row = self._sql.get(topics.FORMS, _digest(secret))
        return decode(row, bytes) if row and row.expires_at > self._sql.now() else None


def _digest(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()
