"""The agent as one user and a unit as another. tests/systemd has the real units."""

import json
import os
import pwd
import shutil
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from handlers.caches import fill, tree
from support.waiting import wait_for

DROP_IN = Path(__file__).parents[3] / "packaging/drop-ins/www-data-cache.conf"
AGENT_UID = 4242
AGENT = """
import json, sys
from pathlib import Path
from distrib.handlers import HandlerTable, Host
from distrib.config.settings import Table
from distrib.fleet.model.scopes import Scope

here = Path.cwd()
host = Host(here, here / "state", "web-1", [], print)
handler = HandlerTable({"it": Table(json.loads(sys.argv[1]), here)}, host)["it"]
if sys.argv[2] == "check":
    print(*handler.check(), sep="\\n")
elif sys.argv[2] == "purges":
    handler.start()
    for tag in "ab":
        print(handler.invoke({}, "command-1", Scope(tags=(tag,))).run().output.strip())
else:
    outcome = handler.invoke({}, "command-1").run()
    print(outcome.status, outcome.output, outcome.error)
host.close()
"""


@pytest.fixture
def listener(public_folder, other_user):
    fill(public_folder, "theirs/a/page", "theirs/.gitkeep", "ours/page")
    for name, uid in (("theirs", other_user.pw_uid), ("ours", AGENT_UID)):
        for path in (public_folder / name, *(public_folder / name).rglob("*")):
            os.chown(path, uid, -1)
            path.chmod(0o700)
    address = public_folder / "sockets" / other_user.pw_name
    address.parent.mkdir()
    with socket.create_server(str(address), family=socket.AF_UNIX) as listener:
        os.chown(address, AGENT_UID, -1)
        listener.settimeout(30)
        yield listener


@pytest.fixture
def unit(listener, other_user):
    """Starts a process for each connection, as systemd does. Gives their environment."""
    env, started = {"DISTRIB_RUNS_PROGRAMS": "1"}, []
    argv = [sys.executable, "-I", "-m", "distrib.handlers.runtime.user_unit"]

    def accept():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as it:
                    started.append(
                        subprocess.Popen(argv, stdin=it, user=other_user.pw_uid, env=env, cwd="/")
                    )

    listener.settimeout(None)
    thread = threading.Thread(target=accept)
    thread.start()
    yield env
    listener.shutdown(socket.SHUT_RDWR)
    thread.join()
    assert [it.wait(30) for it in started] == [0] * len(started)


def start_agent(folder, task="run", **keys):
    argv = [sys.executable, "-c", AGENT, json.dumps(keys), task]
    env = {"DISTRIB_USER_SOCKETS": str(folder / "sockets"), "DISTRIB_URL": "secret"}
    return subprocess.Popen(
        argv, cwd=folder, env=env, user=AGENT_UID, stdout=subprocess.PIPE, text=True
    )


def test_the_drop_in_grants_no_capability():
    assert "Capabilit" not in DROP_IN.read_text()


def test_the_service_clears_what_the_agent_cannot(public_folder, other_user, listener):
    agent = start_agent(public_folder, clear=["theirs", "ours"], keep=[".gitkeep"])
    with listener.accept()[0] as connection:
        argv = [sys.executable, "-I", "-m", "distrib.handlers.runtime.user_unit"]
        subprocess.run(argv, stdin=connection, user=other_user.pw_uid, cwd="/", check=True)
    assert agent.communicate()[0] == "ok removed 2 entries None\n"
    assert (tree(public_folder / "theirs"), tree(public_folder / "ours")) == ([".gitkeep"], [])


def ask_service(request):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(json.dumps(request).encode() + b"\n")
        argv = [sys.executable, "-I", "-m", "distrib.handlers.runtime.user_unit"]
        with subprocess.Popen(argv, stdin=theirs, stderr=subprocess.DEVNULL):
            theirs.close()
            with ours, ours.makefile() as lines:
                return json.loads(lines.readline())


@pytest.mark.parametrize("verb", ["sweep", "set_aside", "clear"])
def test_the_service_takes_no_descriptor_and_touches_no_trash(tmp_path, verb):
    fill(tmp_path, ".distrib-trash-1/old", "page")
    request = {"folders": [str(tmp_path)], "keep": [], "missing_ok": False, "held": []}
    arguments = {
        "sweep": {"folder": str(tmp_path)},
        "set_aside": request | {"depot": None},
        "clear": request | {"check": False, "depot": [1, "/"]},
    }
    (problem,), *_ = ask_service({"verb": verb, **arguments[verb]})
    assert ("depot" if verb == "clear" else "does not serve") in problem
    assert tree(tmp_path) == [".distrib-trash-1", ".distrib-trash-1/old", "page"]


def test_a_service_that_dies_fails_the_run(public_folder, listener):
    agent = start_agent(public_folder, clear=["theirs", "ours"])
    listener.accept()[0].close()
    assert agent.communicate()[0].startswith("failed removed 1 entry cannot clear")


