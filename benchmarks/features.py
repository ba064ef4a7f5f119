"""Milliseconds for each feature, small and large, through Python, the CLI and HTTP."""

import argparse
import http.client
import json
import os
import platform
import secrets
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from fnmatch import fnmatch
from functools import partial
from operator import eq

import msgspec

from benchmarks import scale
from benchmarks.registry import BODY, empty_store
from distrib import Registry
from distrib.common import limits
from distrib.connector.api.endpoints import MOST_MESSAGES
from distrib.connector.tokens import hash_of
from support.cluster import Cluster
from support.configs import write_toml
from support.waiting import wait_for

STORES = ["postgresql", "mysql", "sqlite"]
WAYS = ["python", "cli", "http"]
NODES = 3
#: The agents, and none of the rows that `--large` registers.
AGENTS = "web-?"
#: Linux takes at most 128 KiB in one argument of a process.
PARTS, PART_BYTES = "abcdefgh", 125_000
HANDLERS = {
    "measure": {
        "run": ["sh", "-c", 'printf %s "$@" | wc -c', "sh", *(f"{{{it}}}" for it in PARTS)],
        "args": {it: {"pattern": "x+"} for it in PARTS},
    },
    "print": {"run": ["printf", f"%0{limits.OUTPUT_BYTES}d", "0"]},
    "true": {"run": ["true"]},
}
_MOST_RUNS = 25
_FEW_BINDINGS = 3


class Python:
    """Each way in has a method for each of its features, and answers as the CLI's JSON does."""

    def __init__(self, fleet, registry):
        self.fleet, self.registry = fleet, registry

    def broadcast(self, name, args, **options):
        return self.fleet.broadcast(name, args, **options).wait().as_dict()

    def purge(self):
        return self.fleet.purge(tags="a", to=AGENTS).wait().as_dict()

    def submit(self, name):
        return self.fleet.submit(name, queue="jobs").wait().as_dict()

    def status(self, command_id):
        return self.fleet.status(command_id).as_dict()

    def cancel(self, command_id):
        return self.fleet.cancel(command_id).report.as_dict()

    def nodes(self):
        return msgspec.to_builtins(self.fleet.nodes())

    def history(self, **filters):
        return [entry.as_dict() for entry in self.fleet.history(**filters)]

    def send(self, topic, bodies):
        return self.registry.register().send(topic, bodies)

    def read(self, topic, count):
        register = self.registry.register()
        register.subscribe(topic)
        return register.read(msg_limit=count, poll_limit=1)

    def publish(self, exchange, key):
        return self.registry.exchanges().publish(exchange, key, "news")


class Cli:
    def __init__(self, cluster):
        self.cluster = cluster

    def run(self, *args, **options):
        done = self.cluster.cli(*args, "--json", **options)
        assert done.returncode == 0, done.stderr + done.stdout[:2000]
        return json.loads(done.stdout)

    def broadcast(self, name, args, **options):
        pairs = [f"{key}={value}" for key, value in args.items()]
        return self.run("broadcast", name, *pairs, *(f"--{k}={v}" for k, v in options.items()))

    def purge(self):
        return self.run("purge", "--tag=a", f"--to={AGENTS}")

    def submit(self, name):
        return self.run("submit", name, "--queue=jobs")

    def status(self, command_id):
        return self.run("status", command_id)

    def cancel(self, command_id):
        return self.run("cancel", command_id)

    def nodes(self):
        return self.run("nodes")

    def history(self, **filters):
        return self.run("history", *(f"--{key}={value}" for key, value in filters.items()))

    def send(self, topic, bodies):
        return self.run("send", topic, "-", "--format=json", input=json.dumps(bodies))["keys"]

    def read(self, topic, count):
        return self.run("read", topic, f"--message-limit={count}")

    def publish(self, exchange, key):
        return self.run("publish", exchange, key, "news")["topics"]

    def doctor(self):
        return self.run("doctor")


