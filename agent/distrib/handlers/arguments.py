"""The arguments that a handler declares, and the check of what a sender gave."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal
from urllib.parse import unquote

import msgspec

from distrib.common.text import did_you_mean
from distrib.config.settings import BadValue, Table
from distrib.errors import UsageError
from distrib.handlers.templates import PathText

#: Each type's Python type, and its name in an error.
_TYPES: dict[str, tuple[Any, str]] = {
    "str": (str, "text"),
    "path": (str, "a path"),
    "int": (int, "a whole number"),
    "float": (float, "a number"),
    "bool": (bool, "true or false"),
    "json": (Any, "JSON"),
}
_TEXTS = ("str", "path")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


class Argument(msgspec.Struct):
    type: Literal["str", "path", "int", "float", "bool", "json"] = "str"
    pattern: str | None = None
    choices: list[Any] | None = None
    default: Any = msgspec.UNSET

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern or "")
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            raise BadValue(f"it is no regular expression: {error}", "pattern") from None
        if self.choices is not None:
            if not self.choices:
                raise ValueError("choices is empty: list the values, or remove it")
            self.choices = [self._typed("each choice", choice) for choice in self.choices]
        if not self.required:
            self.default = self.accept("the default", self.default)

    @property
    def required(self) -> bool:
        return self.default is msgspec.UNSET

    @property
    def free(self) -> bool:
        """Whether the sender may put any text here."""
        return self.type in (*_TEXTS, "json") and self.pattern is None and self.choices is None

    def text(self, value: Any) -> str:
        if self.type == "path":
            return PathText(value)
        return msgspec.json.encode(value).decode() if self.type == "json" else as_text(value)

    def accept(self, what: str, given: Any) -> Any:
        value = self._typed(what, given)
        text = self.text(value)
        if "\0" in text:
            raise UsageError(f"{what} must not hold NUL")
        # Servers percent-decode a path before they resolve . and .., and some take \ for /.
        if self.type == "path" and {".", ".."}.intersection(re.split(r"[/\\;]", unquote(text))):
            raise UsageError(f"{what} must be a path without . or .. in it, not {text!r:.60}")
        if self.choices is not None and value not in self.choices:
            listed = ", ".join(map(as_text, self.choices))
            raise UsageError(f"{what} must be one of {listed}, not {text!r:.60}")
        if self.pattern is not None and not re.fullmatch(self.pattern, text):
            raise UsageError(f"{what} must match {self.pattern}, and {text!r:.60} does not")
        return value

    def _typed(self, what: str, given: Any) -> Any:
        try:
            if self.type == "json" and isinstance(given, str):
                return msgspec.json.decode(given)
            if self.type in _TEXTS and isinstance(given, int | float):
                return getattr(given, "spelling", None) or as_text(given)
            plain = msgspec.json.decode(msgspec.json.encode(given, enc_hook=float))
            value: Any = msgspec.convert(plain, _TYPES[self.type][0], strict=False)
            if not isinstance(value, float) or math.isfinite(value):
                return value
        except (msgspec.MsgspecError, TypeError, ValueError, RecursionError):
            pass
        raise UsageError(f"{what} must be {_TYPES[self.type][1]}, not {given!r:.60}")


def declare(table: Table) -> Argument:
    """A text argument keeps the spelling of a bare number, so that 8.10 is not "8.1"."""
    if table.data.get("type", "str") in _TEXTS:
        table = replace(table, data={key: _spelled(value) for key, value in table.data.items()})
    return table.parse(Argument)


def _spelled(value: Any) -> Any:
    if isinstance(value, list):
        return [_spelled(item) for item in value]
    return getattr(value, "spelling", value)


def as_declared(declared: Mapping[str, Argument], given: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a function, `dry-run` and `dry_run` are one argument."""
    if not declared:
        return given
    spellings = {name.replace("-", "_"): name for name in declared}
    renamed: dict[str, Any] = {}
    for name, value in given.items():
        own = name if name in declared else spellings.get(name.replace("-", "_"), name)
        if own in renamed:
            raise UsageError(f"argument {own} is given twice")
        renamed[own] = value
    return renamed


def bind(declared: Mapping[str, Argument], given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given:
        if name not in declared:
            takes = f"; this handler takes {', '.join(declared) or 'none'}"
            hint = did_you_mean(name, declared) or takes
            raise UsageError(f"unknown argument {name!r:.60}{hint}")
    bound = {}
    for name, argument in declared.items():
        if name in given:
            bound[name] = argument.accept(f"argument {name}", given[name])
        elif argument.required:
            raise UsageError(f"argument {name} is missing: add {name}=VALUE")
        else:
            bound[name] = argument.default
    return bound
