"""The systems under test.

Each is a module here whose `running(folder, nodes)` is a context manager that starts the system
and gives a `RunningFleet`.
"""

import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from support.processes import Child, environment
from support.waiting import wait_for

BASELINE = "distrib-postgres"
DEFAULT = (BASELINE, "celery-redis", "salt", "serf")
ALL = (*DEFAULT, "distrib-sqlite")
PROGRAMS = Path(sys.executable).parent
# Code that runs inside the peers. It is no package, so that they load nothing of the harness.
PEERS = Path(__file__).parents[1] / "peers"
TIMEOUT = 120


class RunningFleet(NamedTuple):
    caches: dict[str, Path]
    """Each node's cache, by the node's name. It lies in a folder that is the node's own."""

    pids: list[int]

    forms: dict[str, dict]
    """For each thing that the system can do, its ways of doing it, by name ("" if just one).

    - ping, true, call, clearCache, cli: `action()` names the nodes that answered with success.
    - clearOne: the same for `action(node)`.
    - burst: `action(count)` gives such a list for each command that asked for answers.
    - help: the CLI's argv.
    """


def load(name):
    """Imported on demand, so that timing distrib alone needs no peer installed."""
    return import_module(f"{__name__}.{name.replace('-', '_')}")


def output_of(argv, cwd=None, stderr=subprocess.PIPE):
    streams = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
    done = subprocess.run(argv, cwd=cwd, env=environment(), timeout=TIMEOUT, **streams)
    if done.returncode:
        raise RuntimeError(f"{argv[0]} exited with {done.returncode}: {done.stderr or done.stdout}")
    return done.stdout


def make_caches(folder, nodes, suffix=""):
    names = [f"web-{number}{suffix}" for number in range(1, nodes + 1)]
    caches = {name: folder / name / "cache" for name in names}
    for cache in caches.values():
        cache.mkdir(parents=True)
    return caches


def start_daemon(cleanup, argv, home, env=None):
    log = home / "output.log"
    with log.open("wb") as output:
        daemon = Child(argv, cwd=home, env=environment(env), stdout=output, stderr=output)
    cleanup.callback(daemon.destroy)
    daemon.log = log
    return daemon


def wait_until_up(daemons, condition, what):
    def is_up():
        for daemon in daemons:
            assert daemon.poll() is None, daemon.log.read_text()
        return condition()

    wait_for(is_up, TIMEOUT + 4 * len(daemons), what)
