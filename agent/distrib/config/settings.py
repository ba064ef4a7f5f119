"""Turns TOML tables into typed structs, with errors that name the file, the key and the fix."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, TypeVar, Union, get_args, get_origin

import msgspec

from distrib.common import limits
from distrib.common.durations import parse_duration
from distrib.common.text import did_you_mean
from distrib.errors import ConfigError, DistribError, UsageError

Duration = Annotated[float, "seconds, or text such as 10m"]
Text = Annotated[str, "text, where a bare number or boolean counts as its spelling"]


class KeyText(msgspec.Struct, frozen=True):
    """A key that the config holds in place of its file's path."""

    text: str

    def __repr__(self) -> str:
        return "a key in the config"  # it may be a private one


Key = Annotated[Path | KeyText, "a key's file, or its line"]

S = TypeVar("S", bound=msgspec.Struct)
Keys = tuple[str, ...]

_WANTED = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}

#: What a web page or a word processor puts in place of TOML's own characters.
_LOOKALIKES = {
    "\xa0\u202f\u3000": "a special space: type a plain one",
    "\u200b\ufeff": "an invisible character: type the line again",
    "“”„‘’": 'a curly quote: type "',
    "\\": "a backslash: write it twice, or put the text in 'single quotes'",
}


class BadValue(ValueError):
    """Raised by a struct's own check. With the key, the error can name the file that set it."""

    def __init__(self, problem: object, *keys: str) -> None:
        super().__init__(problem)
        self.keys = keys


def describe(error: BaseException) -> str:
    """An error as text. Foreign errors get their type too: str(KeyError) is only the key."""
    if isinstance(error, DistribError):
        return str(error)
    from traceback import format_exception_only

    return "".join(format_exception_only(error)).strip()


class _SpelledFloat(float):
    """Remembers its spelling, so that the label `php = 8.10` does not become "8.1"."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if len(text.encode()) > limits.FILE_BYTES:
        raise ConfigError(f"{path} is over the limit of 4 MiB")
    return text


def _syntax_hint(text: str, error: Exception) -> str:
    """The line itself is not shown: it may hold a password."""
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1]
    for characters, hint in _LOOKALIKES.items():
        if not set(characters).isdisjoint(line):
            return f"; that line holds {hint}"
    if bare := re.match(r"\s*([\w.-]{1,60})\s*=\s*[^\s\"'\[{]", line):
        return "" if "overwrite" in str(error) else f"; put the value of {bare[1]} in quotes"
    return ""


def _check_size(value: object, depth: int = 0) -> None:
    """Refuses nesting and integers too large for later steps, with the parser's own errors."""
    if depth > 2 * limits.NESTING:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_size(item, depth + 1)
    elif isinstance(value, int) and value.bit_length() > 1000:
        raise ValueError


