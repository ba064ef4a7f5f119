"""distrib's agents on default settings, on any register."""

from contextlib import contextmanager

from benchmarks.systems import RunningFleet
from support.cluster import Cluster


@contextmanager
def agents(folder, nodes, url):
    with Cluster(folder, url) as cluster:
        members = cluster.nodes(nodes, instance={"heartbeat": None, "poll": None})
        fleet = cluster.fleet

        def broadcast(command):
            results = fleet.broadcast(command).wait(timeout=60).results
            return [node for node, result in results.items() if result.status == "ok"]

        yield RunningFleet({node.id: node.cache for node in members}, broadcast)
