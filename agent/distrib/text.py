"""Text for people: other people's words made harmless, and small helpers for messages."""

import re
from collections.abc import Iterable


def printable(text: str) -> str:
    """One line, with terminal escapes and other control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suggestion to append to an error, or nothing."""
    from difflib import get_close_matches

    spellings = {word.lower(): word for word in known}
    close = get_close_matches(name[:200].lower(), spellings, n=1, cutoff=0.7)
    return f"; did you mean {spellings[close[0]]}?" if close else ""


def natural_order(name: str) -> list[str]:
    """A sort key that puts web-2 before web-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split("([0-9]+)", name)]