class Http:
    def __init__(self, cluster):
        self.token = secrets.token_hex(16)
        grants = {"handlers": [*HANDLERS, "clearCache"], "read": ["/bench/"], "write": ["/bench/"]}
        grants["monitor"] = True
        tokens = {"bench": {"hash": hash_of(self.token), **grants}}
        config, log = cluster.folder / "connector.toml", cluster.folder / "connector.log"
        sections = {
            "register": {"url": cluster.url},
            "security": {"signing_key": cluster.signing_key},
            "connector": {"listen": "127.0.0.1:0", "tokens": tokens},
        }
        write_toml(config, sections)
        with log.open("w") as file:
            cluster.spawn("serve", "-c", str(config), stderr=file)
        wait_for(lambda: "\n" in log.read_text(), what="the connector to listen")
        self.address = json.loads(log.read_text().splitlines()[0])["listen"]

    def ask(self, path, **body):
        with closing(http.client.HTTPConnection(self.address, timeout=60)) as connection:
            method, content = ("POST", msgspec.json.encode(body)) if body else ("GET", None)
            connection.request(method, path, content, {"Authorization": f"Bearer {self.token}"})
            response = connection.getresponse()
            data = response.read()
        assert response.status == 200, data[:2000]
        return msgspec.json.decode(data) if path.startswith("/v1/") else data.decode()

    def broadcast(self, name, args, **options):
        return self.ask("/v1/broadcasts", command=name, args=args, **options)

    def purge(self):
        return self.ask("/v1/purges", tags="a", to=AGENTS)

    def metrics(self):
        return self.ask("/metrics")

    def status(self, command_id):
        return self.ask(f"/v1/broadcasts/{command_id}")

    def nodes(self):
        return self.ask("/v1/nodes")

    def send(self, topic, bodies):
        return self.ask("/v1/send", topic=topic, message=bodies, message_format="json")["keys"]

    def read(self, topic, count):
        sizes = [min(count - had, MOST_MESSAGES) for had in range(0, count, MOST_MESSAGES)]
        return [it for n in sizes for it in self.ask("/v1/read", topic=topic, message_limit=n)]


def outcomes(report):
    return [(it["status"], (it.get("output") or "").strip()) for it in report["results"]]


def fleet_cases(fleet, wide):
    """Each is its title, its method, what prepares the arguments, and the check of its answer."""

    def all_say(output, count=NODES):
        return lambda report: outcomes(report) == [("ok", output)] * count

    def broadcast(name, args=None, **options):
        return lambda call: partial(call, name, args or {}, to=AGENTS, **options)

    for title, size in ("tiny", 1), ("1 MB of", PART_BYTES):
        sending = broadcast("measure", dict.fromkeys(PARTS, "x" * size))
        yield f"broadcast, {title} arguments", "broadcast", sending, all_say(str(size * len(PARTS)))
    yield (
        "broadcast, 64 KiB output",
        "broadcast",
        broadcast("print"),
        all_say("0" * limits.OUTPUT_BYTES),
    )
    yield (
        f"rollout, {NODES} waves",
        "broadcast",
        broadcast("true", batch=1),
        lambda it: all_say("")(it) and len(it["rollout"]["waves"]) == NODES,
    )
    yield "purge", "purge", given(), lambda report: report["ok"]
    yield "submit", "submit", given("true"), all_say("", 1)
    yield "status", "status", given(fleet.broadcast("true", to=AGENTS).wait().id), all_say("")
    yield "status, whole fleet", "status", given(wide.id), lambda report: report["ok"]
    yield (
        "cancel",
        "cancel",
        lambda call: partial(call, fleet.broadcast("true", to=AGENTS, delay="1h").id),
        lambda it: outcomes(it) == [("cancelled", "")] * NODES,
    )
    yield "nodes", "nodes", given(), lambda found: len(found) == len(wide.targets)
    yield "metrics", "metrics", given(), lambda text: "distrib_nodes" in text
    yield (
        "history of clearCache",
        "history",
        lambda call: partial(call, command="clearCache"),
        lambda found: {it["command"] for it in found} == {"clearCache"},
    )
    yield (
        "history of a node",
        "history",
        lambda call: partial(call, node="web-1"),
        lambda found: {it["result"]["instance"] for it in found} == {"web-1"},
    )
    for ping in [fleet.broadcast("ping", to=AGENTS) for _ in range(20)]:
        ping.wait()
    yield "history of 20", "history", given(), lambda found: len(found) == 20
    yield "doctor", "doctor", given(), lambda it: it["ok"]


def message_cases(registry, title, bodies):
    def new_topic():
        return f"/bench/{secrets.token_hex(8)}/"

    def reading(call):
        registry.register().send(topic := new_topic(), bodies)
        return partial(call, topic, len(bodies))

    yield (
        f"send {title}",
        "send",
        lambda call: partial(call, new_topic(), bodies),
        lambda keys: len(set(keys)) == len(bodies),
    )
    yield f"read {title}", "read", reading, lambda found: found == bodies


