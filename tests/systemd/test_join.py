"""`distrib join`, and the how-tos that use the package."""

import json
import re

import pytest

from examples.manual import DOCS, ManualPage, configs_in
from support.waiting import wait_for

from .machine import AGENT_DROP_INS, CONFIG

SEND = "cd /root/sender; distrib broadcast --wait 60s"
#: Its version v666 is unhealthy. nginx reads the file only when it starts.
DEPLOY_SCRIPT = """#!/bin/sh
[ "$1" = v666 ] && status=500 || status=200
echo "location = /works { return $status $1; }" > /srv/shop/release.conf
"""
SITE = """server {
    listen 127.0.0.1:80;
    include /srv/shop/*.conf;
    include snippets/nginx-serving.conf;
}"""
TWO_OWNERS = """
[handlers.clearCache]
steps = [
    { clear = ["/srv/shop/cache"], user = "shop" },
    { nginx = "/var/cache/nginx/pages", key = "$host$request_uri", again_after = 0 },
    { clear = ["/var/cache/nginx/pages"] },
]

[handlers.look]
user = "shop"
writes = ["/srv/shop/cache"]
run = ["sh", "-c", '''
    touch /srv/shop/cache/mine /srv/shop/other
    cat /etc/credstore/distrib.url /run/credentials/distrib.service/distrib.url
    cat /proc/[0-9]*/environ 2> /dev/null | tr '\\0' ' '''']
"""


@pytest.fixture
def join(machine):
    """The command, on a machine that has a sender's folder too."""
    url = machine.new_database()
    machine.run(f"""
        rm -rf /root/sender /etc/credstore/* /etc/distrib/signing.* /srv/shop
        mkdir /root/sender; cd /root/sender; distrib init --url '{url}'; cp signing.pub ..
    """)
    yield f"distrib join --url '{url}' --trust /root/signing.pub"
    machine.run("rm /etc/distrib/signing.pub || true")


def test_the_how_to_leads_to_a_node_whose_handlers_work(machine, join):
    page, url = ManualPage("how-to/install.md"), join.split()[3]
    machine.run("systemctl start nginx")
    page.check(machine.run(f'sudo() {{ "$@"; }}; URL={url}; cd /root\n{page.script}').stdout)

    machine.run("install -o www-data -m 600 /dev/null /var/cache/nginx/pages/page")
    for words in "clearCache", "reloadNginx --where role=web", "deploy version=v2":
        machine.run(f"{SEND} {words}")
    assert not machine.path("/var/cache/nginx/pages/page").exists()
    assert machine.path("/srv/shop/v2").exists()
    assert machine.run("stat -c %a /etc/credstore /etc/credstore/*").stdout.split() == [
        "700",
        "600",
    ]

    machine.run("rm /etc/distrib/conf.d/*; distrib join")
    assert not machine.path(f"{AGENT_DROP_INS}/join.conf").exists()
    assert not list(machine.path("/etc/polkit-1/rules.d").iterdir())


def test_join_sets_up_a_site_with_two_owners(machine, join):
    machine.write("/root/site.toml", TWO_OWNERS)
    pages = ["/srv/shop/cache/page", "/var/cache/nginx/pages/page"]
    machine.run(f"""
        id shop || useradd --system shop
        install -d -o shop -m 700 /srv/shop /srv/shop/cache
        install -d -o www-data -m 700 /var/cache/nginx/pages
        {join} --handlers /root/site.toml
    """)
    assert machine.run("ls /run/distrib-users").stdout.split() == ["shop", "www-data"]

    machine.run(f"touch {' '.join(pages)}; {SEND} clearCache")
    assert not any(machine.path(it).exists() for it in pages)

    output = machine.run(f"{SEND} look --json").stdout
    assert machine.run("stat -c %U /srv/shop/cache/mine").stdout == "shop\n"
    assert output.count("Permission denied") == 2
    assert "Read-only file system" in output
    assert "postgresql:" not in output

    # Owning a cache does not make a user run the agent's programs.
    assert "PROGRAMS" not in machine.run("systemctl cat distrib-user-www-data@").stdout

    machine.run("sed -i '/shop/d; /handlers.look/,$d' /etc/distrib/conf.d/site.toml; distrib join")
    assert machine.run("ls /run/distrib-users").stdout.split() == ["www-data"]
    assert not list(machine.path("/etc/systemd/system").glob("distrib-user-shop*"))


