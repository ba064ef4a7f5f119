"""Ed25519 keys and signatures. A key file is one line: what it is, and the key in base64."""

import hmac
import os
from base64 import b64decode, b64encode
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from distrib.config.settings import Key, KeyText, read_text
from distrib.errors import ConfigError

_PRIVATE, _PUBLIC = "distrib-private-key", "distrib-public-key"
# Signed along with each command, so that nothing else that a key has signed can pass for one.
_CONTEXT = b"distrib command\0"


def fingerprint(key: VerifyKey) -> str:
    return sha256(bytes(key)).hexdigest()[:16]


class Signer:
    def __init__(self, path: Key) -> None:
        self._key = SigningKey(_read_key(path, _PRIVATE))
        self.public_key = self._key.verify_key
        self.fingerprint = fingerprint(self.public_key)

    def sign(self, data: bytes) -> bytes:
        return self._key.sign(_CONTEXT + data).signature

    def derive(self, purpose: bytes) -> bytes:
        """A secret that only holders of this key can make."""
        return hmac.digest(bytes(self._key), purpose, "sha256")

    def write_public_key(self, path: Path) -> None:
        _write_key(path, _PUBLIC, bytes(self.public_key), 0o644)


class TrustedKeys:
    def __init__(self, paths: Iterable[Key], own: Signer | None = None) -> None:
        keys = [VerifyKey(_read_key(path, _PUBLIC)) for path in paths]
        keys += [own.public_key] if own else []
        self._keys = {fingerprint(key): key for key in keys}
        self.fingerprints = list(self._keys)

    def refusal(self, data: bytes, key: str | None, signature: bytes | None) -> str | None:
        """Why the signature is not accepted, or None if it is."""
        if not signature:
            return "it needs a signature: set security.signing_key on the sender"
        if key not in self._keys:
            return f"its key {key!s:.16} is not among this handler's trusted_keys"
        try:
            self._keys[key].verify(_CONTEXT + data, signature)
        except (CryptoError, ValueError):
            return "its signature does not match its content"
        return None


def generate_keys(private: Path, public: Path) -> str:
    """Returns the fingerprint. Never overwrites a file."""
    for path in (private, public):
        if os.path.lexists(path):
            raise ConfigError(f"{path} exists already: choose another name, or move it away")
    _write_key(private, _PRIVATE, bytes(SigningKey.generate()), 0o600)
    signer = Signer(private)
    signer.write_public_key(public)
    return signer.fingerprint


def _write_key(path: Path, label: str, key: bytes, mode: int) -> None:
    try:
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(f"{label} {b64encode(key).decode()}\n")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _read_key(path: Key, label: str) -> bytes:
    words = (path.text if isinstance(path, KeyText) else read_text(path)).split()
    if words[:1] == [_PRIVATE] and label == _PUBLIC:
        raise ConfigError(f"{path} is a private key: nodes trust the .pub file beside it")
    if words[:1] == [_PUBLIC] and label == _PRIVATE:
        raise ConfigError(f"{path} is a public key: a sender signs with the .key file")
    try:
        key = b64decode(words[1], validate=True) if len(words) == 2 and words[0] == label else b""
    except ValueError:
        key = b""
    if len(key) != 32:
        raise ConfigError(f"{path} is not one distrib key: make a pair with `distrib keygen`")
    return key
