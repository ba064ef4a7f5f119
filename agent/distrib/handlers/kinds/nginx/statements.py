"""nginx's config as a tree of statements, with its includes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

#: Their lines are data, whose first word may happen to be the name of a directive.
_TABLES = "map", "geo", "split_clients", "types", "charset_map", "upstream", "match", "geoip2"


class Directive(NamedTuple):
    name: str
    args: list[str]
    block: list["Directive"]
    #: The words of each line in a table, such as a `map`.
    rows: list[list[str]]


def read_http(config: Path) -> list[Directive] | None:
    """What the `http` block holds. None if the config cannot be read."""
    import crossplane

    try:
        # crossplane's own checks would refuse what newer versions of nginx allow.
        parsed = crossplane.parse(str(config), combine=True, check_ctx=False, check_args=False)
    except RecursionError:  # a file includes itself
        return None
    if parsed["errors"]:
        return None
    top = map(_statement, parsed["config"][0]["parsed"])
    return [inner for it in top if it.name == "http" for inner in it.block]


def _statement(parsed: dict[str, Any]) -> Directive:
    name, args, block = parsed["directive"], parsed["args"], parsed.get("block", [])
    if name in _TABLES:
        return Directive(name, args, [], [[it["directive"], *it["args"]] for it in block])
    return Directive(name, args, list(map(_statement, block)), [])


def walk(block: list[Directive]) -> Iterator[Directive]:
    for statement in block:
        yield statement
        yield from walk(statement.block)
