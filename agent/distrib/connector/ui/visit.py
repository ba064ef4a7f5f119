"""What a view takes, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

from distrib.connector.access import Access

T = TypeVar("T")
#: A search of the history shows what it has found after this many seconds, and offers to go on.
PATIENCE = 0.15


def address(path: str, *queries: Mapping[str, object], **changes: object) -> str:
    """Without the path's prefix. Later values replace earlier ones, and empty ones are left out."""
    query = {key: value for it in (*queries, changes) for key, value in it.items()}
    text = urlencode({key: value for key, value in query.items() if value}, doseq=True)
    return f"{path}?{text}".removesuffix("?")


class Cut(NamedTuple, Generic[T]):
    """The start of a list. The macro `more` shows its true count, and links to the rest."""

    shown: Sequence[T]
    total: int
    rest: str


class Visit(NamedTuple):
    access: Access
    #: The parameters of the path, with the query's or the posted form's.
    given: Mapping[str, str]
    path: str
    #: Each parameter of the query, with all its values.
    query: Mapping[str, list[str]]

    def text(self, name: str) -> str | None:
        return self.given.get(name, "").strip() or None

    def cut(self, items: Sequence[T], limit: int, name: str) -> Cut[T]:
        """The rest is on this view with `all=NAME`, which shows the list of that name whole."""
        whole = self.query.get("all", [])
        shown = items if name in whole else items[:limit]
        return Cut(shown, len(items), address(self.path, self.query, all=[*whole, name]))


class Screen(NamedTuple):
    template: str
    context: dict[str, Any]
    status: int = 200


class Redirect(NamedTuple):
    path: str


View = Callable[[Visit], Screen | Redirect]
