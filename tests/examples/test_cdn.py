"""The programs for Cloudflare and Fastly, against a stand-in that records their requests."""

import json
import queue
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from examples.manual import DOCS, configs_in
from support.configs import EXAMPLES
from support.nodes import QUICK, catch_up, problems
from support.waiting import wait_for

WHOLE = [{"purge_everything": True}]
HOSTS = "shop.example", "www.shop.example"


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_known = (
            self.headers["Authorization"] == "Bearer s3" or self.headers["Fastly-Key"] == "s3"
        )
        status, success = self.server.answers.pop(0) if self.server.answers else (200, True)
        if is_known and status == 200 and success:
            self.server.accepted.put((self.path, body))
        self.send_response(status if is_known else 401)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps({"success": success, "errors": ["why"]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def cdn(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.answers, server.accepted, server.token = [], queue.Queue(), tmp_path / "token"
        server.token.write_text("s3\n")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def hook(name, cdn):
    """The manual's section, with the stand-in's address."""
    sections = (tomllib.loads(it)["purges"]["after"] for it in configs_in(DOCS / "how-to/cdn.md"))
    after = next(it for it in sections if name in it["run"][1])
    after["run"] = [sys.executable, "-I", str(EXAMPLES / f"{name}.py")]
    after["env"] |= {"API": f"http://127.0.0.1:{cdn.server_port}", "TOKEN_FILE": str(cdn.token)}
    return after


def start(name, cdn, tags=(), urls=()):
    after, pipe = hook(name, cdn), subprocess.PIPE
    process = subprocess.Popen(after["run"], env=after["env"], stdin=pipe, stderr=pipe, text=True)
    with process.stdin:
        json.dump({"tags": tags, "urls": urls, "everything": not (tags or urls)}, process.stdin)
    return process


def numbered(start, end):
    return [f"t{n:04}" for n in range(start, end)]


ON_THREE_HOSTS = [f"{host}/{it}" for host in (*HOSTS, "z.example") for it in numbered(0, 11)]


def on_both(path):
    return [{"prefixes": [host + path for host in HOSTS]}]


@pytest.mark.parametrize(
    ("scope", "bodies"),
    [
        ({}, WHOLE),
        ({"tags": numbered(0, 101)}, [{"tags": numbered(0, 100)}, {"tags": ["t0100"]}]),
        ({"tags": numbered(0, 401)}, WHOLE),
        ({"tags": ["a b"]}, WHOLE),
        ({"urls": ["/p/42?a=1", "/p/42/"]}, on_both("/p/42")),
        ({"urls": ["/blog/*", "/blog/20*", "/blog/caf\u00e9/1"]}, on_both("/blog")),
        ({"urls": ["https://shop.*"]}, on_both("")),
        ({"urls": ["https://Shop.example:443/p", "http://[half/p", "http://:80/p"]}, on_both("/p")),
        (
            {"urls": [f"https://z.example/{it}" for it in numbered(0, 11)]},
            [
                {"prefixes": ON_THREE_HOSTS[:30]},
                {"prefixes": ON_THREE_HOSTS[30:]},
            ],
        ),
    ],
)
def test_cloudflare(cdn, scope, bodies):
    cdn.answers.append((429, False))
    with start("cloudflare", cdn, **scope) as process:
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert [*cdn.accepted.queue] == [("/zones/your-zone-id/purge_cache", it) for it in bodies]


def test_cloudflare_empties_the_zone_if_it_refuses_a_name(cdn):
    """The same request would fail for ever, and hold back all later purges."""
    cdn.answers.append((400, False))
    with start("cloudflare", cdn, tags=["a"], urls=["https://elsewhere.example/p"]) as process:
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert [body for _, body in cdn.accepted.queue] == WHOLE


@pytest.mark.parametrize("name", ["cloudflare", "fastly"])
def test_a_token_file_with_more_lines_is_refused_and_not_shown(cdn, name):
    cdn.token.write_text("s3cret\n# made in May\n")
    with start(name, cdn) as process:
        assert process.stderr.read() == f"{cdn.token} must hold only the token\n"
        assert process.wait() == 1


@pytest.mark.parametrize(
    ("scope", "batches"),
    [
        ({}, None),
        ({"tags": numbered(0, 257)}, [numbered(0, 256), ["t0256"]]),
        ({"tags": numbered(0, 1025)}, None),
        ({"tags": ["a"], "urls": ["https://shop.example/p/42?a=1"]}, [["/p/42", "a"]]),
        ({"tags": ["a,b", "c d"], "urls": ["http://[half/p"]}, [["/p", "a", "b", "c", "d"]]),
        ({"urls": ["/blog/*"]}, None),
        ({"urls": ["/caf\u00e9"]}, None),
    ],
)
def test_fastly(cdn, scope, batches):
    keyed = [("purge", {"surrogate_keys": it}) for it in batches or ()]
    with start("fastly", cdn, **scope) as process:
        for action, body in keyed or [("purge_all", {})]:
            assert cdn.accepted.get(timeout=30) == (f"/service/your-service-id/{action}", body)
        process.kill()  # it only waits now


@pytest.mark.parametrize(("name", "refusal"), [("cloudflare", (200, False)), ("fastly", (429, 0))])
def test_an_agent_tries_again_after_a_refusal(sqlite_cluster, cdn, name, refusal):
    node = catch_up(sqlite_cluster.node(purges={"after": hook(name, cdn)}, instance=QUICK))
    cdn.answers += [refusal] * 100
    sqlite_cluster.fleet.purge(tags=["product:42"])
    wait_for(lambda: any("purges.after" in it for it in problems(node)))
    cdn.answers.clear()
    assert [*cdn.accepted.get(timeout=30)[1].values()] == [["product:42"]]
