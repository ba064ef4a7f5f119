"""A Django project on two nodes: one under gunicorn, and one under uvicorn."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
import sqlalchemy as sa

from support.cluster import Cluster
from support.nodes import catch_up, succeed
from support.purges import engine_for
from support.servers.ports import HOST
from support.servers.web import start_web_server
from support.waiting import wait_for

PAGE = "/p/%C3%A9?colour=red"
SERVERS = {
    "gunicorn": "project:wsgi --preload --no-control-socket --workers 2 --threads 2 --bind fd://{fd}",
    "uvicorn": "project:asgi --workers 2 --lifespan off --fd {fd}",
}


class Site:
    def __init__(self, cluster, server, redis, cleanup):
        self.node = node = cluster.node(server, start=False, instance={"heartbeat": 5})
        node.configure(handlers={"clearCache": {"memory": node.folder / "memory"}})
        url = sa.make_url(cluster.url)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.database}
        database |= {"HOST": url.host, "PORT": url.port}
        database |= {"USER": url.username, "PASSWORD": url.password}
        env = {"SHOP_DATABASE": json.dumps(database), "DISTRIB_MEMORY": node.folder / "memory"}
        env |= {"PYTHONPATH": Path(__file__).parent, "SHOP_REDIS": redis.url}
        self.port = start_web_server(server, SERVERS[server], node.folder, env, cleanup)
        node.start(wait=False)

    def get(self, path):
        with closing(HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request("GET", path)
            return json.loads(connection.getresponse().read())

    def change(self, how, price):
        self.get(f"/change/{how}/{price}")
        self.settle()

    def settle(self):
        """Waits for the table's purges to reach every node, so that none hits a later step."""
        fleet = self.node.cluster.fleet
        wait_for(lambda: not fleet.store.purges.pending().taken.ids)
        succeed(fleet.purge(tags="unused", to="*"))

    def cached(self, path, price):
        """Waits until both processes serve this price from their caches. Returns their answers."""
        last, hits = {}, {}

        def ask():
            with ThreadPoolExecutor(4) as threads:  # a busy process leaves some to the other
                for answer in threads.map(self.get, [path] * 4):
                    if answer["price"] == price and answer == last.get(answer["pid"]):
                        hits[answer["pid"]] = answer
                    last[answer["pid"]] = answer
            return len(hits) == 2

        wait_for(ask, what=f"{self.node.id} to cache {price} at {path}")
        return hits


@pytest.fixture(scope="module")
def sites(postgres, shared_redis, tmp_path_factory):
    with ExitStack() as cleanup:
        cleanup.callback(postgres.drop_database, url := postgres.create_database())
        cluster = cleanup.enter_context(Cluster(tmp_path_factory.mktemp("django"), url))
        with engine_for(url) as engine, engine.begin() as connection:
            connection.exec_driver_sql("CREATE TABLE product AS SELECT 0 AS price")
        sites = [Site(cluster, it, shared_redis, cleanup) for it in SERVERS]
        for site in sites:
            catch_up(site.node)
        yield sites


def cached(sites, path, price):
    return [it.cached(path, price) for it in sites]


def test_each_way_to_change_a_value_reaches_every_process_of_every_node(sites):
    sites[0].change("clear", 1)
    cached(sites, "/price", 1)
    for price, how in enumerate(["tag", "delete", "clear"], start=2):
        sites[price % 2].change(how, price)
        cached(sites, "/price", price)


def test_throttles_and_sessions_count_across_nodes(sites):
    session, _ = sites[0].get("/cart")["price"]
    for count, site in enumerate(sites * 5, start=1):
        assert site.get("/throttled")["price"] == [count, count]
        assert site.get(f"/cart?session={session}")["price"] == [session, count + 1]


@pytest.mark.parametrize("writer", [0, 1], ids=SERVERS)
def test_a_change_in_an_async_view_reaches_the_copies_on_the_other_node(sites, writer):
    for query, value in ("set=a", "a"), ("set=b", "b"), ("delete", None), ("add=c", "c"):
        assert sites[writer].get(f"/flag?{query}")["price"] == value
        assert [sites[1 - writer].get("/flag")["price"] for _ in range(4)] == [value] * 4


def test_a_cached_page_is_purged_by_its_url_and_its_tags_and_not_by_a_rollback(sites):
    sites[0].change("clear", 10)
    cached(sites, PAGE, 10)
    sites[1].change("tag", 11)
    cached(sites, PAGE, 11)
    others = cached(sites, "/price", 11)
    sites[0].get("/change/tag/99?rollback")  # it purges that one process
    sites[0].change("url", 12)
    cached(sites, PAGE, 12)
    assert sites[1].cached("/price", 11) == others[1]


def test_a_page_and_a_value_inherit_the_tags_of_what_they_read(sites):
    for price in 15, 16:
        sites[0].change("tag", price)
        cached(sites, "/nested", price)


@pytest.mark.parametrize("server", [0, 1], ids=SERVERS)
@pytest.mark.parametrize("url", ["/async", "/shop/async"], ids=["path", "public path"])
def test_an_async_view_is_cached_and_purged(sites, server, url):
    site = sites[server]
    before = site.cached("/async", None)
    succeed(site.node.cluster.fleet.purge(urls=url, to="*"))
    assert site.get("/async") not in before.values()


@pytest.mark.parametrize("server", [0, 1], ids=SERVERS)
def test_a_value_that_was_read_before_a_purge_is_not_kept(sites, server):
    site, folder = sites[server], sites[server].node.folder
    site.change("clear", 20)
    site.cached("/price", 20)
    with ThreadPoolExecutor(1) as thread:
        racing = thread.submit(site.get, "/race")
        try:
            wait_for((folder / "stalled").exists)
            succeed(site.node.cluster.fleet.purge(tags="product"))
            site.settle()  # soon after another purge, it goes through the table as well
        finally:
            (folder / "go").touch()
        assert racing.result()["price"] is None
    assert site.get("/race")["price"] == 20


@pytest.mark.parametrize("writer", [0, 1], ids=SERVERS)
def test_a_request_reads_its_own_write_on_the_other_node(sites, writer):
    reader = sites[1 - writer]
    for price in range(100, 100 + int(os.environ.get("TEST_OWN_WRITES", 20))):
        assert all(reader.get("/price") for _ in range(3))
        sites[writer].get(f"/change/tag/{price}")
        assert [reader.get("/price")["price"] for _ in range(2)] == [price] * 2


@pytest.mark.parametrize("writer", [0, 1], ids=SERVERS)
def test_a_request_is_answered_though_a_live_node_is_stalled(sites, writer):
    (stalled := sites[1 - writer].node).freeze()
    try:
        assert sites[writer].get("/change/tag/7")["price"] == 7
        assert {it.state for it in stalled.cluster.fleet.nodes()} == {"live"}
    finally:
        stalled.signal(signal.SIGCONT)
