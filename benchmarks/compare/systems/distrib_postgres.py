"""distrib on a PostgreSQL server with stock settings."""

from contextlib import contextmanager

from benchmarks.compare.systems.distrib_agents import agents
from support.servers import Postgres


@contextmanager
def running(folder, nodes):
    with Postgres() as server, agents(folder, nodes, server.create_database()) as fleet:
        yield fleet
