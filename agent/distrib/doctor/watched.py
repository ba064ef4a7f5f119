"""The triggers of the watched tables."""

from collections.abc import Iterator
from importlib import import_module

from distrib.config import Config
from distrib.doctor.findings import Finding, listed, note, ok, problem
from distrib.errors import SetupError, UsageError

_AGAIN = "run `distrib watch` on them again, as their owner"


def check_watched(config: Config) -> Iterator[Finding]:
    try:
        with import_module("distrib.tracking.tables.watching").open_tables(config) as tables:
            states = tables.states()
    except (UsageError, SetupError):  # no table can be watched there
        return
    for cause in dict.fromkeys(it.problem for it in states if it.problem):
        found = [it for it in states if it.problem == cause]
        names, each = listed(it.table for it in found), "each" if found[1:] else "it"
        message = f"nothing that reads {names} is cached: {each} {cause}"
        if found[0].is_outdated:
            yield problem("watch", message, f"{_AGAIN}, with INSERT on distrib_purges")
        else:
            yield note("watch", message, "change that, or run `distrib watch --remove` on them")
    if changed := [it.table for it in states if it.is_outdated and not it.problem]:
        message = (
            f"the triggers of {listed(changed)} are out of date, so writes end too many values"
        )
        yield note("watch", message, _AGAIN)
    if sound := [it.table for it in states if not (it.problem or it.is_outdated)]:
        yield ok("watch", f"triggers see every write to {listed(sound)}")
