"""The view of the history."""

from distrib.common.durations import parse_duration
from distrib.connector.ui.visit import PATIENCE, Screen, Visit
from distrib.fleet.watch.history import Filters

_ENTRIES = 25


def history(visit: Visit) -> Screen:
    query = {name: visit.text(name) for name in ("command", "node", "sender", "since", "failed")}
    since = parse_duration(query["since"]) if query["since"] else None
    failed, before = query["failed"] == "on", visit.text("before")
    filters = Filters(query["node"], query["command"], query["sender"], since, failed, before)
    found = visit.access.history(filters, _ENTRIES, PATIENCE)
    return Screen("activity", {"history": found, "query": query, "before": before})
