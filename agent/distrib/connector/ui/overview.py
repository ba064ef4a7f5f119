"""The views of the fleet's nodes, and of one node."""

from collections import Counter
from functools import lru_cache, partial

from distrib.common.durations import micros
from distrib.common.text import natural_order
from distrib.connector.access import Access
from distrib.connector.ui.activity import listing
from distrib.connector.ui.attention import find_concerns, unreported_failures
from distrib.connector.ui.node_filters import facets_of, releases_of, tests_for
from distrib.connector.ui.troubles import TONES, Trouble, Troubles
from distrib.connector.ui.visit import Screen, Visit
from distrib.errors import NotFoundError, UsageError
from distrib.fleet.model.instances import Instance
from distrib.fleet.watch.history import Filters
from distrib.fleet.watch.nodes import Survey
from distrib.fleet.watch.work import present_instances, read_queues

_PER_PAGE, _HISTORY = 50, 15
_FILTERS = "q", "state", "version", "label", "release", "concern"
#: Each refresh sorts the same names.
_natural_order = lru_cache(2**16)(natural_order)


def _troubles(access: Access, survey: Survey, nodes: list[Instance]) -> dict[str, list[Trouble]]:
    """Of the nodes that have any."""
    since = access.fleet.store.now() - micros(access.fleet.config.register.retention)
    troubles = Troubles(access.token, survey, since)
    found = {it.id: own for it in nodes if (own := troubles.of(it))}
    for name, trouble in unreported_failures(access, {it.id: it for it in nodes}, since):
        found[name] = [trouble, *found.get(name, ())]
    return found


def fleet(visit: Visit) -> Screen:
    access, store = visit.access, visit.access.fleet.store
    nodes = sorted(present_instances(store), key=lambda it: _natural_order(it.id))
    survey = Survey(store, nodes)
    troubles = _troubles(access, survey, nodes)
    concerns = find_concerns(access, troubles, read_queues(store, nodes))

    query = {name: list(filter(None, visit.query.get(name, ()))) for name in _FILTERS}
    found, problem = nodes, None
    try:
        for test in tests_for(query, access.token, troubles):
            found = list(filter(test, found))
    except UsageError as error:
        found, problem = [], str(error)
    for key in query["concern"]:
        names = {name for it in concerns if it.key == key for name in it.nodes}
        found = [it for it in found if it.id in names]

    def urgency(node: Instance) -> int:
        own = troubles.get(node.id)
        return TONES.index(own[0].tone) if own else len(TONES) + (node.state == "left")

    number, last_page = visit.text("page") or "", max((len(found) - 1) // _PER_PAGE + 1, 1)
    page = min(max(int(number[:9]), 1), last_page) if number.isdecimal() else 1
    shown = sorted(found, key=urgency)[(page - 1) * _PER_PAGE : page * _PER_PAGE]
    context = {
        "concerns": concerns,
        "troubles": troubles,
        "states": Counter(it.state for it in nodes),
        "total": len(nodes),
        "running": sum(map(len, survey.running.values())),
        "backlog": sum(survey.backlogs[it.id] for it in nodes) if survey.backlogs else 0,
        "facets": list(facets_of(access.token, found).items()),
        "rows": zip(shown, access.visible(list(map(survey.describe, shown))), strict=True),
        "releases_of": partial(releases_of, access.token),
        "found": len(found),
        "query": query,
        "problem": problem,
        "page": page,
        "last_page": last_page,
    }
    return Screen("fleet", context)


def node(visit: Visit) -> Screen:
    access, name = visit.access, visit.given["id"]
    if "\0" in name or not (instance := access.fleet.store.instances.get(name)):
        raise NotFoundError(f"no node is known as {name!r:.130}")
    survey = Survey(access.fleet.store, [instance])
    (found,) = access.visible([survey.describe(instance)])
    context = {
        "node": found,
        "troubles": _troubles(access, survey, [instance]).get(name, []),
        "releases": releases_of(access.token, instance),
    }
    return Screen("node", context | listing(visit, Filters(node=name), _HISTORY))
