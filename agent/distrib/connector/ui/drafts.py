"""A form between its preview and its sending.

It waits in the database, so that a preview has a short address that holds no argument and works
on each replica. It is encrypted and authenticated: the dashboard signs what it sends, so a writer
to the database must not be able to change it. The key needs both the address and the token.
"""

import hmac
import secrets
import zlib
from collections.abc import Mapping

import msgspec
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from distrib.connector.ui.visit import Visit
from distrib.fleet.model.commands import DEFAULT_TTL

#: An idempotency key lasts at least as long as its command, so it outlives the draft.
LIFETIME = DEFAULT_TTL


class FormDraft(msgspec.Struct):
    fields: Mapping[str, str]
    #: The idempotency key. All previews of one form share it, so only one of them can be sent.
    key: str


def keep(visit: Visit, draft: FormDraft) -> str:
    """Returns the draft's id."""
    draft_id = secrets.token_hex(16)
    content = _box(visit, draft_id).encrypt(zlib.compress(msgspec.json.encode(draft)))
    visit.access.fleet.store.audit.keep_form(draft_id, bytes(content), LIFETIME)
    return draft_id


def find(visit: Visit, draft_id: str) -> FormDraft | None:
    """None if it has expired, or is another token's or another form's."""
    content = visit.access.fleet.store.audit.form(draft_id)
    try:
        plain = _box(visit, draft_id).decrypt(content or b"")
    except CryptoError:
        return None
    return msgspec.json.decode(zlib.decompress(plain), type=FormDraft)


def sent_as(visit: Visit, key: str) -> str | None:
    """The id of the command that was sent with a draft's key."""
    receipt = visit.access.fleet.store.broadcasts.receipt(visit.access.own_key(key))
    return receipt.id if receipt else None


def _box(visit: Visit, draft_id: str) -> SecretBox:
    secret, place = visit.access.token.hash, f"{visit.path}\n{draft_id}"
    return SecretBox(hmac.digest(secret.encode(), place.encode(), "sha256"))
