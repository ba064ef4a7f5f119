"""Finding nodes. Filters add up, and ids and labels match as the CLI's `--to` and `--where` do."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from distrib.common.text import call_text, grouped
from distrib.connector.tokens import Token
from distrib.connector.ui.troubles import Trouble
from distrib.fleet.model.commands import CLEAR_CACHE
from distrib.fleet.model.instances import Instance, LastRun
from distrib.fleet.model.selector import Selector

Test = Callable[[Instance], bool]
_STATES = "live", "late", "lost", "left"


def releases_of(token: Token, node: Instance) -> dict[str, LastRun]:
    """By handler, the newest runs of those that are retained or take the node out of service."""
    it = node.registration
    return {
        name: run
        for name, run in it.last.items()
        if (run.release or name in it.applied or name in it.blocking)
        and name != CLEAR_CACHE
        and token.sees(name)
    }


def tests_for(
    query: Mapping[str, list[str]], token: Token, troubles: Mapping[str, list[Trouble]]
) -> Iterator[Test]:
    """Raises UsageError for a malformed condition."""

    def has_word(node: Instance, word: str) -> bool:
        it = node.registration
        texts = [node.id, it.host, it.version, *it.labels.values(), *it.queues]
        texts += (f"{one.what} {one.cause}" for one in troubles.get(node.id, ()))
        return word in " ".join(texts).lower()

    def runs(node: Instance, wanted: str) -> bool:
        releases = releases_of(token, node).items()
        return any(
            it.status == "ok" and call_text(name, it.args) == wanted for name, it in releases
        )

    def by(test: Callable[[Instance, str], bool], value: str) -> Test:
        return lambda node: test(node, value)

    words = " ".join(query.get("q", ())).split()
    if conditions := [*query.get("label", ()), *(it for it in words if "=" in it)]:
        yield _selected_by(Selector(where=conditions))
    for word in (it for it in words if "=" not in it):
        if word.lower() in _STATES:
            yield by(_has_state, word.lower())
        elif not set(word).isdisjoint("*?[,"):
            yield _selected_by(Selector(to=list(filter(None, word.split(",")))))
        else:
            yield by(has_word, word.lower())
    for name, test in ("state", _has_state), ("version", _has_version), ("release", runs):
        yield from (by(test, it) for it in query.get(name, ()))


def _selected_by(selector: Selector) -> Test:
    matches = selector.matcher()
    return lambda node: matches(node.id, node.registration)


def _has_state(node: Instance, state: str) -> bool:
    return node.state == state


def _has_version(node: Instance, version: str) -> bool:
    return node.registration.version == version


#: A filter's parameter and value, the text for it, and how many nodes it leaves.
Choice = tuple[str, str, str, int]


def facets_of(token: Token, nodes: Sequence[Instance]) -> dict[str, list[Choice]]:
    """By heading. The commonest values come first, and so do the labels with the fewest values."""
    releases, texts = Counter[tuple[str, str]](), {}
    for node in nodes:
        for name, run in releases_of(token, node).items():
            if run.status == "ok":
                releases[name, run.digest] += 1
                texts[name, run.digest] = run.args
    calls = ((call_text(key[0], texts[key]), count) for key, count in releases.most_common())
    versions = Counter(it.registration.version for it in nodes).most_common()
    pairs = Counter(pair for it in nodes for pair in it.registration.labels.items()).most_common()
    labels = grouped((key, ("label", f"{key}={it}", it, count)) for (key, it), count in pairs)
    facets = {
        "Release": [("release", it, it, count) for it, count in calls],
        "Agent": [("version", it, it, count) for it, count in versions],
        **{f"{key}=": labels[key] for key in sorted(labels, key=lambda it: (len(labels[it]), it))},
    }
    return {heading: choices for heading, choices in facets.items() if choices}
