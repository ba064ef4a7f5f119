"""What a view takes, and what it gives back."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from distrib.connector.access import Access

#: A search of the history shows what it has found after this many seconds, and offers to go on.
PATIENCE = 0.12


class Visit(NamedTuple):
    access: Access
    #: The parameters of the path, with the query's or the posted form's.
    given: Mapping[str, str]

    def text(self, name: str) -> str | None:
        return self.given.get(name, "").strip() or None


class Screen(NamedTuple):
    template: str
    context: dict[str, Any]
    status: int = 200


class Redirect(NamedTuple):
    path: str


View = Callable[[Visit], Screen | Redirect]
