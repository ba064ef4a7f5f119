import http.client
import json
import socket
from typing import NamedTuple

import pytest

from distrib.connector.tokens import hash_of
from support.cluster import Cluster, gated
from support.configs import write_toml
from support.waiting import wait_for

#: Each token's secret is its name.
TOKENS = {
    "ci": {"handlers": ["ping", "clearCache", "slow", "broken", "deploy"]},
    "cms": {"handlers": ["ping"]},
    "app": {"read": ["/app/"], "write": ["/app/"]},
    "viewer": {"read": ["/app/"]},
    "root": {"read": ["/"], "write": ["/"], "registers": ["remotes", "other"]},
    "auditor": {"read": ["/distrib/instances/"], "write": ["/distrib/instances/"]},
    "monitor": {"monitor": True},
    "wall": {"audit": True},
}


class Answer(NamedTuple):
    status: int
    data: object
    headers: object


class Connector:
    def __init__(self, cluster, url=None, register=None, **settings):
        self.cluster = cluster
        self.config, log = cluster.folder / "connector.toml", cluster.folder / "connector.log"
        tokens = {name: {"hash": hash_of(name), **grants} for name, grants in TOKENS.items()}
        write_toml(
            self.config,
            {
                "register": register or {"url": url or cluster.url},
                "security": {"signing_key": cluster.signing_key},
                "connector": {"listen": "127.0.0.1:0", "tokens": tokens, **settings},
            },
        )
        with log.open("w") as file:
            self.process = cluster.spawn("serve", "-c", str(self.config), stderr=file)
        wait_for(lambda: "\n" in log.read_text())
        assert '"ready"' in log.read_text()
        self.address = json.loads(log.read_text().splitlines()[0])["listen"]

    def connect(self):
        if not self.address.startswith("unix:"):
            return http.client.HTTPConnection(self.address, timeout=30)
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(self.address.removeprefix("unix:"))
        return connection

    def begin(self, token, path, body=None, headers=()):
        """Send a request. What it returns can be given to `finish`, or closed."""
        connection = self.connect()
        headers = dict(headers) | ({"Authorization": f"Bearer {token}"} if token else {})
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def finish(self, connection):
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        is_json = response.headers["Content-Type"] == "application/json"
        return Answer(response.status, json.loads(text) if is_json else text, response.headers)

    def ask(self, *args, **options):
        return self.finish(self.begin(*args, **options))

    def metrics(self):
        lines = self.ask("monitor", "/metrics").data.splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}

    def wait_for_waiting(self, count):
        wait_for(lambda: self.metrics()["distrib_connector_waiting"] == count)


@pytest.fixture
def serve():
    return Connector


@pytest.fixture(scope="module")
def connector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("connector")
    with Cluster(folder, f"sqlite:///{folder}/distrib.db") as cluster:
        cluster.nodes(2, {"slow": gated(), "broken": {"run": ["false"]}})
        yield Connector(cluster)


@pytest.fixture(scope="module")
def browser():
    from connector.browser import chromium  # the test of the lowest versions has no Playwright

    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It fails on an error in the script, and on a breach of the content security policy."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda it: "Content Security" in it.text and errors.append(it.text))
        yield page
    assert errors == []
