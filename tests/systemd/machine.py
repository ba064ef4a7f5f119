"""A container that runs systemd, with the package installed and a database outside it."""

import json
import subprocess
from contextlib import suppress
from urllib.parse import urlsplit

import psutil

from distrib import Fleet
from support.processes import Child
from support.waiting import wait_for

CONFIG = "/etc/distrib/distrib.toml"
DROP_INS = "/usr/share/distrib/drop-ins"
AGENT_DROP_INS = "/etc/systemd/system/distrib.service.d"
NGINX_DROP_INS = "/etc/systemd/system/nginx.service.d"
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "DEBIAN_FRONTEND": "noninteractive"}

_SETTINGS = """
[register]
url_file = "/etc/credstore/distrib.url"
[instance]
id = "node"
heartbeat = "500ms"
[security]
signing_key = "signing.key"
trusted_keys = ["signing.pub"]
"""


class Machine:
    def __init__(self, root, database, sockets):
        self.root = root
        self.database = database
        self._sockets = sockets
        self._container = self._init = None

    def boot(self):
        options = "--boot --private-network --register=no --keep-unit --console=passive --quiet"
        self._container = Child(
            ["systemd-nspawn", "-D", self.root, f"--bind={self._sockets}:/db", *options.split()],
            orphan_signal="TERM",
            env=ENVIRONMENT,
            stdout=subprocess.DEVNULL,
        )
        self._init = wait_for(self._find_init)
        wait_for(lambda: self.run("systemctl is-active dbus", check=False).returncode == 0)

    def _find_init(self):
        assert self._container.poll() is None, "systemd-nspawn exited"
        for child in psutil.Process(self._container.pid).children():
            with suppress(psutil.NoSuchProcess):
                if child.name() == "systemd":
                    return child.pid
        return None

    def power_off(self):
        if container := self._container:
            try:
                if self._init:
                    self.run("systemctl poweroff", check=False)  # it may not live to answer
                    container.wait(60)
            finally:
                self._container = self._init = None
                container.destroy()

    def run(self, script, check=True):
        """In the running machine, or else in its tree, as a tool that builds images would."""
        enter = ["nsenter", "-a", "-t", str(self._init)] if self._init else ["chroot", self.root]
        done = subprocess.run(
            [*enter, "sh", "-ec", script],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=ENVIRONMENT,
            timeout=120,
        )
        assert not (check and done.returncode), f"{script}\n{done.stdout}{done.stderr}"
        return done

    def path(self, name):
        return self.root / name.lstrip("/")

    def write(self, name, text, mode=0o644):
        self.run(f"mkdir -p $(dirname {name})")
        self.path(name).write_text(text)
        self.path(name).chmod(mode)

    def link(self, drop_in, folder):
        self.run(f"mkdir -p {folder}; ln -sf {DROP_INS}/{drop_in} {folder}/")

    def show(self, name, unit="distrib"):
        return self.run(f"systemctl show --value --property={name} {unit}").stdout.strip()

    def wait_for_status(self, text):
        wait_for(lambda: text in self.show("StatusText"), what=f"the status to say {text!r}")

    def journal(self, match):
        lines = self.run(f"journalctl --output=json {match}").stdout.splitlines()
        return [json.loads(line) for line in lines]

    def new_database(self):
        """Its URL from inside the machine."""
        self.url = self.database.create_database()
        outside = urlsplit(self.url)
        login = outside.netloc.partition("@")[0]
        return f"postgresql://{login}@{outside.path}?host=/db&port={outside.port}"

    def configure(self, handlers=""):
        """Joins a new fleet. Only root can read its URL."""
        self.write("/etc/credstore/distrib.url", self.new_database(), 0o600)
        self.write(CONFIG, _SETTINGS + handlers)
        self.run("cd /etc/distrib; distrib init")

    def start(self, handlers=""):
        self.configure(handlers)
        self.run("systemctl daemon-reload; systemctl start distrib")
        self.wait_for_status("live as node")

    def broadcast(self, words):
        """The one result, with the command's id."""
        done = self.run(f"distrib-broadcast --json --wait 60s {words}", check=False)
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        (result,) = report["results"]
        return result | {"id": report["id"]}

    def send(self, name):
        """The id of a command that is not waited for."""
        return json.loads(self.run(f"distrib broadcast --json --no-wait {name}").stdout)["id"]

    def node(self):
        """As the rest of the fleet sees it."""
        config = self._sockets / "observer.toml"
        config.write_text(f'register.url = "{self.url}"')
        with Fleet.from_config(config) as fleet:
            (node,) = fleet.nodes()
        return node

    def reset(self):
        self.run(f"""
            systemctl stop distrib nginx 'distrib-user-*' || true
            rm -rf {CONFIG} /etc/distrib/conf.d/* /var/lib/distrib/* /var/cache/nginx
            rm -rf /run/distrib /etc/nginx/conf.d/*
            rm -rf {AGENT_DROP_INS} {NGINX_DROP_INS} /etc/polkit-1/rules.d/*
            rm -rf /etc/systemd/system/distrib-user-*
            systemctl daemon-reload; systemctl reset-failed
        """)
