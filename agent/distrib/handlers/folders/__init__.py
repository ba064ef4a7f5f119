"""Empties folders safely.

Children import this package by itself, so it uses only the standard library and relative imports.
"""

TRASH_PREFIX = ".distrib-trash-"


class Unclearable(Exception):
    """Why a folder cannot be emptied, with the fix."""


def below(path: str, folder: str) -> str | None:
    """`path` relative to `folder`: "" for the folder itself, None if it is outside."""
    if path == folder:
        return ""
    prefix = folder.rstrip("/") + "/"
    return path[len(prefix) :] if path.startswith(prefix) else None
