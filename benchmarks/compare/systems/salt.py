"""A Salt master and its minions, which run jobs in threads.

It has no burst: at some 30 node-commands a second, that would take half an hour on 50 nodes.
"""

import getpass
import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks import ROOT
from benchmarks.compare.systems import (
    PEERS,
    TIMEOUT,
    RunningFleet,
    make_caches,
    output_of,
    start_daemon,
    wait_until_up,
)
from support.processes import Child
from support.servers import unavailable
from support.servers.ports import HOST, Port

_PROGRAMS = Path(os.environ.get("SALT_VENV", ROOT / ".venv-salt")).absolute() / "bin"


def start(cleanup, role, home, settings, *options):
    common = {"root_dir": str(home), "user": getpass.getuser(), "enable_fqdns_grains": False}
    (home / role).write_text(json.dumps(common | settings))  # JSON is YAML
    return start_daemon(cleanup, [_PROGRAMS / f"salt-{role}", "-c", home, *options], home)


def start_daemons(cleanup, home, caches):
    """The master, then the minions."""
    publish, returns = Port(), Port()
    cleanup.callback(publish.release)
    cleanup.callback(returns.release)
    master = {"interface": HOST, "publish_port": publish.number, "ret_port": returns.number}
    daemons = [start(cleanup, "master", home, master | {"auto_accept": True})]
    # A minion that comes before the master waits 10 s to try again.
    wait_until_up(daemons, lambda: any(home.glob("var/run/salt/master/workers*.ipc")), "the master")
    minion = {"master": HOST, "master_port": returns.number, "publish_port": publish.number}
    minion |= {"multiprocessing": False, "module_dirs": [str(PEERS / "salt_modules")]}
    for name, cache in caches.items():
        # Without the keepalive process, which would count in the minion's RSS.
        settings = minion | {"id": name}
        daemons.append(start(cleanup, "minion", cache.parent, settings, "--disable-keepalive"))
    return daemons


@contextmanager
def running(folder, nodes):
    if not (_PROGRAMS / "salt").exists():
        unavailable(f"Salt is not in {_PROGRAMS}: run make bench, or name its venv in SALT_VENV")
    caches = make_caches(folder, nodes)
    home = folder / "master"
    home.mkdir()
    with ExitStack() as cleanup:
        daemons = start_daemons(cleanup, home, caches)
        accepted = home / "etc/salt/pki/master/minions"
        wait_until_up(daemons, lambda: len(list(accepted.glob("*"))) == nodes, "the minions' keys")
        argv = [_PROGRAMS / "python", PEERS / "salt_caller.py", home / "master"]
        caller = Child(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        cleanup.callback(caller.destroy)

        def call(function, *args, success=True, timeout=TIMEOUT):
            request = {"fun": function, "arg": args, "timeout": timeout}
            print(json.dumps(request), file=caller.stdin, flush=True)
            answers = json.loads(caller.stdout.readline())
            # By identity: a silent minion's answer is False, which equals an exit code of 0.
            return [name for name, answer in answers.items() if answer is success]

        def cli():
            options = ["--config-dir", home, f"--timeout={TIMEOUT}", "--out=json", "--static"]
            answers = json.loads(output_of([_PROGRAMS / "salt", *options, "*", "test.ping"]))
            return [name for name, answer in answers.items() if answer is True]

        wait_until_up(daemons, lambda: len(call("test.ping", timeout=3)) == nodes, "the minions")
        forms = {
            "ping": {"": partial(call, "test.ping")},
            "true": {"": partial(call, "cmd.retcode", "/bin/true", success=0)},
            "clearCache": {"": partial(call, "bench.clear_cache")},
            "cli": {"": cli},
            "help": {"": [_PROGRAMS / "salt"]},
        }
        yield RunningFleet(caches, [minion.pid for minion in daemons[1:]], forms)
