"""Real web servers around the files of config/examples, with only their paths and ports changed."""

import socket
import subprocess
import threading
from contextlib import ExitStack
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from distrib.config.settings import Table
from distrib.fleet.model.scopes import Scope
from distrib.handlers import HandlerTable, Host
from support.configs import EXAMPLES
from support.servers import Server, find_program, unavailable
from support.servers.ports import HOST, Port

SYSTEM_PYTHON = "/usr/bin/python3"


class WebServer(Server):
    """Set `argv` before starting it."""

    def _command(self):
        return self.argv

    def _ping(self):
        socket.create_connection((HOST, self.port)).close()


class Varnish(WebServer):
    def _ping(self):
        # It listens before it has compiled the VCL, and the answer waits for that.
        request(self.port, "/")


def request(port, path, method="GET", headers=None):
    connection = HTTPConnection(HOST, port, timeout=60)
    try:
        connection.request(method, path, headers=headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


class Site:
    """One node, whose origin server and PHP-FPM both serve the files in `root`."""

    request = staticmethod(request)

    def __init__(self, cluster, cleanup):
        self._cluster = cluster
        self._cleanup = cleanup
        self._has_nginx = False
        self._nginx_program = Path(find_program("nginx", "nginx-light"))
        self._nginx, self._fpm, self._varnish = WebServer(), WebServer(), Varnish()
        for server in (self._nginx, self._fpm, self._varnish):
            cleanup.callback(server.close)
        self.folder = self._nginx.folder
        self.root = self.folder / "public"
        self.root.mkdir()
        self.port, self.control_port = self._free_port(), self._free_port()
        self.origin_port, self.fpm_port = self._nginx.port, self._fpm.port
        self._places = {
            "listen 80;": f"listen {HOST}:{self.port};",
            "8000": self._nginx.port,
            "6091": self.control_port,
            "unix:/run/php/php-fpm.sock": f"{HOST}:{self._fpm.port}",
            "/var/cache/nginx": self.folder,
            "/run/php": self.folder,
            "/srv/shop/.venv/bin/python": SYSTEM_PYTHON,
            "/srv/shop": self.folder,
            "fastcgi_params": "/etc/nginx/fastcgi_params",
        }

    def _free_port(self):
        port = Port()
        self._cleanup.callback(port.release)
        return port.number

    def install(self, example, folder=None, text=None):
        # In two passes, since a new port or path may hold the digits of an old port.
        text = text or (EXAMPLES / example).read_text()
        for number, old in enumerate(self._places):
            text = text.replace(old, f"\0{number}\0")
        for number, new in enumerate(self._places.values()):
            text = text.replace(f"\0{number}\0", str(new))
        path = (folder or self.folder) / example
        path.write_text(text)
        return path

    def start_nginx(self, example=None, http=""):
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = self.folder / "main.conf"
        config.write_text(f"""
            daemon off; pid nginx.pid; events {{}}
            http {{
                access_log off; {http}
                {" ".join(f"{kind}_temp_path {kind}-temp;" for kind in kinds)}
                server {{
                    listen {HOST}:{self._nginx.port}; root {self.root}; open_file_cache off;
                }}
                {f"include {self.install(example)};" if example else ""}
            }}""")
        self._nginx.argv = [self._nginx_program, "-p", self.folder, "-c", config, "-e", "stderr"]
        self._nginx.start()
        self._has_nginx = True

    def uncached_php(self):
        """An nginx server that passes every request to FPM."""
        return f"""server {{
            listen {HOST}:{self.port};
            location / {{
                include /etc/nginx/fastcgi_params;
                fastcgi_param SCRIPT_FILENAME {self.root}$uri;
                fastcgi_pass {HOST}:{self._fpm.port};
            }}
        }}"""

    def start_fpm(self, *settings, pool=""):
        versions = sorted(Path("/usr/sbin").glob("php-fpm*"))
        program = find_program(versions[-1].name if versions else "php-fpm", "php-fpm")
        config = self._fpm.folder / "fpm.conf"
        config.write_text(
            f"error_log = {self._fpm.folder}/fpm.log\n[www]\nlisten = {HOST}:{self._fpm.port}\n"
            f"pm = static\npm.max_children = 2\n{pool}"
        )
        defines = [word for setting in settings for word in ("-d", setting)]
        self._fpm.argv = [program, "--nodaemonize", "--fpm-config", config, *defines]
        self._fpm.start()

    def start_varnish(self, vcl=None, origin=None):
        if origin:
            self._places["8000"] = origin.port
        varnish = self._varnish
        self.port = varnish.port
        varnish.argv = [
            *(find_program("varnishd", "varnish"), "-F", "-j", "none", "-T", "none"),
            *("-n", varnish.folder / "work", "-s", "malloc,8m", "-p", "default_ttl=3600"),
            *("-a", f"{HOST}:{self.port}", "-a", f"distrib={HOST}:{self.control_port}"),
            *("-f", self.install("varnish.vcl", text=vcl)),
        ]
        varnish.start()

    def start_agent(self, example, text=None):
        """Returns after the clear on joining, which a test must not take for its own."""
        node = self._cluster.node(handlers={"clearCache": None}, start=False)
        (node.folder / "conf.d").mkdir()
        self.install(example, node.folder / "conf.d", text)
        node.start()
        ready = self._cluster.cli("ready", "--wait", "40", "--config", node.config)
        assert ready.returncode == 0, ready.stdout + ready.stderr

    def page(self, name, **headers):
        status, body = request(self.port, f"/{name}", headers=headers)
        assert status == 200, body
        if self._has_nginx:
            # nginx stores a page just after sending it. Its one worker answers this after that.
            request(self.origin_port, "/")
        return body

    def broadcast(self, *words):
        return self._cluster.cli("broadcast", *words)

    def clear(self):
        done = self.broadcast("clearCache")
        assert done.returncode == 0, done.stdout + done.stderr

    def purge(self, **scope):
        report = self._cluster.fleet.purge(**scope).wait(30)
        assert report.ok, report


@pytest.fixture
def site(sqlite_cluster):
    with ExitStack() as cleanup:
        yield Site(sqlite_cluster, cleanup)


@pytest.fixture
def system_python():
    """Gives the interpreter that Debian's python3-NAME packages are for, if it has that one."""

    def having(name):
        program = find_program(SYSTEM_PYTHON, "python3")
        if subprocess.run([program, "-c", f"import {name}"], capture_output=True).returncode:
            unavailable(f"{name} is not installed (Debian: apt install python3-{name})")
        return program

    return having


class Origin:
    """A site whose pages say `version`. `headers` has the extra ones of a path."""

    def __init__(self):
        self.version, self.headers, self.before_answer = "old", {}, lambda: None
        self.status = 200
        origin = self

        class Pages(BaseHTTPRequestHandler):
            def do_GET(self):
                body = origin.version.encode()
                origin.before_answer()
                self.send_response(origin.status)
                for name, value in origin.headers.get(self.path, ()):
                    self.send_header(name, value.encode().decode("latin-1"))
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            do_DISTRIB = do_GET  # as a framework that answers any method

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer((HOST, 0), Pages)
        self.port = self.server.server_port


@pytest.fixture
def origin():
    origin = Origin()
    with origin.server:
        threading.Thread(target=origin.server.serve_forever, args=[0.01]).start()
        yield origin
        origin.server.shutdown()


@pytest.fixture
def handler(tmp_path):
    """Gives a started handler with these keys, without an agent."""
    host = Host(tmp_path, tmp_path / "state", "web-1", [], print)

    def start(**keys):
        handler = HandlerTable({"it": Table(keys, tmp_path)}, host)["it"]
        handler.start()
        return handler

    yield start
    host.close()


@pytest.fixture
def purge():
    """Runs a handler. With neither tags nor URLs that is a whole clear."""

    def purge(handler, tags=(), urls=()):
        return handler.invoke({}, "command-1", Scope(tuple(tags), tuple(urls))).run()

    return purge
