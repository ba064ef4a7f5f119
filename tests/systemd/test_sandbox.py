"""The unit's hardening, and the drop-ins that open it."""

import json
import re

import pytest

from support.waiting import wait_for

from .machine import AGENT_DROP_INS

RULES = "/etc/polkit-1/rules.d"
HANDLERS = "/etc/distrib/conf.d"
FETCH = '[handlers.fetch]\nhttp = { method = "GET", url = "http://127.0.0.1:8080/" }\n'


def clearing(name, folder):
    return f'[handlers.{name}]\nclear = ["{folder}"]\nmissing_ok = true\n'


def serve(machine, text):
    site = f'server {{ listen 127.0.0.1:8080; return 200 "{text}"; }}'
    machine.write("/etc/nginx/conf.d/test.conf", site)


def test_systemd_finds_no_fault_in_the_units(machine):
    machine.link("www-data-cache.conf", AGENT_DROP_INS)

    done = machine.run("systemd-analyze verify --man=no /lib/systemd/system/distrib*[!d]")

    assert done.stdout + done.stderr == ""


@pytest.mark.parametrize("drop_in", [None, "www-data-cache.conf"])
def test_systemd_rates_the_sandbox_well(machine, drop_in):
    if drop_in:
        machine.link(drop_in, AGENT_DROP_INS)

    report = machine.run("systemctl daemon-reload; systemd-analyze security distrib").stdout

    assert float(re.search(r"exposure level for distrib.service: ([\d.]+)", report)[1]) <= 2.5


def test_a_drop_in_lets_it_clear_a_cache_that_only_www_data_can_enter(machine):
    cache = "/var/cache/nginx/pages"
    machine.run(f"""
        install -d -o www-data -g www-data -m 700 {cache} {cache}/a
        install -o www-data -g www-data -m 600 /dev/null {cache}/a/page
    """)
    machine.start(clearing("clear", cache) + '[handlers.deface]\nrun = ["touch", "/var/www/x"]')
    assert machine.broadcast("clear")["status"] == "failed"
    assert machine.path(f"{cache}/a/page").exists()

    machine.link("www-data-cache.conf", AGENT_DROP_INS)
    machine.run("systemctl daemon-reload; systemctl restart distrib; distrib ready --wait 30s")

    assert machine.broadcast("clear")["status"] == "ok"
    assert not machine.path(f"{cache}/a").exists()
    wait_for(lambda: not any(machine.path(cache).iterdir()), what="the trash to go")
    assert machine.run(f"stat -c '%U %a' {cache}").stdout == "www-data 700\n"
    assert "Read-only file system" in machine.broadcast("deface")["output"]


def test_the_drop_in_lets_it_purge_one_page_of_nginxs_cache(machine):
    machine.link("www-data-cache.conf", AGENT_DROP_INS)
    machine.write(
        "/etc/nginx/conf.d/test.conf",
        """proxy_cache_path /var/cache/nginx/pages keys_zone=pages:1m;
        server { listen 127.0.0.1:8081; return 200 $request_id; }
        server {
            listen 127.0.0.1:8080; proxy_cache pages; proxy_cache_valid 200 1h;
            location / { proxy_pass http://127.0.0.1:8081; }
        }""",
    )
    machine.run("mkdir /var/cache/nginx; systemctl start nginx")
    nginx = '[handlers.clearCache]\nnginx = "/var/cache/nginx/pages"\nagain_after = 0\n'
    machine.start(FETCH + nginx)
    machine.run("distrib ready --wait 30s")
    page = machine.broadcast("fetch")["output"]

    assert "removed 0 responses" in machine.run("distrib purge --url /other").stdout
    assert machine.broadcast("fetch")["output"] == page
    assert "removed 1 response" in machine.run("distrib purge --url /").stdout
    assert machine.broadcast("fetch")["output"] != page


