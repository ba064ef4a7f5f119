import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from distrib.config import Config
from distrib.connector.settings import read_settings
from distrib.connector.tokens import hash_of
from support.cluster import gated
from support.waiting import wait_for

EXAMPLE = Path(__file__).parents[2] / "config/examples/connector.toml"
ENDLESS = {"poll_limit": 0, "time_limit": 0}


def test_a_crowd_of_waiting_clients_starves_nobody(postgres_cluster, serve):
    node = postgres_cluster.node(handlers={"slow": gated()})
    connector = serve(postgres_cluster)
    slow = connector.ask("ci", "/v1/broadcasts", {"command": "slow", "wait": 0})
    watchers = [connector.begin("ci", f"{slow.headers['Location']}?wait=60") for _ in range(200)]
    readers = [
        connector.begin("app", "/v1/read", {"topic": f"/app/{n}/", **ENDLESS}) for n in range(200)
    ]
    connector.wait_for_waiting(400)
    assert connector.ask(None, "/healthz").status == 200
    assert connector.ask("ci", "/v1/broadcasts", {"command": "ping"}).status == 200
    assert connector.ask("app", "/v1/send", {"topic": "/app/0/", "message": "m"}).status == 200
    assert connector.finish(readers.pop(0)).data == ["m"]
    port = int(connector.address.rpartition(":")[2])
    sockets = psutil.Process(connector.process.pid).net_connections("tcp")
    assert 1 <= sum(it.laddr.port != port for it in sockets) <= 4
    node.open_gate()
    assert {connector.finish(it).status for it in watchers} == {200}
    connector.process.terminate()
    assert [connector.finish(it).data for it in readers] == [[]] * 199
    assert connector.process.wait(30) == 0


def test_a_header_that_never_ends_is_cut_off_and_a_wait_is_not(connector):
    waiting = connector.begin("app", "/v1/read", {"topic": "/app/late/", **ENDLESS})
    connector.wait_for_waiting(1)
    host, port = connector.address.split(":")
    half = b"GET /healthz HTTP/1.1\r\nHost: a\r\n"
    clients = [socket.create_connection((host, port), timeout=30) for _ in range(3)]
    clients[1].sendall(half)
    clients[2].sendall(half + b"\r\n")
    assert b" 200 " in clients[2].recv(4096)
    clients[2].sendall(half)
    for client in clients:
        with client, client.makefile("rb") as stream:
            assert stream.read() in (b"", b'{"ok":true}')
    connector.ask("app", "/v1/send", {"topic": "/app/late/", "message": "m"})
    assert connector.finish(waiting).data == ["m"]


def test_large_answers_take_bounded_memory(sqlite_cluster, serve):
    sqlite_cluster.node(handlers={"slow": {"run": ["echo", "done"]}})
    connector = serve(sqlite_cluster)
    for _ in range(15):
        connector.ask("app", "/v1/send", {"topic": "/app/", "message": "x" * 1_000_000})
    look = {"topic": "/app/", "remove_read": False}
    assert len(connector.ask("app", "/v1/read", look).data) == 10

    stalled = [connector.begin("app", "/v1/read", look) for _ in range(40)]
    assert [it.getresponse().status for it in stalled].count(200) < 20
    assert connector.ask("app", "/v1/read", {"topic": "/app/"}).status == 503
    report = connector.ask("ci", "/v1/broadcasts", {"command": "slow"})
    assert (report.status, report.data["results"][0]["truncated"]) == (200, True)
    for connection in stalled:
        connection.close()
    wait_for(lambda: connector.ask("ci", "/v1/nodes").status == 200)
    assert [len(connector.ask("app", "/v1/read", {"topic": "/app/"}).data) for _ in "ab"] == [10, 5]


def test_a_unix_socket_and_the_cap_on_waits(sqlite_cluster, serve):
    first = serve(sqlite_cluster, listen="unix:s")
    second = sqlite_cluster.cli("serve", "-c", str(first.config))
    assert (second.returncode, "in use" in second.stderr) == (2, True)
    first.process.kill()
    first.process.wait()
    connector = serve(sqlite_cluster, listen="unix:s", max_wait="50ms")
    assert connector.ask("app", "/v1/read", {"topic": "/app/", **ENDLESS}).data == []


def test_agents_that_all_fell_silent_get_time_to_return(sqlite_cluster, serve):
    node = sqlite_cluster.node()
    connector = serve(sqlite_cluster)
    node.freeze()
    wait_for(lambda: connector.ask("ci", "/v1/nodes").data[0]["state"] == "late")
    waiting = connector.begin("ci", "/v1/broadcasts", {"command": "ping"})
    connector.wait_for_waiting(1)
    node.signal(signal.SIGCONT)
    assert connector.finish(waiting).status == 200


def test_a_retained_command_that_failed_everywhere_is_taken_back(connector):
    def retain(args):
        body = {"command": "ping", "args": args, "retain": True}
        return connector.ask("ci", "/v1/broadcasts", body)

    good, bad = retain({}), retain({"unknown": "argument"})
    assert (good.status, bad.status) == (200, 424)
    retained = connector.cluster.fleet.store.retained.all()
    assert [it.command.id for it in retained] == [good.data["id"]]


def test_a_client_that_waits_at_shutdown_gets_the_latest_report(sqlite_cluster, serve):
    node = sqlite_cluster.node(handlers={"slow": gated()})
    connector = serve(sqlite_cluster)
    waiting = connector.begin("ci", "/v1/broadcasts", {"command": "slow"})
    node.wait_at_gate()
    connector.wait_for_waiting(1)
    connector.process.terminate()
    answer = connector.finish(waiting)
    assert (answer.status, answer.data["state"]) == (504, "pending")
    node.open_gate()


def test_a_register_that_is_away(sqlite_cluster, serve):
    connector = serve(sqlite_cluster, f"postgresql://u@/db?host={sqlite_cluster.folder}")
    assert connector.ask(None, "/healthz").status == 200
    nodes = connector.ask("ci", "/v1/nodes")
    assert (nodes.status, "postgres" in str(nodes.data)) == (503, False)
    sent = connector.ask("ci", "/v1/broadcasts", {"command": "ping"}, {"Idempotency-Key": "k"})
    assert (sent.status, sent.data["error"]["message"][-18:]) == (503, "Idempotency-Key: k")


def test_a_token_is_pasted_into_the_example(sqlite_cluster, tmp_path):
    config = tmp_path / "connector.toml"
    config.write_text(EXAMPLE.read_text())
    refused = sqlite_cluster.cli("serve", "-c", str(config))
    assert (refused.returncode, "distrib token" in refused.stderr) == (2, True)
    made = sqlite_cluster.cli("token", "a.b", "--handler", "ping", "--read", '🍺"', "--monitor")
    config.write_text(EXAMPLE.read_text() + made.stdout)
    secret, token = made.stderr.split()[-1], read_settings(Config(config)).tokens["a.b"]
    assert secret not in made.stdout
    assert (token.hash, token.handlers, token.read) == (hash_of(secret), ["ping"], ['/🍺"/'])


def test_without_the_extra():
    def run(argument):
        absent = "sys.modules.update(starlette=None, uvicorn=None, prometheus_client=None)"
        code = f"import sys; {absent}; from distrib.cli import main; main()"
        return subprocess.run(
            [sys.executable, "-c", code, argument], capture_output=True, text=True
        )

    assert "serve" in run("--help").stdout
    refused = run("serve")
    assert (refused.returncode, "[http]" in refused.stderr) == (2, True)
