"""Installing, upgrading and purging the package."""

import json
import re
import time
import tomllib

import pytest

from distrib import __version__
from support.waiting import wait_for

from .machine import AGENT_DROP_INS, CONFIG, DROP_INS, NGINX_DROP_INS

CURRENT = "/usr/lib/distrib/current"
PYTHON = f"{CURRENT}/bin/python"
#: nginx-after-ready.conf, which packages before 0.2.0 had.
HOLD_NGINX_BACK = """
[Service]
ExecStartPre=+/usr/bin/distrib ready --wait 30s --config /etc/distrib/distrib.toml
Restart=on-failure
"""


@pytest.fixture
def reinstall(machine):
    yield
    machine.reset()
    status = machine.run("dpkg-query --show distrib-agent", check=False).stdout
    if status.split() != ["distrib-agent", __version__] or not machine.path(CURRENT).is_symlink():
        machine.run("dpkg --install /root/distrib.deb")


def test_nothing_starts_until_there_is_a_config(machine):
    machine.run("systemctl daemon-reload; systemctl start distrib")

    assert machine.show("UnitFileState") == "enabled"
    assert (machine.show("ActiveState"), machine.show("ConditionResult")) == ("inactive", "no")


def test_installing_on_a_running_machine_starts_nothing_either(machine):
    machine.run("dpkg --purge distrib-agent")

    machine.run("dpkg --install /root/distrib.deb")

    assert machine.show("UnitFileState") == "enabled"
    assert machine.run("systemctl list-units --no-legend 'distrib*'").stdout == ""
    assert not machine.path("/var/lib/distrib").exists()


def test_it_holds_every_extra_unit_and_example(machine, pytestconfig):
    checkout = pytestconfig.rootpath
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    names = [
        re.match(r"[\w.-]+", line)[0] for key in extras.keys() - {"dev"} for line in extras[key]
    ]

    for name in names:
        machine.run(f"{PYTHON} -c 'from importlib.metadata import version; version(\"{name}\")'")
    for unit in checkout.glob("packaging/*.service"):
        assert machine.show("LoadState", unit.name.replace("@", "@1")) == "loaded"
    examples = {it.name for it in checkout.glob("config/examples/*")}
    assert set(machine.run("ls /usr/share/distrib/examples").stdout.split()) == examples
    plugin = machine.run("cat /usr/share/distrib/wordpress/distrib.php").stdout
    assert plugin == (checkout / "packaging/wordpress/distrib.php").read_text()
    assert machine.run("dpkg-deb --field /root/distrib.deb Version").stdout.strip() == __version__


def test_it_brings_its_drivers_to_a_machine_without_pip_or_a_compiler(machine):
    assert machine.run("command -v pip || command -v cc", check=False).returncode

    machine.run(f"{PYTHON} -c 'import psycopg, pymysql, cryptography, systemd.journal'")


def offer_upgrade(machine, change):
    """Puts version 99 into apt's sources. The script `change` runs in its files first."""
    machine.run(f"""
        rm -rf /srv/apt; mkdir -p /srv/apt; cd /srv/apt
        dpkg-deb --raw-extract /root/distrib.deb new
        sed -i 's/^Version: .*/Version: 99/' new/DEBIAN/control
        (cd new; {change})
        dpkg-deb -Znone --build new new.deb
        {{
            dpkg-deb --field new.deb
            echo "Filename: ./new.deb"
            echo "Size: $(stat -c %s new.deb)"
            echo "SHA256: $(sha256sum new.deb | cut -d ' ' -f 1)"
        }} > Packages
        echo 'deb [trusted=yes] file:/srv/apt ./' > /etc/apt/sources.list
        rm -f /var/lib/apt/lists/*Packages*
    """)
    machine.link("upgrade.rules", "/etc/polkit-1/rules.d")
    machine.link("upgrade.toml", "/etc/distrib/conf.d")
    machine.run("systemctl restart polkit")


@pytest.mark.usefixtures("reinstall")
def test_handlers_end_on_the_old_files_and_the_new_agent_answers_an_upgrade(machine):
    module = "usr/lib/distrib/packaged/lib/*/site-packages/distrib/__init__.py"
    offer_upgrade(machine, f"sed -i 's/^__version__ = .*/__version__ = \"99\"/' {module}")
    # This one outlasts the upgrade, and then loads distrib from the disk.
    machine.write(
        "/etc/distrib/probe.py", "def version():\n import distrib\n return distrib.__version__"
    )
    machine.start("""
        [handlers.linger]
        lane = "other"
        steps = [
            { run = ["sh", "-c", "until [ -e /run/upgraded ]; do sleep 0.1; done"] },
            { call = "probe:version" },
        ]
    """)
    lingering = machine.send("linger")
    machine.wait_for_status("running linger")
    apt_runs = f"--since=@{time.time():.6f} UNIT=distrib-upgrade.service JOB_RESULT=done"

    upgrade = machine.send("upgrade")

    wait_for(lambda: machine.journal(apt_runs), timeout=120)
    assert "99" in machine.run("distrib --version").stdout
    assert machine.node().version == __version__
    assert machine.run(f"distrib status {upgrade}", check=False).returncode == 3
    machine.run("touch /run/upgraded")
    report = json.loads(machine.run(f"distrib status --json --wait 60s {lingering}").stdout)
    assert __version__ in report["results"][0]["output"]

    machine.run(f"distrib status --wait 60s {upgrade}")
    assert machine.node().version == "99"
    machine.run("distrib ready --wait 30s")
    assert len(machine.journal(apt_runs)) == 1

    assert machine.broadcast("upgrade")["status"] == "ok"  # with nothing to upgrade
    assert machine.show("NRestarts") == "1"

    machine.run("systemctl stop distrib; dpkg --install /root/distrib.deb")
    assert len(list(machine.path("/usr/lib/distrib").glob("release.*"))) == 1
    assert machine.show("ActiveState") == "inactive"