def test_the_drop_in_gives_the_agent_and_www_data_nothing_more(machine):
    machine.link("www-data-cache.conf", AGENT_DROP_INS)
    machine.run("""
        install -d -o www-data -m 700 /var/cache/nginx/proxy_temp /var/cache/nginx/pages
        install -d -o www-data -m 700 /srv/uploads
        install -o www-data -m 600 /dev/null /var/cache/nginx/pages/page
        install -o www-data -m 600 /dev/null /srv/uploads/photo
    """)
    peek = '[handlers.peek]\nrun = ["cat", "/etc/shadow", "/srv/uploads/photo"]\n'
    machine.start(clearing("all", "/var/cache/nginx") + clearing("other", "/srv/uploads") + peek)

    assert machine.broadcast("peek")["output"].count("Permission denied") == 2
    assert (
        "ReadWritePaths= in distrib-user-www-data@.service" in machine.broadcast("other")["error"]
    )
    assert machine.path("/srv/uploads/photo").exists()
    assert machine.run("stat -c '%U %a' /run/distrib-users/www-data").stdout == "distrib 600\n"

    found = json.loads(machine.run("distrib doctor --json", check=False).stdout)["findings"]
    levels = {it["message"].partition(",")[0]: it["level"] for it in found}
    assert (levels["all"], levels["other"]) == ("ok", "problem")

    # As after an upgrade from a version without the socket.
    pid = machine.show("MainPID")
    machine.run(f"systemctl stop distrib-user-www-data.socket; kill -s USR1 {pid}")
    wait_for(lambda: machine.show("MainPID") not in ("0", pid))
    machine.run("distrib ready --wait 30s")
    assert machine.broadcast("all")["status"] == "ok"
    left = machine.run("cd /var/cache/nginx; find . -mindepth 1 | sort").stdout
    assert left.split() == ["./pages", "./proxy_temp"]


def test_a_timeout_finds_a_daemon_from_inside_the_sandbox(machine):
    machine.start("""
        [handlers.slow]
        run = ["sh", "-c", "(setsid env -i sleep 600 >/dev/null 2>&1 & echo $!); sleep 600"]
        timeout = 1
    """)

    result = machine.broadcast("slow")

    assert result["status"] == "timeout"
    wait_for(lambda: machine.run(f"test -e /proc/{int(result['output'])}", check=False).returncode)


def clear_each(machine, folders):
    """For each folder: how a clear ended, and whether the page in it is still there."""
    for folder in folders:
        machine.run(f"mkdir -p {folder}; chown distrib {folder}; touch {folder}/page")
    machine.start("".join(clearing(f"c{n}", folder) for n, folder in enumerate(folders)))
    return {
        folder: (machine.broadcast(f"c{n}"), "page" in machine.run(f"ls {folder}").stdout)
        for n, folder in enumerate(folders)
    }


def test_the_unit_shows_the_real_folders_or_fails(machine):
    writable = ["/tmp/pages", "/var/tmp/pages", "/dev/shm/pages"]

    ends = clear_each(machine, [*writable, "/home/shop/pages", "/srv/pages"])

    for folder, (result, stale) in ends.items():
        expected = ("ok", False) if folder in writable else ("failed", True)
        assert (result["status"], stale) == expected, result


def test_clear_refuses_the_private_views_of_a_stricter_unit(machine):
    machine.link("www-data-cache.conf", AGENT_DROP_INS)  # which must not get around them
    machine.write(
        f"{AGENT_DROP_INS}/test.conf",
        "[Service]\nPrivateTmp=yes\nProtectHome=yes\nTemporaryFileSystem=/srv",
    )
    causes = {"/tmp/pages": "PrivateTmp", "/home/shop/pages": "ProtectHome", "/srv/pages": "tmpfs"}

    for folder, (result, stale) in clear_each(machine, causes).items():
        assert (result["status"], stale) == ("failed", True), result
        assert causes[folder] in result["error"]


def test_a_rule_lets_it_reload_nginx_and_not_stop_it(machine):
    serve(machine, "old")
    machine.link("reload-nginx.toml", HANDLERS)
    machine.run("systemctl start nginx")
    machine.start(FETCH + '[handlers.stop]\nrun = ["systemctl", "stop", "nginx"]')
    serve(machine, "new")
    assert machine.broadcast("reloadNginx")["status"] == "failed"
    assert "old" in machine.broadcast("fetch")["output"]

    machine.link("reload-nginx.rules", RULES)
    machine.run("systemctl restart polkit")

    assert machine.broadcast("reloadNginx")["status"] == "ok"
    wait_for(lambda: "new" in machine.broadcast("fetch")["output"])
    assert machine.broadcast("stop")["status"] == "failed"
