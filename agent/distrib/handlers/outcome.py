"""How a run ended, in text that every register can store."""

import threading
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from distrib.common.limits import OUTPUT_BYTES

ERROR_LENGTH = 1000
_GAP = "\n[…]\n".encode()
_HALF = (OUTPUT_BYTES - len(_GAP)) // 2


class Outcome(Struct, frozen=True):
    status: Literal["ok", "failed", "timeout", "cancelled", "rejected"] = "ok"
    output: str = ""
    truncated: bool = False
    error: str | None = None
    exit_code: int | None = None

    def storable(self) -> Self:
        """A copy within the size limits, and without NUL or lone surrogates."""
        if self.output == "" and self.error is None:
            return self
        output, error = _encode(self.output), self.error and _encode(self.error).decode()
        too_long = len(output) > OUTPUT_BYTES
        if too_long:
            output = output[:_HALF] + _GAP + output[-_HALF:]
        if error and len(error) > ERROR_LENGTH:
            error = error[: ERROR_LENGTH - 1] + "…"
        text = output.decode(errors="ignore")  # the cut may have split a character
        return replace(self, output=text, truncated=self.truncated or too_long, error=error)


def _encode(text: str) -> bytes:
    return text.replace("\0", "\ufffd").encode(errors="backslashreplace")


class Output:
    """The sink for a run's output. Past the size limit it keeps the head and the tail."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self._truncated = False
        self._separator = b""
        self._lock = threading.Lock()
        #: How many bytes have been written.
        self.size = 0

    def write(self, data: bytes | str) -> None:
        if not data:
            return
        data = self._separator + (_encode(data) if isinstance(data, str) else data)
        with self._lock:
            self._kept += data
            self._separator, self.size = b"", self.size + len(data)
            if len(self._kept) > OUTPUT_BYTES:
                self._kept[_HALF:-_HALF] = _GAP
                self._truncated = True

    def tail(self) -> tuple[int, bytes]:
        """From any thread: its size, and its last bytes."""
        with self._lock:
            return self.size, bytes(self._kept[-_HALF:])

    def end_line(self) -> None:
        """Makes the next write, if there is one, start on a line of its own."""
        self._separator = b"" if self._kept[-1:] in b"\n" else b"\n"

    def take_from(self, outcome: Outcome) -> Outcome:
        """Writes the outcome's output, and returns the outcome without it."""
        self._truncated |= outcome.truncated
        if not outcome.output:
            return outcome
        self.write(outcome.output)
        return replace(outcome, output="")

    def onto(self, outcome: Outcome) -> Outcome:
        """The outcome with all that was written as its output."""
        text = self._kept.decode(errors="replace")
        return replace(outcome, output=text, truncated=self._truncated)
