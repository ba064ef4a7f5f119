"""Matches `keep` globs one name at a time, so that a walk knows which folders it must enter."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

# The parts of each glob that are still to be matched below some folder. An empty glob has matched.
Globs = frozenset[tuple[str, ...]]
MATCHED = ()


def parse_globs(patterns: Iterable[str]) -> Globs:
    globs = set()
    for pattern in patterns:
        if not (parts := _parts(pattern)) or pattern.startswith("/") or ".." in parts:
            raise ValueError(
                f'keep takes paths relative to the folder, such as "img/*.png", not {pattern!r}'
            )
        globs |= {parts, *filter(None, map(_parts, _expanded(pattern)))}
    return frozenset(globs)


def _parts(pattern: str) -> tuple[str, ...]:
    return tuple(part for part in pattern.split("/") if part not in ("", "."))


def _expanded(pattern: str) -> list[str]:
    """Each choice in braces, as a shell has it."""
    if not (braces := re.search(r"\{([^{}]*,[^{}]*)\}", pattern)):
        return [pattern]
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return [it for choice in braces[1].split(",") for it in _expanded(before + choice + after)]


def advance(globs: Globs, name: str) -> Globs:
    """The globs that apply below the entry `name`."""
    left = set()
    for glob in globs:
        while len(glob) > 1 and glob[0] == "**":
            left.add(glob)
            glob = glob[1:]
        if name == glob[0] or fnmatchcase(name, glob[0]):
            left.add(glob[1:])
    return frozenset(left)
