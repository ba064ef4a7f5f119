"""The view of the history."""

from typing import Any

from msgspec.structs import replace

from distrib.common.durations import parse_duration
from distrib.connector.ui.visit import PATIENCE, Cut, Screen, Visit, address
from distrib.fleet.model.commands import CLEAR_CACHE
from distrib.fleet.watch.history import PURGES_SHOWN, Filters

_ENTRIES = 20


def history(visit: Visit) -> Screen:
    query = {name: visit.text(name) for name in ("command", "node", "sender", "since", "failed")}
    since = parse_duration(query["since"]) if query["since"] else None
    failed, before = query["failed"] == "on", visit.text("before")
    filters = Filters(query["node"], query["command"], query["sender"], since, failed, before)
    return Screen(
        "activity", listing(visit, filters, _ENTRIES) | {"query": query, "before": before}
    )


def listing(visit: Visit, filters: Filters, limit: int) -> dict[str, Any]:
    """What the macro `entries` shows."""
    access, store = visit.access, visit.access.fleet.store
    hides_purges = filters.limits_purges and access.token.sees(CLEAR_CACHE)
    count = store.broadcasts.count_purges() if hides_purges else 0
    rest = address("/activity", command="purge", node=filters.node)
    return {
        "history": access.history(replace(filters, brief=True), limit, PATIENCE),
        "rollouts": store.rollouts.unfinished(),
        "purges": Cut(range(PURGES_SHOWN), count, rest),
    }
