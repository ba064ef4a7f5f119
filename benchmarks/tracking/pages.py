"""Times a small Django shop's pages beside django-cachalot and django-cacheops, on PostgreSQL."""

import argparse
import io
import multiprocessing
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote, urlsplit

from benchmarks.django_cache import MIDDLEWARE
from benchmarks.isolation import enter_loopback_namespace
from distrib.cache import purge_process
from support.servers import Postgres
from support.servers.redis import Redis
from support.watched import WatchedDatabase

KINDS = {"product": 50, "category": 10, "price": 50}
PATHS = {kind: [f"/{kind}/{1 + it}" for it in range(count)] for kind, count in KINDS.items()}
EVERY_PATH = [it for paths in PATHS.values() for it in paths]
WRITERS = "save", "update", "raw", "outside"


def cases(redis_url, memory):
    redis = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": redis_url}
    return {
        "no cache": {},
        "cachalot": {"INSTALLED_APPS": ["cachalot"], "CACHES": {"default": redis}},
        "cacheops": {
            "INSTALLED_APPS": ["cacheops"],
            "CACHEOPS_REDIS": redis_url,
            "CACHEOPS": {"*.*": {"ops": "all", "timeout": 3600}},
        },
        "distrib": {
            "MIDDLEWARE": ["distrib.django.PageCacheMiddleware", *MIDDLEWARE],
            "DISTRIB_PAGES": {"PATH": memory},
        },
    }


class Worker:
    """One case's. It lives in a process of its own, so that no case's hooks slow another."""

    def __init__(self, url, given):
        from django.conf import settings
        from django.core.wsgi import get_wsgi_application

        at, apps = urlsplit(url), ["django.contrib.auth", "django.contrib.contenttypes"]
        database = {"NAME": at.path[1:], "USER": at.username, "PASSWORD": unquote(at.password)}
        database |= {"HOST": at.hostname, "PORT": at.port, "CONN_MAX_AGE": None}
        apps += ["benchmarks.tracking", *given.get("INSTALLED_APPS", [])]
        settings.configure(
            ALLOWED_HOSTS=["*"],
            DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}},
            ROOT_URLCONF="benchmarks.tracking.site",
            SECRET_KEY="benchmark",
            TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
            **{"MIDDLEWARE": MIDDLEWARE} | given | {"INSTALLED_APPS": apps},
        )
        self._application = get_wsgi_application()

    def get(self, path):
        environ = {"REQUEST_METHOD": "GET", "PATH_INFO": path, "HTTP_HOST": "shop"}
        environ |= {"wsgi.input": io.BytesIO(), "wsgi.url_scheme": "http"}
        response = self._application(environ, lambda status, headers: None)
        response.close()
        assert response.status_code == 200
        return response

    def body(self, path):
        return self.get(path).content

    def warm(self):
        for it in EVERY_PATH:
            self.get(it)

    def count_misses(self):
        return sum("hit" not in self.get(it)["Cache-Status"] for it in EVERY_PATH)

    def cpu(self, paths, is_miss=False):
        """In µs for a page."""
        if is_miss:
            purge_process(urls=paths)
        began = time.process_time()
        for it in paths:
            response = self.get(it)
        spent = time.process_time() - began
        assert response.get("Cache-Status", "hit").endswith("stored" if is_miss else "hit")
        return spent / len(paths) * 1e6

    def site(self, name, *args):
        from benchmarks.tracking import site

        getattr(site, name)(*args)


def start_worker(stack, *args):
    """Returns a function that calls its methods."""

    def serve():
        worker = Worker(*args)
        while True:
            name, *given = theirs.recv()
            theirs.send(getattr(worker, name)(*given))

    def call(*message):
        ours.send(message)
        return ours.recv()

    ours, theirs = multiprocessing.Pipe()
    (child := multiprocessing.get_context("fork").Process(target=serve)).start()
    theirs.close()
    stack.callback(child.kill)
    return call


def report_times(workers, rounds):
    for kind, paths in PATHS.items():
        calls = {name: (it, False) for name, it in workers.items()}
        calls["a miss"] = workers["distrib"], True
        times = [
            [it("cpu", paths, is_miss) for it, is_miss in calls.values()] for _ in range(rounds)
        ]
        median = dict(zip(calls, map(statistics.median, zip(*times, strict=True)), strict=True))
        best = min(median["cachalot"], median["cacheops"])
        print(f"{kind}:", ", ".join(f"{name} {it:.0f} µs" for name, it in median.items()))
        print(f"  a hit is {median['distrib'] / best:.3f} of the better peer")
        print(f"  a miss is {median['a miss'] / median['no cache']:.2f} of no cache", flush=True)


def report_staleness(workers, db):
    """Each writer changes the price of a product of its own, whose page is warm."""
    products = iter(range(1, KINDS["product"]))
    for name, worker in list(workers.items())[1:]:
        stale = []
        for writer, product in zip(WRITERS, products, strict=False):
            worker("body", path := f"/product/{product}")
            if writer == "outside":
                db.run("UPDATE tracking_product SET price = 7777 WHERE id = %s", [product])
            else:
                worker("site", writer, product, 7777)
            db.settle()
            stale += [] if b"7777" in worker("body", path) else [writer]
        print(f"{name} is stale after: {', '.join(stale) or 'none'} (of {', '.join(WRITERS)})")
    workers["distrib"]("warm")
    db.run("UPDATE tracking_maker SET name = 'Renamed' WHERE id = 1"), db.settle()
    print(f"renaming a maker loses {workers['distrib']('count_misses')} of {len(EVERY_PATH)} pages")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tracking.pages", description=__doc__
    )
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    enter_loopback_namespace()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        db = stack.enter_context(WatchedDatabase(stack.enter_context(Postgres()), folder))
        settings = cases(stack.enter_context(Redis()).url, db.memory)
        workers = {name: start_worker(stack, db.url, it) for name, it in settings.items()}
        workers["no cache"]("site", "create")
        db.watch("tracking_*")
        for it in workers.values():
            it("warm")
        report_times(workers, rounds)
        report_staleness(workers, db)


if __name__ == "__main__":
    main()