@pytest.mark.usefixtures("reinstall")
def test_a_broken_package_stops_at_the_canary_and_a_good_one_mends_it(machine):
    machine.write("/root/old.conf", HOLD_NGINX_BACK)
    offer_upgrade(
        machine,
        f"""
        sed -i '1a [ "$1" != agent ] || exit 2' usr/bin/distrib
        cp /root/old.conf .{DROP_INS}/nginx-after-ready.conf
    """,
    )
    machine.start()
    other = machine.path(CONFIG).read_text().replace('"node"', '"other"\nstate_dir = "/run/other"')
    machine.write("/etc/distrib/other/distrib.toml", other + '[handlers.upgrade]\nrun = ["true"]')
    machine.run("""
        cd /etc/distrib/other; cp ../signing.pub .
        systemd-run --unit=other -p PartOf=distrib.service distrib agent -c $PWD/distrib.toml
        distrib ready --wait 30s -c distrib.toml
    """)

    done = machine.run("distrib broadcast upgrade --canary 1 --json", check=False)

    report = json.loads(done.stdout)
    canary, second = (it["status"] for it in report["results"])
    assert (done.returncode, report["rollout"]["state"]) == (1, "stopped")
    assert (canary != "ok", second) == (True, "skipped")
    wait_for(lambda: machine.show("ActiveState") == "failed")

    # The next package lacks this drop-in, and must not leave nginx waiting.
    machine.link("nginx-after-ready.conf", NGINX_DROP_INS)
    machine.run("systemctl daemon-reload; systemctl start --no-block nginx")
    wait_for(lambda: machine.show("SubState", "nginx") == "start-pre")

    assert "nginx no longer waits" in machine.run("dpkg --install /root/distrib.deb").stderr

    assert (machine.show("ActiveState"), machine.show("ActiveState", "nginx")) == ("active",) * 2
    assert not any(machine.path(NGINX_DROP_INS).iterdir())
    machine.run("distrib ready --wait 30s")


def test_an_upgrade_moves_the_clearing_services_settings_to_its_users_unit(machine):
    """The files are those of an earlier `join`, and of `systemctl edit`."""
    clearing = "/etc/systemd/system/distrib-clear@.service.d"
    machine.write(f"{clearing}/join.conf", '[Service]\nUser=1\nReadWritePaths="-/srv/old/a"\n')
    machine.write(f"{clearing}/override.conf", "[Service]\nReadWritePaths=/srv/old/b\n")
    machine.write(
        f"{AGENT_DROP_INS}/join.conf",
        "[Unit]\nWants=distrib-clear.socket\nAfter=distrib-clear.socket\n\n"
        "[Service]\nEnvironment=DISTRIB_CLEAR_SOCKET=/run/distrib-clear.sock\n",
    )
    machine.run("install -d -o daemon -m 700 /srv/old/a /srv/old/b")

    machine.run(
        "DPKG_MAINTSCRIPT_PACKAGE=distrib-agent /var/lib/dpkg/info/distrib-agent.postinst configure"
    )

    machine.start('[handlers.clear]\nclear = ["/srv/old/a", "/srv/old/b"]')
    machine.run("touch /srv/old/a/page /srv/old/b/page")
    assert machine.broadcast("clear")["output"] == "removed 2 entries"
    assert not machine.path(clearing).exists()


@pytest.mark.usefixtures("reinstall")
def test_remove_keeps_the_config_and_purge_leaves_nothing(machine):
    machine.link("www-data-cache.conf", AGENT_DROP_INS)
    machine.link("upgrade.rules", "/etc/polkit-1/rules.d")
    machine.start()

    machine.run("dpkg --remove distrib-agent")
    assert machine.show("ActiveState") == "inactive"
    assert machine.path(CONFIG).exists()
    machine.run("dpkg --install /root/distrib.deb; distrib ready --wait 30s")

    assert machine.run("dpkg --purge distrib-agent").stderr == ""

    left = machine.run(r"""
        find /etc /usr /var \( -name 'distrib*' -o -lname '*/distrib/*' -o -nouser -o -nogroup \)
        grep -h distrib /etc/passwd /etc/group || true
    """)
    assert left.stdout.split() == ["/etc/credstore/distrib.url"]
    assert machine.show("LoadState") == "not-found"