def test_a_service_that_hangs_meets_the_timeout(public_folder, listener):
    agent = start_agent(public_folder, clear=["theirs"], timeout=0.1)
    assert agent.communicate()[0].startswith("timeout")


def test_the_service_purges_an_nginx_cache_that_the_agent_cannot_enter(
    public_folder, other_user, listener
):
    page = public_folder / "theirs/a" / ("0" * 32)
    page.write_bytes(struct.pack("L", 5).ljust(336, b"\0") + b"\nKEY: /\n")
    os.chown(page, other_user.pw_uid, -1)
    agent = start_agent(public_folder, nginx="theirs", again_after=0)
    with listener.accept()[0] as connection:
        argv = [sys.executable, "-I", "-m", "distrib.handlers.runtime.user_unit"]
        subprocess.run(argv, stdin=connection, user=other_user.pw_uid, cwd="/", timeout=30)
    assert agent.communicate()[0] == "ok removed 1 response None\n"
    assert not page.exists()


def said(folder, task="run", **keys):
    return start_agent(folder, task, **keys).communicate()[0]


def test_one_sites_link_does_not_get_anothers_folder_cleared(public_folder, unit):
    site, sockets = pwd.getpwnam("daemon"), public_folder / "sockets"
    unit["DISTRIB_USER_SOCKETS"] = str(sockets)
    (sockets / site.pw_name).touch()
    (public_folder / "cache").symlink_to("theirs")
    os.lchown(public_folder / "cache", site.pw_uid, -1)

    assert "daemon can change the link" in said(public_folder, clear=["cache"])
    assert (public_folder / "theirs/a/page").exists()

    os.chown(public_folder, site.pw_uid, -1)  # now it is a deploy's user, who owns the tree
    assert said(public_folder, clear=["cache"]).startswith("ok removed 2 entries")


def test_a_program_runs_as_the_user_with_its_own_folder_and_variables(public_folder, unit):
    script = "echo $(id -nu) $(ls) $SITE $DISTRIB_URL > /dev/stderr; exit 3"
    keys = {"user": "nobody", "cwd": "theirs", "env": {"SITE": "shop"}}
    assert said(public_folder, run=["sh", "-c", script], **keys).split() == (
        ["failed", "nobody", "a", "shop", "exit", "code", "3"]
    )


def test_a_warm_worker_gets_each_scope(public_folder, unit):
    (public_folder / "app.py").write_text(
        "import json, os\n"
        "def purge():\n"
        "    tags = json.load(open(os.environ['DISTRIB_SCOPE']))['tags']\n"
        "    print(os.getuid(), os.getpid(), *tags)\n"
    )
    os.utime(public_folder / "app.py", (0, 0))
    first, second = said(public_folder, "purges", call="app:purge", user="nobody").splitlines()
    pid = first.split()[1]
    assert (first, second) == (f"65534 {pid} a", f"65534 {pid} b")


def test_a_timeout_sends_term_also_to_what_an_earlier_step_left(public_folder, unit):
    daemon = "(trap 'touch ended; exit' TERM; while :; do sleep 0.05; done) > /dev/null 2>&1 &"
    steps = [{"run": ["sh", "-c", it]} for it in (daemon, "exec sleep 600")]
    assert said(public_folder, steps=steps, user="nobody", cwd="theirs", timeout=3).startswith(
        "timeout"
    )
    assert (public_folder / "theirs/ended").exists()


def test_all_that_a_run_started_dies_with_the_agent(public_folder, unit):
    script = "trap '' TERM; setsid sleep 600 & echo $! $$ > new; mv new pids; wait"
    with start_agent(public_folder, run=["sh", "-c", script], user="nobody", cwd="theirs") as agent:
        wait_for((pids := public_folder / "theirs/pids").exists)
        agent.kill()
    wait_for(lambda: not any(psutil.pid_exists(int(it)) for it in pids.read_text().split()))


def test_a_unit_that_only_clears_runs_no_program(public_folder, unit):
    unit.clear()
    for task in "run", "check":
        assert "only clears" in said(public_folder, task, run=["touch", "theirs/x"], user="nobody")
    assert not (public_folder / "theirs/x").exists()


def test_checks_see_what_the_user_sees(public_folder, unit):
    steps = [
        {"run": ["./a/page"], "cwd": "theirs", "writes": ["theirs"]},
        {"run": ["./missing"], "writes": ["ours"]},
    ]
    closed, missing = said(public_folder, "check", steps=steps, user="nobody").splitlines()
    assert closed.startswith(f"step 2: as nobody, cannot write to {public_folder}/ours")
    assert missing.startswith("step 2: as nobody, ./missing is missing")


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        ("run", {"run": ["true"], "user": "daemon"}),
        ("check", {"run": ["true"], "user": "daemon"}),
        ("check", {"clear": ["theirs"]}),
    ],
)
def test_a_missing_unit_is_named_with_its_fix(public_folder, listener, task, keys):
    shutil.chown(public_folder / "theirs", "daemon")
    expected = "no unit for the user daemon: run `sudo distrib join`"
    assert expected in said(public_folder, task, **keys)
