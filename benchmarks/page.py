"""The time of each view of the dashboard, with 10,000 nodes and a million results."""

import argparse
import statistics
import tempfile
import time
import urllib.request

from msgspec.json import encode
from msgspec.structs import replace

from benchmarks import scale
from benchmarks.features import fill_register
from benchmarks.registry import empty_store
from connector.conftest import Connector
from distrib.fleet.model.instances import LastRun
from distrib.fleet.model.releases import digest_of
from distrib.fleet.store import topics
from distrib.registry.store import Draft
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
    yield from ("/queues", "/queues/images", "/schedules", "/retained", "/send", "/purge")


def deploy(fleet):
    """Gives every node a release and a cursor, as real ones have. On one in 100 it has failed."""
    store, args = fleet.store, {"version": "v2"}
    command = fleet.broadcast("deploy", args, retain=True).record.command
    store.sql.remove_topics([topics.inbox(it.id) for it in store.instances.all()])
    fleet.submit_many("deploy", [args] * 100, queue="images")
    drafts, cursor = [], store.log.head().cursor
    for number, node in enumerate(store.instances.all()):
        at, message = command.sent + number, node.message
        run = LastRun(command.id, "ok", at, args, digest_of(args), command.due, command.id)
        if number % 100 == 50:
            run = run.ended("failed", "exit code 1", "No space left on device")
        last = {"deploy": run} | {
            it: LastRun(command.id, "ok", at) for it in ("clearCache", "ping")
        }
        applied = {"deploy": (command.due, command.due)}
        body = encode(replace(node.registration, cursor=cursor, last=last, applied=applied))
        drafts.append(
            Draft([message.topic], node.id, body, 0, message.expires_at, owner=message.owner)
        )
    store.sql.put(drafts)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("--store", default="postgresql", choices=["postgresql", "mysql", "sqlite"])
    with (
        tempfile.TemporaryDirectory() as folder,
        empty_store(parser.parse_args().store) as url,
        Cluster(folder, url) as cluster,
    ):
        answered = fill_register(cluster.fleet, 10_000, 1_000_000)
        deploy(cluster.fleet)
        unanswered = cluster.fleet.broadcast("clearCache")
        root = f"http://{Connector(cluster).address}"
        browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
        browser.open(f"{root}/sign-in", b"token=ci").close()
        figures = {}
        for path in paths(answered, unanswered, answered.targets[0]):
            times = []
            for _ in range(_ROUNDS):
                began = time.perf_counter()
                with browser.open(root + path) as response:
                    text = response.read()
                assert b"Signed in as" in text
                assert b"Search further" not in text, f"{path} has given up"
                times.append(1000 * (time.perf_counter() - began))
            title = path.replace(answered.id, "ANSWERED").replace(unanswered.id, "UNANSWERED")
            figures[title] = f"{statistics.median(times):.0f} (first {times[0]:.0f})"
        scale.print_table({"ms": figures})


if __name__ == "__main__":
    main()
