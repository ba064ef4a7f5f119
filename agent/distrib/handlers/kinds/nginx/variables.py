"""Follows the variables of a cache key to the `set`, `map` or `geo` that gives them a value."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice, product

from .keys import VARIABLE, braced, variable_name
from .rewrites import is_script
from .statements import Directive, walk

#: By name, all that a variable may be set to.
Values = Mapping[str, set[str]]

_MOST_SPELLINGS = 64
_CAPTURE = re.compile(r"\(\?P?[<'](\w+)")
#: These have a value from the request until they are set.
_FROM_REQUEST = re.compile(r"(http|cookie|arg)_\w+|args")


def known_values(http: list[Directive]) -> Values:
    """Leaves out a variable that anything else may set too."""
    values, unknown = defaultdict[str, set[str]](set), set[str]()
    statements = list(walk(http))
    has_scripts = any(is_script(it.name) for it in statements)
    for name, args, _, rows in statements:
        if name in ("map", "geo", "split_clients"):
            given = {row[1] for row in rows if len(row) == 2}
            has_default = any(row[0] in ("default", "*") for row in rows)
            values[variable_name(args[-1])] |= given if has_default else given | {""}
        elif name == "set" and not has_scripts:
            values[variable_name(args[0])].add(args[1])
        elif "set" in name.split("_") and args:
            unknown.add(variable_name(args[0]))
        unknown.update(_CAPTURE.findall(" ".join([*args, *(row[0] for row in rows)]).lower()))
    return {
        name: it
        for name, it in values.items()
        if name not in unknown and not _FROM_REQUEST.fullmatch(name)
    }


def spellings(key: str, values: Values, within: tuple[str, ...] = ()) -> set[str]:
    """All that the key may be, in terms of other variables. Just itself if that is too much."""
    choices = []
    for number, part in enumerate(VARIABLE.split(key)):
        name = variable_name(part)
        if number % 2 == 0:
            choices.append({part})
        elif name in values and name not in within:
            inner = (spellings(it, values, (*within, name)) for it in values[name])
            choices.append(set[str]().union(*inner))
        else:
            choices.append({braced(part)})
    found = list(islice(product(*choices), _MOST_SPELLINGS + 1))
    if len(found) > _MOST_SPELLINGS:
        return {braced(key)}
    return set(map("".join, found))
