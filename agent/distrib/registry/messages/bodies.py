"""Message bodies: JSON within the limits."""

import math
from contextlib import suppress
from typing import Any

import msgspec

from distrib.common import limits
from distrib.errors import UsageError

#: What decoding can raise, given a body that anybody may have written.
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_BYTES = (bytes, bytearray, memoryview)


def encode_body(value: Any, what: str = "the message") -> bytes:
    check_body(value, what)
    try:
        body = msgspec.json.encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{what} cannot be stored as JSON: {error}") from None
    if len(body) > limits.BODY_BYTES:
        raise UsageError(f"{what}: {len(body):,} bytes are over the limit of 1 MiB")
    return body


def decode_body(body: bytes | str | None, what: str = "the message") -> Any:
    if body is None or len(body) > limits.BODY_BYTES:
        raise UsageError(f"{what} is over the limit of 1 MiB")
    try:
        value = msgspec.json.decode(body)
    except RecursionError:
        raise _too_deep(what) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UsageError(f"{what} is not JSON: {error}") from None
    check_body(value, what)
    return value


def parse_json(text: str, several: bool) -> Any:
    """What a person typed: one body, or with `several` perhaps a list or a table of them."""
    try:
        if len(text) > limits.BODY_BYTES:
            _refuse_swelling(text, several)
        return msgspec.json.decode(text)
    except RecursionError:
        raise _too_deep("the message") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UsageError(f"the message is not JSON: {error!s:.200}") from None


def _refuse_swelling(text: str, several: bool) -> None:
    """Refuse oversized JSON by counting punctuation: decoding can take 20 times its size."""
    parts = [msgspec.json.decode(text, type=msgspec.Raw)]
    first = bytes(memoryview(parts[0])[:1])
    if several and first == b"[":
        parts = msgspec.json.decode(parts[0], type=list[msgspec.Raw])
    elif several and first == b"{":
        parts = [*msgspec.json.decode(parts[0], type=dict[str, msgspec.Raw]).values()]
    for part in parts:
        if sum(map(bytes(part).count, b"[]{},")) > limits.BODY_BYTES:
            raise UsageError("the message is over the limit of 1 MiB")


def check_body(value: Any, what: str, depth: int = 1) -> None:
    if isinstance(value, dict | list | tuple):
        if depth > limits.NESTING:
            raise _too_deep(what)
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str | int):
                check_body(item, what, depth + 1)
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise UsageError(f"{what} holds {value}, which JSON cannot")
    elif isinstance(value, _BYTES):  # they would arrive as base64
        raise UsageError(f"{what} holds bytes, which JSON cannot: decode them, or use base64")
    elif not isinstance(value, str | int | None):  # such as a set or a dataclass
        with suppress(TypeError, RecursionError):  # encoding it says what is wrong
            check_body(msgspec.to_builtins(value, builtin_types=_BYTES), what, depth)


def _too_deep(what: str) -> UsageError:
    return UsageError(f"{what} is nested deeper than the limit of {limits.NESTING}")