def exchange_cases(registry, count):
    exchanges, name = registry.exchanges(), f"of{count}"
    exchanges.declare(name, "topic")
    topics = [f"/bench/{name}/{number:04}/" for number in range(count)]
    for number, topic in enumerate(topics):
        exchanges.bind(name, topic, "news.*" if number else "#")
    for title, key, reached in ("1 of", "other", topics[:1]), ("all", "news.eu", topics):
        if count > _FEW_BINDINGS or reached == topics:
            yield (
                f"publish to {title} {count:,} bindings",
                "publish",
                given(name, key),
                partial(eq, reached),
            )


def given(*args):
    return lambda call: partial(call, *args)


def fill_register(fleet, nodes, results):
    """Returns a broadcast to the whole fleet, which all have answered."""
    scale.register_nodes(fleet.store.sql, nodes)
    wide = fleet.broadcast("clearCache")
    scale.answer(fleet.store.sql, wide, [it for it in wide.targets if not fnmatch(it, AGENTS)])
    assert wide.wait().ok
    scale.fill_history(fleet.store.sql, wide.record, results - 2 * len(wide.targets))
    return wide


def cases(fleet, registry, is_large):
    size = (10_000, limits.RESULTS) if is_large else (0, 0)
    yield from fleet_cases(fleet, fill_register(fleet, *size))
    yield from message_cases(registry, "1 small", [BODY])
    yield from message_cases(registry, "1 MiB", ["x" * (limits.BODY_BYTES - 2)])
    yield from message_cases(registry, "1,000", [BODY | {"order": n} for n in range(1000)])
    yield from exchange_cases(registry, _FEW_BINDINGS)
    yield from exchange_cases(registry, 1000)


def median_ms(title, call, prepare, is_right, seconds):
    """Of as many runs as fit in `seconds`, and at least one."""
    times, deadline = [], time.monotonic() + seconds
    while not times or (len(times) < _MOST_RUNS and time.monotonic() < deadline):
        work = prepare(call)
        began = time.perf_counter()
        answer = work()
        times.append(time.perf_counter() - began)
        assert is_right(answer), f"{title}: a wrong answer: {answer!r:.500}"
    milliseconds = statistics.median(times) * 1000
    return f"{milliseconds:.1f}" if milliseconds < 10 else f"{milliseconds:,.0f}"


def measure(kind, options):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="distrib-bench-"))
        cluster = stack.enter_context(Cluster(folder, stack.enter_context(empty_store(kind))))
        # None leaves a setting at the product's default, which the harness would shorten.
        poll = options.mysql_poll if kind == "mysql" else None
        instance = {"queues": ["jobs"], "heartbeat": None, "poll": poll}
        cluster.nodes(NODES, HANDLERS, instance=instance)
        registry = stack.enter_context(Registry.from_config(cluster.config))
        makers = {
            "python": lambda: Python(cluster.fleet, registry),
            "cli": lambda: Cli(cluster),
            "http": lambda: Http(cluster),
        }
        ways = [makers[name]() for name in options.ways]
        for title, method, prepare, is_right in cases(cluster.fleet, registry, options.large):
            calls = [getattr(way, method, None) for way in ways]
            figures = (
                median_ms(title, call, prepare, is_right, options.seconds) if call else "-"
                for call in calls
            )
            yield title, " / ".join(figures)


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--seconds", type=float, default=0.15, help="for each figure")
    parser.add_argument("--large", action="store_true", help="10,000 nodes, a million results")
    # MySQL has no wake-ups, and in a large fleet the wait for a poll would hide all else.
    parser.add_argument("--mysql-poll", type=float, default=0.1, help="the agents', in seconds")
    return parser.parse_args()


def main():
    options = parse_options()
    columns = [dict(measure(kind, options)) for kind in options.stores]
    headings = [f"ms: {' / '.join(options.ways)}", *options.stores]
    rows = [[title, *(column[title] for column in columns)] for title in columns[0]]
    for row in headings, ["---"] * len(headings), *rows:
        print(f"| {' | '.join(row)} |")
    machine = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    agents = f"{NODES} agents, which on MySQL poll every {options.mysql_poll:g} s"
    print(f"{agents}; {machine}, load {os.getloadavg()[0]:.1f}", file=sys.stderr)


if __name__ == "__main__":
    main()
