"""distrib's agents on default settings, on any register."""

import json
from contextlib import contextmanager
from functools import partial

from benchmarks.compare.systems import PEERS, PROGRAMS, TIMEOUT, RunningFleet, output_of
from support.cluster import Cluster

_HANDLERS = {
    "true": {"run": ["/bin/true"], "repeatable": True},
    "trueOnce": {"run": ["/bin/true"], "repeatable": False},
    "call": {"call": "noop:noop", "cwd": PEERS, "repeatable": True},
}
_CLI = PROGRAMS / "distrib"


def succeeded(sent):
    results = sent.wait(timeout=TIMEOUT).results
    return [node for node, result in results.items() if result.status == "ok"]


@contextmanager
def agents(folder, nodes, url):
    with Cluster(folder, url) as cluster:
        members = cluster.nodes(nodes, _HANDLERS, instance={"heartbeat": None, "poll": None})
        fleet = cluster.fleet

        def broadcast(command, **options):
            return succeeded(fleet.broadcast(command, **options))

        def burst(count):
            sent = [fleet.broadcast("ping") for _ in range(count)]
            return list(map(succeeded, sent))

        def cli():
            report = json.loads(output_of([_CLI, "broadcast", "ping", "--json"], cwd=folder))
            return [result["instance"] for result in report["results"] if result["status"] == "ok"]

        forms = {
            "ping": {"": partial(broadcast, "ping")},
            "true": {
                "repeatable": partial(broadcast, "true"),
                "not repeatable": partial(broadcast, "trueOnce"),
            },
            "call": {"": partial(broadcast, "call")},
            "clearCache": {"": partial(broadcast, "clearCache")},
            "clearOne": {"": lambda node: broadcast("clearCache", to=[node])},
            "burst": {"": burst},
            "cli": {"": cli},
            "help": {"": [_CLI]},
        }
        caches = {node.id: node.cache for node in members}
        yield RunningFleet(caches, [node.pid for node in members], forms)
