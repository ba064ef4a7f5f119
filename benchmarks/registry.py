"""Messages a second for one process that sends to and reads from one topic, on each store."""

import argparse
import os
import platform
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

from distrib import Registry
from distrib.registry.sql.migrate import migrate
from support.modx import create_tables
from support.servers import MariaDB, Postgres

STORES = ["sqlite", "postgresql", "mysql", "modx+file", "modx+mysql"]
TOPIC = "/orders/"
BODY = {"order": 12345, "status": "paid", "note": "x" * 50}
BULK = 100
_FILL = 10_000


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.registry", description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--stored", nargs="+", type=int, default=[100, 1_000_000])
    parser.add_argument("--seconds", type=float, default=3, help="for each pair of figures")
    return parser.parse_args()


@contextmanager
def empty_store(kind):
    """Its URL. The servers have their stock settings, so each commit is flushed."""
    with ExitStack() as stack:
        if kind in ("sqlite", "modx+file"):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="distrib-bench-"))
            yield f"sqlite:///{folder}/db" if kind == "sqlite" else f"modx+file://{folder}"
            return
        server = stack.enter_context(Postgres() if kind == "postgresql" else MariaDB())
        url = server.create_database()
        if kind == "modx+mysql":
            url = create_tables(server, url)
        else:
            migrate(url)
        yield url


def rates(register, batch, seconds):
    """Sends at the tail and removes from the head in turn, so the topic keeps its size."""
    sending = reading = count = 0
    while not count or sending + reading < seconds:
        began = time.perf_counter()
        register.send(TOPIC, [BODY] * batch)
        sent = time.perf_counter()
        found = register.read(msg_limit=batch, poll_limit=1)
        reading += time.perf_counter() - sent
        sending += sent - began
        assert found == [BODY] * batch
        count += batch
    return count / sending, count / reading


def measure(kind, sizes, seconds):
    with empty_store(kind) as url, Registry(url) as registry:
        register, stored = registry.register("bench"), 0
        register.subscribe(TOPIC)
        for size in sorted(sizes):
            while stored < size:
                stored += len(register.send(TOPIC, [BODY] * min(size - stored, _FILL)))
            # Apart, because the MODX stores list a topic's keys before they can read the first.
            began = time.perf_counter()
            register.read(msg_limit=1, poll_limit=1, remove_read=False)
            first = (time.perf_counter() - began) * 1000
            figures = *rates(register, 1, seconds), *rates(register, BULK, seconds)
            yield [kind, *(f"{number:,.0f}" for number in (size, *figures)), f"{first:,.1f}"]


def main():
    options = parse_options()
    headings = ["store", "stored", "send", "read", f"send by {BULK}", f"read by {BULK}"]
    headings.append("first read, ms")
    for row in headings, ["---"] * len(headings):
        print(f"| {' | '.join(row)} |")
    for kind in options.stores:
        for row in measure(kind, options.stored, options.seconds):
            print(f"| {' | '.join(row)} |", flush=True)
    machine = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    print(f"{machine}, load {os.getloadavg()[1]:.1f}", file=sys.stderr)


if __name__ == "__main__":
    main()