def test_doctor_refuses_what_the_unit_cannot_do(machine, join):
    machine.run(join)
    machine.write(
        "/etc/distrib/conf.d/new.toml",
        """
        handlers.restart.steps = [{ run = ["systemctl", "restart", "nginx"] }]
        handlers.root.run = ["su", "-c", "true"]
        handlers.other = { run = ["true"], user = "www-data" }
        handlers.write = { run = ["true"], writes = ["/srv"] }
        """,
    )
    findings = json.loads(machine.run("distrib doctor --json", check=False).stdout)["findings"]
    said = " ".join(it["message"] for it in findings if it["level"] == "problem")
    for cause in (
        "may not restart nginx.service",
        "su does not work",
        "no unit for the user www-data",
        "write to /srv",
    ):
        assert cause in said
    assert not [it for it in findings if it["check"] == "handlers" and it["level"] == "ok"]


@pytest.mark.parametrize(
    ("handler", "more", "cause"),
    [
        ("", "--url postgresql://distrib@/none?host=/db", "cannot use the register"),
        ("", "--trust /root/sender/signing.key", "is a private key"),
        ('clear = ["/var/cache/missing"]', "", "does not exist"),
        ('clear = ["/srv"]', "", "root owns /srv"),
        ('clear = ["/tmp/link"]', "", "another user can change the link /tmp/link"),
        ('run = ["true"]\nuser = "root"', "", "never acts as root"),
        ('run = ["systemctl", "reload", "nginx"]\nuser = "www-data"', "", "has no `user`"),
        ('run = ["true"]\n[register]\nwakeup = "of"', "", "register.wakeup must be"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(machine, join, handler, more, cause):
    machine.write("/root/more.toml", f"[handlers.more]\n{handler}" if handler else "")
    machine.run(
        "install -d -o games /var/games; runuser -u www-data -- ln -sfn /var/games /tmp/link"
    )
    files = "find /etc/distrib /etc/credstore /etc/systemd/system -type f"
    before = machine.run(files).stdout
    done = machine.run(f"{join} --handlers /root/more.toml {more}", check=False)
    assert done.returncode in (2, 5)
    assert cause in done.stderr
    assert not machine.path(CONFIG).exists()
    assert machine.run(files).stdout == before


def test_a_bad_config_leaves_the_running_agent_alone(machine, join):
    machine.write("/root/a.toml", 'handlers.job.run = ["true"]')
    machine.run(f"{join} --handlers /root/a.toml")
    pid = machine.show("MainPID")
    machine.write("/etc/distrib/conf.d/b.toml", "handlers.job.memory = true")
    error = machine.run("distrib join", check=False).stderr
    assert "run (in /etc/distrib/conf.d/a.toml)" in error
    assert "memory (in /etc/distrib/conf.d/b.toml)" in error
    assert machine.show("MainPID") == pid


def test_a_url_file_must_be_readable_or_a_credential(machine, join):
    machine.run(join)
    pid, file = machine.show("MainPID"), "/etc/distrib/own.url"
    machine.run(f"cp -p /etc/credstore/distrib.url {file}")
    machine.run(f"sed -i s,/etc/credstore/distrib.url,{file}, {CONFIG}")
    done = machine.run("distrib join --wait 5s", check=False)
    assert (done.returncode, f"distrib cannot read {file}" in done.stderr) == (2, True)
    assert machine.show("MainPID") == pid
    machine.write(f"{AGENT_DROP_INS}/own.conf", f"[Service]\nLoadCredential=own.url:{file}")
    machine.run(f"systemctl daemon-reload; distrib join; rm {file}")


def test_join_takes_a_new_login_for_a_node_that_runs(machine, join):
    machine.run(join)
    pid, url = machine.show("MainPID"), join.split()[3].strip("'")
    new = re.sub(":[^:@]*@", ":s3cret@", url)
    machine.run(f"echo '{new}' | distrib join --url -")
    assert machine.show("MainPID") != pid
    assert "s3cret" in machine.run("cat /run/credentials/distrib.service/distrib.url").stdout


def test_a_private_file_stays_private_and_a_replaced_one_is_kept(machine, join):
    copy = "/etc/distrib/conf.d/a.toml"
    machine.write("/root/a.toml", 'handlers.first.run = ["true"]')
    machine.run(f"chmod 600 /root/a.toml; {join} --handlers /root/a.toml")
    for text in "a typo", 'handlers.second.run = ["true"]':
        machine.write("/root/b/a.toml", text)
        machine.run("distrib join --handlers /root/b/a.toml", check=text != "a typo")
        assert set(machine.run(f"stat -c %G:%a {copy}*").stdout.split()) == {"distrib:640"}
    assert "second" in machine.path(copy).read_text()
    assert "first" in machine.path(f"{copy}.old").read_text()

    pid = machine.show("MainPID")
    error = machine.run(f"chgrp root {copy}; distrib join", check=False).stderr
    assert f"distrib cannot read {copy}" in error
    assert machine.show("MainPID") == pid


def test_the_autoscaling_image_gives_a_node_that_clears_nginxs_caches(machine):
    machine.run(ManualPage("how-to/autoscale.md").blocks[0][0])
    machine.start('[handlers.clearCache]\nclear = ["/var/cache/nginx/proxy"]')
    machine.run("install -o www-data /dev/null /var/cache/nginx/proxy/page; systemctl start nginx")
    assert machine.broadcast("clearCache")["status"] == "ok"
    assert not machine.path("/var/cache/nginx/proxy/page").exists()


def get(machine, path):
    """What nginx answers: the status and the body."""
    request = (
        f"exec 3<>/dev/tcp/127.0.0.1/80; printf 'GET {path} HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    )
    head, _, body = machine.run(f'bash -c "{request}"').stdout.partition("\n\n")
    return int(head.split()[1]), body


def test_a_node_serves_only_after_a_healthy_deploy_that_restarts_nginx(machine, join):
    (handler,) = configs_in(DOCS / "how-to/deploy-from-ci.md")
    machine.write("/root/deploy.toml", handler.replace('"15s"', "0.1").replace('"30s"', "1"))
    machine.write("/usr/local/bin/deploy", DEPLOY_SCRIPT, 0o755)
    machine.write("/etc/nginx/conf.d/shop.conf", SITE)
    machine.run("""
        cp /usr/share/distrib/examples/nginx-serving.conf /etc/nginx/snippets/
        install -d -o distrib /srv/shop; systemctl start nginx
    """)

    def release(version):
        return machine.run(f"{SEND} deploy version={version} --retain", check=False).returncode

    assert (release("v1"), get(machine, "/serving")[0]) == (3, 503)
    machine.run(f"{join} --handlers /root/deploy.toml")
    wait_for(lambda: get(machine, "/serving")[0] == 200)
    assert get(machine, "/works") == (200, "v1")
    assert (release("v2"), get(machine, "/serving")[0]) == (0, 200)
    assert get(machine, "/works") == (200, "v2")

    assert machine.run(f"{SEND} deploy version=v666", check=False).returncode == 1
    assert get(machine, "/serving")[0] == 503
    machine.power_off()
    machine.boot()
    machine.run("systemctl start distrib nginx")  # waits for the boot to get that far
    wait_for(lambda: "ended failed" in machine.run("distrib ready", check=False).stdout)
    assert (get(machine, "/serving")[0], get(machine, "/works")) == (503, (500, "v666"))

    assert release("v3") == 0
    wait_for(lambda: get(machine, "/serving")[0] == 200)


def test_join_does_not_wait_for_a_release_that_has_failed_for_good(machine, join):
    machine.write("/root/a.toml", 'handlers.deploy.run = ["false"]')
    assert machine.run(f"{SEND} deploy --retain", check=False).returncode == 3

    done = machine.run(f"{join} --handlers /root/a.toml --wait 1h", check=False)

    assert done.returncode == 1
    assert re.search("Not ready: retained deploy: .* has not succeeded", done.stdout), done.stdout
    assert "serving" not in machine.run("ls /run/distrib").stdout


def test_join_opens_the_folder_of_a_serving_file_that_doctor_finds_closed(machine, join):
    machine.write("/root/a.toml", 'handlers.deploy = { run = ["true"], block_traffic = 1 }')
    machine.run(f"{join} --handlers /root/a.toml; install -d -o distrib /srv/shop")
    machine.write("/etc/distrib/conf.d/b.toml", 'instance.serving_file = "/srv/shop/up"')
    said = machine.run("distrib doctor", check=False).stdout
    assert "distrib cannot create or remove /srv/shop/up" in said

    machine.run("distrib join")

    wait_for(machine.path("/srv/shop/up").exists)
