"""The time of one purge in a large cache that a real nginx has filled, and the index's memory.

With --misses, the time of a purge after a reload, while pages are being stored at that rate.
"""

import argparse
import hashlib
import itertools
import multiprocessing
import os
import platform
import socket
import statistics
import sys
import time
from contextlib import closing
from http.client import HTTPConnection

import psutil

from distrib.config.settings import Table
from distrib.fleet.model.scopes import Scope
from distrib.handlers import HandlerTable, Host
from support.servers import Server, find_program
from support.servers.ports import HOST

KEY = "$scheme$host$request_uri"
CONFIG = """
daemon off; pid nginx.pid; events {{}}
http {{
    access_log off; keepalive_requests 100000000;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    proxy_cache_path pages levels=1:2 keys_zone=pages:256m inactive=1d;
    server {{
        listen unix:{folder}/origin;
        location ~ ^/products/(\\d*(\\d\\d))/ {{
            add_header Cache-Tag product:$1,category:$2,shop;
            return 200 "a page";
        }}
    }}
    server {{
        listen {host}:{port};
        proxy_cache pages; proxy_cache_valid 200 1d; proxy_cache_key {key};
        location / {{ proxy_pass http://unix:{folder}/origin; }}
    }}
}}"""


class Nginx(Server):
    def _command(self):
        config = self.folder / "nginx.conf"
        config.write_text(CONFIG.format(folder=self.folder, host=HOST, port=self.port, key=KEY))
        program = find_program("nginx", "nginx-light")
        return [program, "-p", self.folder, "-c", config, "-e", "stderr"]

    def _ping(self):
        socket.create_connection((HOST, self.port)).close()

    def fetch(self, numbers):
        with closing(HTTPConnection(HOST, self.port)) as visitor:
            for number in numbers:
                visitor.request("GET", url(number))
                assert visitor.getresponse().read() == b"a page"


def url(number):
    return f"/products/{number:07}/a-name-of-usual-length"


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nginx", description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--purges", type=int, default=50, help="for each row")
    parser.add_argument("--misses", type=int, default=0, help="a second")
    return parser.parse_args()


def timed(handler, scope, removed):
    began = time.perf_counter()
    outcome = handler.invoke({}, "bench", scope).run()
    took = time.perf_counter() - began
    assert outcome.output == f"removed {removed:,} response{'s' * (removed != 1)}", outcome
    return took * 1000


def start(host, **keys):
    """A handler with a warm index, the time that took, and its helper's memory in MB."""
    others = set(psutil.Process().children())
    handler = HandlerTable({"it": Table(keys, host.folder)}, host)["it"]
    handler.start()
    took = timed(handler, Scope(urls=("/nothing",)), 0)
    (helper,) = set(psutil.Process().children()) - others
    return handler, took, helper.memory_info().rss / 1e6


def store(folder, sample, number):
    """Writes a copy of page 0 under another URL, as nginx does with use_temp_path=off.

    One client could not make a real nginx miss this often, and leave a core for the helper.
    """
    name = hashlib.md5(url(number).encode()).hexdigest()
    path = f"{folder}/{name[-1]}/{name[-3:-1]}/{name}"
    with open(temp := f"{path}.{number:010}", "wb", buffering=0) as file:
        file.write(sample.replace(b"0000000", b"%07d" % number))
    os.rename(temp, path)


def keep_missing(folder, sample, options, stored):
    began = time.monotonic()
    for count in itertools.count():
        if count % 40 == 0:
            time.sleep(max(0, began + count / options.misses - time.monotonic()))
            stored.value = count
        store(folder, sample, count % options.files)


def reload_under_misses(nginx, host, options):
    nginx.fetch([0, 0])
    folder = nginx.folder / "pages"
    sample = next(folder.glob("*/*/*")).read_bytes()
    for level in range(16**3):
        (folder / f"{level % 16:x}/{level // 16:02x}").mkdir(parents=True, exist_ok=True)
    for number in range(options.files):
        store(folder, sample, number)
    stored, began = multiprocessing.RawValue("q"), time.monotonic()
    misses = multiprocessing.Process(target=keep_missing, args=(folder, sample, options, stored))
    misses.start()
    try:
        # A reload starts the handler anew.
        handler, first, _ = start(host, nginx="pages", key=KEY, again_after=0)
        times = []
        for number in range(options.purges):
            store(folder, sample, new := options.files + number)
            times.append(timed(handler, Scope(urls=(url(new),)), 1))
        rate = stored.value / (time.monotonic() - began)
    finally:
        misses.kill()
    print(f"{options.files:,} files, {rate:,.0f} misses a second, load {os.getloadavg()[0]:.1f}")
    print(f"The first purge took {first / 1000:.1f} s.", end=" ")
    print(f"Later ones: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms.")


def warn(subject, problem):
    if problem:
        print(f"{subject}: {problem}", file=sys.stderr)


def main():
    options = parse_options()
    with Nginx() as nginx, closing(Host(nginx.folder, nginx.folder, "bench", [], warn)) as host:
        if options.misses:
            reload_under_misses(nginx, host, options)
            return
        *_, idle = start(host, nginx="pages", key=KEY, again_after=0)
        host.close()
        nginx.fetch(range(options.files))
        known, building, memory = start(host, nginx="pages", key=KEY)
        configured, *_ = start(host, nginx="pages", config="nginx.conf")
        rows = {
            "a URL": (known, lambda n: Scope(urls=(url(n),)), 1),
            "a prefix": (known, lambda n: Scope(urls=(f"/products/{n:07}/*",)), 1),
            "a tag": (known, lambda n: Scope(tags=(f"product:{n:07}",)), 1),
            "an uncached URL, key from the config": (
                configured,
                lambda n: Scope(urls=(f"/x/{n}",)),
                0,
            ),
        }
        print("| purge | median, ms | slowest, ms |\n| --- | --- | --- |")
        fresh = iter(range(options.files, sys.maxsize))
        for name, (handler, scope, removed) in rows.items():
            times = []
            for _ in range(options.purges):
                # Each purge is for a new file. nginx has stored it once it answers again.
                nginx.fetch([number := next(fresh)] * 2)
                times.append(timed(handler, scope(number), removed))
            print(f"| {name} | {statistics.median(times):.1f} | {max(times):.1f} |", flush=True)
        clearing = timed(known, Scope(), options.files + options.purges)
    print(f"\n{options.files:,} files: indexed in {building / 1000:.1f} s,", end=" ")
    print(
        f"cleared in {clearing / 1000:.1f} s. The helper has {memory:.0f} MB, {idle:.0f} if empty."
    )
    machine = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    print(f"{machine}, load {os.getloadavg()[0]:.1f}", file=sys.stderr)


if __name__ == "__main__":
    main()
