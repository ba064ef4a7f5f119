"""The agent as a container runs it, and the files in packaging/containers."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import kubernetes_validate
import psutil
import pytest
import yaml

from examples.conftest import request as fetch
from support.cluster import DISTRIB
from support.nodes import states
from support.processes import Child, environment
from support.servers import unavailable
from support.servers.ports import Port
from support.waiting import wait_for

FILES = Path(__file__).parents[2] / "packaging/containers"
UID = 54321
#: Only the two volumes can be written, and the user has no name and no home.
_ENTER = f"""
mount --bind "$0" "$0"
for it in / /tmp /dev/shm /run; do ! mountpoint -q $it || mount -o remount,bind,ro $it; done
mount -o remount,bind,rw "$0"
exec setpriv --reuid={UID} --regid={UID} --clear-groups "$@"
"""


class Container:
    """An agent that is PID 1, with nothing but an environment and a volume."""

    def __init__(self, volume, url, toml, name):
        toml = toml.replace("/run/distrib", str(volume)).replace("/var/cache", str(volume))
        self.env = {"PATH": os.environ["PATH"], "XDG_STATE_HOME": str(volume), "DISTRIB_URL": url}
        self.env |= {"DISTRIB_CONFIG_TOML": toml, "DISTRIB_INSTANCE": name}
        argv = [
            "unshare",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-ec",
            _ENTER,
            volume,
        ]
        self.volume, self.log = volume, volume / "log"
        with self.log.open("w") as log:
            self.process = Child([*argv, *DISTRIB, "agent"], env=self.env, cwd="/", stderr=log)
        self.init = wait_for(psutil.Process(self.process.pid).children)[0]

    def run(self, *words):
        enter = ["nsenter", "-t", str(self.init.pid), "--pid", "--mount", f"-S{UID}", f"-G{UID}"]
        return subprocess.run([*enter, *DISTRIB, *words], env=self.env, cwd="/").returncode


@pytest.fixture
def start(postgres_cluster, other_user):
    if subprocess.run(["unshare", "--pid", "--fork", "--mount-proc", "true"]).returncode:
        unavailable("this machine gives no PID namespace")
    started = []
    with tempfile.TemporaryDirectory(prefix="distrib-") as folder:
        os.chmod(folder, 0o755)

        def start(toml, name="web-1"):
            volume = Path(folder, name)
            for path in volume, volume / "pages":
                path.mkdir()
                path.chmod(0o777)
            started.append(container := Container(volume, postgres_cluster.url, toml, name))
            wait_for(lambda: states(postgres_cluster).get(name) == "live")
            assert container.run("ready", "--wait", "30") == 0
            return container

        yield start
        for container in started:
            container.process.destroy()


def test_as_pid_1_it_reaps_orphans_reloads_and_drains(start, postgres_cluster):
    container = start(f"""
        instance.ephemeral = true
        security.trusted_keys = ["{postgres_cluster.public_key.read_text().strip()}"]
        handlers.daemon.run = ["sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & ! touch /tmp/x"]
        handlers.slow.run = ["sh", "-c", "until [ -e /run/distrib/go ]; do sleep 0.02; done"]
    """)
    fleet = postgres_cluster.fleet
    report = fleet.broadcast("daemon").wait()
    assert "Read-only file system" in report.results["web-1"].output
    (orphan,) = wait_for(lambda: [it for it in container.init.children() if it.name() == "sleep"])
    orphan.kill()
    wait_for(lambda: not orphan.is_running())  # which a zombie is
    assert container.run("reload", "--pid", "1") == 0

    slow = fleet.broadcast("slow")
    wait_for(lambda: slow.report().results["web-1"].status == "running")
    os.killpg(os.getpgid(container.init.pid), signal.SIGTERM)  # the agent must get it only once
    wait_for(lambda: '"stopping"' in container.log.read_text())
    (container.volume / "go").touch()
    assert container.process.wait(30) == 0
    assert slow.report().ok
    assert states(postgres_cluster) == {"web-1": "left"}


def test_the_manifest_fits_its_schema_and_its_agent_purges(start, postgres_cluster):
    resources = list(yaml.safe_load_all((FILES / "kubernetes.yaml").read_text()))
    for resource in resources:
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    (sidecar,) = resources[1]["spec"]["template"]["spec"]["initContainers"]
    start(sidecar["env"][1]["value"])
    assert postgres_cluster.fleet.purge(urls=["/p/42"], where="app=shop").wait().ok


def test_the_compose_files_replicas_serve_each_others_changes(start, postgres_cluster):
    services = yaml.safe_load((FILES / "compose.yaml").read_text())["services"]
    toml = services["agent-1"]["environment"]["DISTRIB_CONFIG_TOML"]
    toml = toml.replace("memory = true", 'memory = "/run/distrib/memory"')
    with ExitStack() as stack:
        ports = [stack.enter_context(Port()).number for _ in range(2)]
        for port in ports:
            container = start(toml, f"web-{port}")
            env = container.env | {"PORT": port, "DISTRIB_MEMORY": container.volume / "memory"}
            stack.callback(Child([sys.executable, FILES / "shop.py"], env=environment(env)).destroy)

        def page(port):
            with suppress(ConnectionError):
                return fetch(port, "/")[1]
            return ""

        for port in ports:
            wait_for(lambda port=port: page(port).startswith("10 ") and "(0 hits" not in page(port))
        fetch(ports[0], "/12", "POST")
        wait_for(lambda: page(ports[1]).startswith("12 "))
