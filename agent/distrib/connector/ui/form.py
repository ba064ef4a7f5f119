"""What somebody has typed into a form, and the errors that stand beside its fields."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from distrib.errors import UsageError

#: The field of an error that belongs to no one field.
WHOLE = ""


class FieldError(NamedTuple):
    text: str
    #: The targets that it is true of, unless that is all of them.
    nodes: Sequence[str] = ()


class Form:
    def __init__(self, given: Mapping[str, str]) -> None:
        self.given = given
        self.errors: dict[str, FieldError] = {}

    def text(self, field: str) -> str | None:
        return self.given.get(field, "").strip() or None

    def lines(self, field: str) -> list[str]:
        return [line for it in self.given.get(field, "").splitlines() if (line := it.strip())]

    def refuse(self, field: str, text: str, nodes: Sequence[str] = ()) -> None:
        """A field shows its first error."""
        text = text[:1].upper() + text[1:] + ("" if text.endswith("?") else ".")
        self.errors.setdefault(field, FieldError(text, nodes))

    @contextmanager
    def checking(self, field: str, text: str | None = None) -> Iterator[None]:
        """An error within is this field's. `text` replaces a message that is meant for the CLI."""
        try:
            yield
        except UsageError as error:
            self.refuse(field, text or str(error))
