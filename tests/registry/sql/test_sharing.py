"""Agents never take the server's last connections."""

import os
from contextlib import ExitStack, closing, suppress

import pytest

from distrib import RegisterError
from distrib.registry.sql.connections.address import Address
from distrib.registry.sql.connections.link import link_class
from support.cluster import Cluster, appends
from support.servers import MariaDB, Postgres
from support.servers.poolers import PgBouncer
from support.waiting import wait_for

FULL_SIZE = bool(os.environ.get("FULL_SIZE"))


def connect(url):
    address = Address(url)
    return closing(link_class(address)(address, 10))


def once_admitted(call):
    """Agents that poll connect briefly, and many at once may fill so small a server."""

    def attempt():
        with suppress(RegisterError):
            return call()

    return wait_for(attempt)


def listeners(nodes):
    def listens(node):
        changes = [it for it in node.events() if it["event"].startswith(("listening", "letting"))]
        return not changes or changes[-1]["event"] == "listening"

    return sum(map(listens, nodes))


@pytest.mark.parametrize("server_class", [Postgres, MariaDB])
def test_more_agents_than_connections_all_get_commands_and_leave_room(server_class, tmp_path):
    agents, room, limit = (150, 15, {}) if FULL_SIZE else (22, 4, {"max_connections": 20})
    with server_class(**limit) as server, Cluster(tmp_path, server.create_database()) as cluster:
        nodes = cluster.nodes(agents, {"note": appends()}, instance={"heartbeat": 5, "poll": 1})
        assert listeners(nodes) < agents
        with ExitStack() as application:
            for _ in range(room):
                application.enter_context(once_admitted(lambda: connect(cluster.url)))
            once_admitted(cluster.fleet.nodes)
            assert cluster.fleet.broadcast("note").wait(60).ok
        assert [node.lines() for node in nodes] == [["ran"]] * agents


def test_agents_make_way_for_an_application_and_come_back(tmp_path):
    with Postgres(max_connections=23) as server, Cluster(tmp_path, server.create_database()) as it:
        nodes = it.nodes(2)
        assert listeners(nodes) == 2
        with ExitStack() as application:
            for _ in range(12):
                application.enter_context(connect(it.url))
            wait_for(lambda: listeners(nodes) == 0)
            assert it.fleet.broadcast("ping").wait(30).ok
        wait_for(lambda: listeners(nodes) == 2)


def test_an_idle_agent_holds_none_of_a_poolers_connections(postgresql_url, tmp_path):
    with (
        PgBouncer(postgresql_url, max_client_conn=4) as pooler,
        Cluster(tmp_path, pooler.url) as cluster,
    ):
        cluster.nodes(6, instance={"heartbeat": 5, "poll": 0.5})
        wait_for(lambda: cluster.cli("broadcast", "clearCache").returncode == 0)


def test_a_direct_wakeup_url_that_is_away_leaves_polling(postgres_cluster, proxy):
    direct = proxy.url_for(postgres_cluster.url)
    node = postgres_cluster.node(register={"wakeup": direct})
    assert node.events("ready")[0]["wakeups"]
    proxy.refuse()
    proxy.cut()
    wait_for(lambda: listeners([node]) == 0)
    assert postgres_cluster.fleet.broadcast("clearCache").wait(30).ok