@dataclass(frozen=True)
class Table:
    """A TOML table that knows which file each key came from."""

    data: dict[str, Any]
    folder: Path
    keys: Keys = ()
    origins: dict[Keys, Path | str] = field(default_factory=dict, repr=False)

    def merge_file(self, path: Path) -> None:
        self.merge_text(read_text(path), path)

    def merge_text(self, text: str, path: Path | str) -> None:
        """Tables merge key by key, arrays of tables add up, and other values replace.

        `path` is the file or the variable that errors name.
        """
        try:
            data = tomllib.loads(text, parse_float=_SpelledFloat)
            _check_size(data)
        except tomllib.TOMLDecodeError as error:
            hint = _syntax_hint(text, error)
            raise ConfigError(f"{path} is not valid TOML: {error}{hint}") from None
        except RecursionError:
            raise ConfigError(f"{path} is nested too deeply") from None
        except ValueError:
            raise ConfigError(f"{path} holds a number that is too long: put it in quotes") from None
        self._merge(self.data, data, path)

    def _merge(
        self, into: dict[str, Any], new: dict[str, Any], path: Path | str, keys: Keys = ()
    ) -> None:
        for key, value in new.items():
            here, old = (*keys, key), into.get(key)
            self.origins[here] = path
            if isinstance(value, dict):
                into[key] = old if isinstance(old, dict) else {}
                self._merge(into[key], value, path, here)
            elif not keys and isinstance(value, list) and isinstance(old, list | NoneType):
                into[key] = [*(old or ()), *value]
                for number in range(len(old or ()) + 1, len(into[key]) + 1):
                    self.origins[(*here, str(number))] = path
            else:
                into[key] = value

    def digest(self, ignoring: tuple[str, str]) -> str:
        """Equal for equal settings, however they are laid out. Passwords in URLs do not count."""
        section, key = ignoring
        kept = {name: value for name, value in self.data.get(section, {}).items() if name != key}
        text = json.dumps(self.data | {section: kept}, sort_keys=True, default=str)
        return sha256(re.sub('://[^"@]*@', "://", text).encode()).hexdigest()[:8]

    def error(self, problem: object, *keys: str) -> ConfigError:
        """An error about this table, or about the key below it."""
        keys = (*self.keys, *keys)
        known = (keys[:length] for length in range(len(keys), 0, -1))
        origin = next((f"{self.origins[part]}: " for part in known if part in self.origins), "")
        return ConfigError(f"{origin}{'.'.join(keys)}: {problem}")

    @contextmanager
    def checking(self, *keys: str) -> Iterator[None]:
        """Whatever the block raises, in a plug-in's code too, becomes an error about that key."""
        try:
            yield
        except (ConfigError, KeyboardInterrupt):
            raise
        except BadValue as error:
            raise self.error(error, *keys, *error.keys) from None
        except (UsageError, ValueError) as error:
            raise self.error(error, *keys) from None
        except BaseException as error:
            raise self.error(" ".join(describe(error).split()), *keys) from None

    def split(self, names: Iterable[str]) -> tuple[Self, Self]:
        """This table's keys that are among `names`, and the others."""
        wanted = set(names)
        inside = {key: value for key, value in self.data.items() if key in wanted}
        outside = {key: value for key, value in self.data.items() if key not in wanted}
        return replace(self, data=inside), replace(self, data=outside)

    def parse(self, struct: type[S], elsewhere: Mapping[str, str] | None = None) -> S:
        """`elsewhere` says where keys belong that are valid in some other table."""
        fields = {info.encode_name: info for info in msgspec.structs.fields(struct)}
        for key in self.data:
            if key in fields:
                continue
            if elsewhere and key in elsewhere:
                raise self.error(f"unknown key here; it belongs {elsewhere[key]}", key)
            hint = did_you_mean(key, [*fields, *(elsewhere or ())])
            raise self.error(f"unknown key{hint or '; known here: ' + ', '.join(fields)}", key)
        for key, info in fields.items():
            if info.required and key not in self.data:
                raise self.error("this key is required", key)
        values = {
            fields[key].name: self._convert(value, fields[key].type, (key,), elsewhere)
            for key, value in self.data.items()
        }
        with self.checking():
            return struct(**values)

    def _convert(
        self, value: Any, kind: Any, keys: Keys, elsewhere: Mapping[str, str] | None = None
    ) -> Any:
        origin, inner = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType) and len(inner) == 2 and inner[1] is NoneType:
            return self._convert(value, inner[0], keys, elsewhere)
        if origin is list:
            items = enumerate(value if isinstance(value, list) else [value], start=1)
            return [self._convert(item, inner[0], (*keys, str(number))) for number, item in items]
        is_struct = isinstance(kind, type) and issubclass(kind, msgspec.Struct)
        if origin is dict or kind is Table or is_struct:
            if not isinstance(value, dict):
                raise self.error("must be a table, such as { key = value }", *keys)
            if origin is dict:
                return {k: self._convert(v, inner[1], (*keys, k)) for k, v in value.items()}
            table = replace(self, data=value, keys=(*self.keys, *keys))
            return table.parse(kind, elsewhere) if is_struct else table
        with self.checking(*keys):
            return self._scalar(value, kind)

    def _scalar(self, value: Any, kind: Any) -> Any:
        if kind == Duration:
            return parse_duration(value)
        if kind == Text and isinstance(value, int | float):
            return getattr(value, "spelling", str(value).lower())
        if kind == Key:
            if not (isinstance(value, str) and value.strip()):
                raise UsageError("must be a key's line or its file's path, in quotes and not empty")
            if re.fullmatch(r"\s*[\w+/-]{43}=\s*", value):  # an error about a file would show it
                raise UsageError("must be the key's whole line, from `distrib-` on")
            is_text = re.match(r"\s*distrib-\w+-key\s", value)
            return KeyText(value) if is_text else self._scalar(value, Path)
        if kind == bool | Path:
            return value if isinstance(value, bool) else self._scalar(value, Path)
        if kind is Path:
            if not isinstance(value, str) or not value.strip() or "\0" in value:
                raise UsageError("must be a path in quotes, and not empty")
            if "://" in value:  # not quoted, since it may hold a password
                raise UsageError("must be a file's path, not a URL")
            return self.folder / os.path.expanduser(value)
        if get_origin(kind) is Literal and value not in get_args(kind):
            raise UsageError(f"must be one of {', '.join(map(repr, get_args(kind)))}")
        plain = float(value) if isinstance(value, float) else value
        try:
            return msgspec.convert(plain, kind, strict=False)
        except msgspec.ValidationError:
            if wanted := _WANTED.get(str if kind == Text else kind):
                raise UsageError(f"must be {wanted}") from None
            raise
