"""The templates, and the filters that they use. All that they print is escaped."""

import re
import shlex
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined

from distrib import __version__
from distrib.common.durations import format_duration
from distrib.common.text import counted, list_names, printable
from distrib.connector.ui.visit import Cut, address
from distrib.fleet.model.instances import moment

MEDIA_TYPES = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_TONES = {
    **dict.fromkeys(("ok", "live", "over"), "good"),
    **dict.fromkeys(("running", "waiting"), "busy"),
    **dict.fromkeys(("late", "paused"), "warn"),
    **dict.fromkeys(("queued", "skipped", "cancelled", "left"), "idle"),
}
_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*[mK]")


@cache
def asset(name: str) -> bytes:
    return (files("distrib.connector.ui") / "static" / name).read_bytes()


def make_templates(prefix: str) -> Environment:
    def link(path: str, *queries: Mapping[str, object], **changes: object) -> str:
        return prefix + address(path, *queries, **changes)

    templates = Environment(
        loader=PackageLoader("distrib.connector.ui"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    # The digest in its address lets a browser keep an asset for good.
    assets = {it: link(f"/static/{it}", v=sha256(asset(it)).hexdigest()[:8]) for it in MEDIA_TYPES}
    templates.globals |= {"link": link, "assets": assets, "version": __version__}
    templates.globals |= {"address": address, "Cut": Cut}
    templates.filters |= {
        "ago": _ago,
        "arguments": _arguments,
        "counted": counted,
        "duration": format_duration,
        "moment": moment,
        "names": lambda names: list_names(list(names), fold=True),
        "number": "{:,}".format,
        "output": _output,
        "sentence": lambda text: f"{text[:1].upper()}{text[1:]}.",
        "tone": tone,
    }
    return templates


def tone(word: str) -> str:
    """The colour of a status or a state."""
    return _TONES.get(word, "bad")


def _ago(when: datetime) -> str:
    seconds = round((datetime.now(UTC) - when).total_seconds())
    if abs(seconds) < 2:
        return "just now"
    span = format_duration(abs(seconds)).replace(" ", "")
    return f"{span} ago" if seconds > 0 else f"in {span}"


def _arguments(args: Mapping[str, Any]) -> str:
    def as_text(value: Any) -> str:
        if isinstance(value, list) and all(isinstance(it, str) for it in value):
            return ",".join(value)
        return value if isinstance(value, str) else msgspec.json.encode(value).decode()

    texts = {key: as_text(value) for key, value in args.items()}
    return printable(" ".join(f"{key}={shlex.quote(it)}" for key, it in texts.items() if it))


def _output(text: str) -> str:
    """As a terminal would leave it: without colours, and a line that was overwritten just once."""
    lines = _COLOUR_CODES.sub("", text).rstrip().split("\n")
    return "\n".join(printable(it.rstrip("\r").rpartition("\r")[2].expandtabs()) for it in lines)
