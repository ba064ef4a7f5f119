"""The servers, proxies, agents and senders of one run."""

import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from chaos import sabotage, workload
from support.brokers import RabbitMQ
from support.cluster import Cluster
from support.configs import write_toml
from support.processes import Child, environment
from support.proxy import Proxy
from support.servers import MariaDB, Postgres

#: By variant: the servers that it starts, and crashes. On stock settings they flush each commit.
VARIANTS = {
    "sqlite": {},
    "postgresql": {"database": Postgres},
    "mysql": {"database": MariaDB},
    "rabbitmq": {"database": Postgres, "broker": RabbitMQ},
}
_PROXIES = 4


class Size(NamedTuple):
    agents: int = 20
    senders: int = 4
    #: The least numbers of node-commands and of faults.
    commands: int = 50_000
    faults: int = 300
    longest_fault: float = 6


class World(ExitStack):
    def __init__(self, folder, variant, seed, size, bugs):
        super().__init__()
        self.folder, self.size, self.file = folder, size, folder / "distrib.db"
        self._variant, self._seed, self._bugs = variant, seed, bugs
        self.senders = {}

    def build(self):
        kinds = VARIANTS[self._variant]
        self.servers = {name: self.enter_context(kind()) for name, kind in kinds.items()}
        database = self.servers.get("database")
        url = database.create_database() if database else f"sqlite:///{self.file}"
        self.proxies = [self.enter_context(Proxy()) for _ in range(_PROXIES if database else 0)]
        self.cluster = self.enter_context(Cluster(self.folder, url))
        self.nodes = self.cluster.members
        for _ in range(self.size.agents):
            self.start(self.add_node())
        for node in self.nodes:
            node.wait_until_ready(timeout=120)
        for number in range(self.size.senders):
            self.start_sender(f"s{number}")

    def _register(self, number):
        """The [register] section of an agent or a sender."""
        url, proxies = self.cluster.url, self.proxies
        section = {"url": proxies[number % len(proxies)].url_for(url) if proxies else url}
        if broker := self.servers.get("broker"):
            section["wakeup"] = broker.url
        return section

    def add_node(self):
        number = len(self.nodes)
        node = self.cluster.node(
            f"web-{number}",
            workload.handlers(),
            start=False,
            register=self._register(number),
            instance={"queues": [workload.QUEUE], "concurrency": 2, "poll": 0.5},
        )
        (node.folder / workload.RUNS).touch()
        node.fill_cache()
        return node

    def start(self, node):
        node.start(wait=False, prefix=sabotage.prefix(self._bugs))

    def starting(self, node):
        """Starts it, and yields pauses until it is ready, so that other faults can go on."""
        before, deadline = node.log.count('"ready"'), time.monotonic() + 120
        self.start(node)
        while node.log.count('"ready"') == before:
            is_coming = node.process.poll() is None and time.monotonic() < deadline
            assert is_coming, f"{node.id} did not come up:\n{node.log[-2000:]}"
            yield 0.2

    def diary(self, name):
        (path := self.folder / f"{name}.diary").touch()
        return path

    def start_sender(self, name):
        config = self.folder / f"{name}.toml"
        security = {"signing_key": self.cluster.signing_key}
        write_toml(config, {"register": self._register(int(name[1:])), "security": security})
        argv = [sys.executable, "-m", "chaos.sender", config, self.diary(name)]
        env = environment({"PYTHONPATH": Path(__file__).parents[1]})
        self.senders[name] = sender = Child([*argv, self._seed, self._bugs], env=env)
        self.callback(sender.destroy)
