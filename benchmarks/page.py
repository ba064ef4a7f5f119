"""The time of each page, with 10,000 nodes and a million results."""

import argparse
import statistics
import tempfile
import time
import urllib.request

from benchmarks import scale
from benchmarks.features import fill_register
from benchmarks.registry import empty_store
from connector.conftest import Connector
from support.cluster import Cluster

_ROUNDS = 7


def paths(answered, unanswered, node):
    yield from ("/", "/?q=web&state=live&page=100", f"/nodes/{node}")
    yield from (
        "/activity",
        "/activity?failed=on",
        "/activity?sender=nobody",
        "/activity?node=none",
    )
    yield from (f"/activity/{answered.id}", f"/activity/{unanswered.id}")
    yield from ("/queues", "/schedules", "/retained", "/send", "/purge")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("--store", default="postgresql", choices=["postgresql", "mysql", "sqlite"])
    with (
        tempfile.TemporaryDirectory() as folder,
        empty_store(parser.parse_args().store) as url,
        Cluster(folder, url) as cluster,
    ):
        answered = fill_register(cluster.fleet, 10_000, 1_000_000)
        unanswered = cluster.fleet.broadcast("clearCache", retain=True)
        root = f"http://{Connector(cluster).address}"
        browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
        browser.open(f"{root}/sign-in", b"token=ci").close()
        figures = {}
        for path in paths(answered, unanswered, answered.targets[0]):
            times = []
            for _ in range(_ROUNDS):
                began = time.perf_counter()
                with browser.open(root + path) as response:
                    assert b"Signed in as" in response.read()
                times.append(1000 * (time.perf_counter() - began))
            title = path.replace(answered.id, "ANSWERED").replace(unanswered.id, "UNANSWERED")
            figures[title] = f"{statistics.median(times):.0f} (at most {max(times):.0f})"
        scale.print_table({"ms": figures})


if __name__ == "__main__":
    main()
