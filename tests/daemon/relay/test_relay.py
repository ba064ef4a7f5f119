"""Real agents relay for a site that writes its rows and files as MODX does."""

import re
import signal
import subprocess
import tomllib
from contextlib import closing, suppress

import pytest

from distrib.common.logs import make_logger
from distrib.config import Config
from distrib.daemon.node.modx_site import read_site
from distrib.daemon.relay.site_inbox import SiteInbox
from support.cluster import appends
from support.configs import EXAMPLES, write_toml
from support.modx import create_tables
from support.servers import PASSWORD, find_program
from support.waiting import wait_for

INSTANCES, INBOX = "/distrib/instances/", "/distrib/commands/distrib/"
#: Every unkeyed send of one second has this key.
KEY = "20270101T112007-000"
CLEAR = "return 'clearCache';\n"


class FileSite:
    def __init__(self, folder):
        folder.mkdir()
        self.url, self.folder = f"modx+file://{folder}", folder / "remotes"

    def send(self, payload=CLEAR, key=KEY, topic=INBOX):
        path = self.folder / topic.strip("/") / f"{key}.msg.php"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"<?php\n{payload}")

    def stored(self, topic=INBOX):
        found = {}
        for path in (self.folder / topic.strip("/")).glob("*.msg.php"):
            found[key := path.name.removesuffix(".msg.php")] = None
            with suppress(FileNotFoundError):  # a reminder may be taking its place
                found[key] = path.read_text().removeprefix("<?php\n")
        return found


class SqlSite:
    def __init__(self, server, url):
        self.server, self.database, self.url = server, url, f"modx+{url}?timezone=UTC"
        create_tables(server, url)
        self.sql("INSERT INTO modx_register_queues (id, name) VALUES (1, 'remotes')")

    def sql(self, statement, *values):
        with self.server.connect(self.database) as connection, connection.cursor() as cursor:
            cursor.execute(statement, values)
            return cursor.fetchall()

    def send(self, payload=CLEAR, key=KEY, topic=INBOX):
        find, at = "SELECT id FROM modx_register_topics WHERE name = %s", "2020-01-01 11:20:07"
        if not self.sql(find, topic):
            add = "INSERT INTO modx_register_topics (queue, name, created) VALUES (1, %s, %s)"
            self.sql(add, topic, at)
        self.sql(
            "INSERT INTO modx_register_messages (topic, id, created, valid, payload) "
            "VALUES (%s, %s, %s, %s, %s) ON DUPLICATE KEY UPDATE payload = VALUES(payload)",
            *(self.sql(find, topic)[0][0], key, at, at, payload),
        )

    def stored(self, topic=INBOX):
        join = "modx_register_messages m JOIN modx_register_topics t ON t.id = m.topic"
        return dict(self.sql(f"SELECT m.id, payload FROM {join} WHERE name = %s", topic))


@pytest.fixture
def file_site(tmp_path):
    return FileSite(tmp_path / "registry")


@pytest.fixture
def sql_site(mariadb, mysql_url):
    return SqlSite(mariadb, mysql_url)


@pytest.fixture(params=["file", "sql"])
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


def start_relay(cluster, site, id="web-1", url=None, commands=None, **sections):
    """Returns once the clear that a new registration brings is over."""
    node = cluster.node(id, modx={"url": url or site.url, "commands": commands}, **sections)
    wait_for(lambda: site.stored(INSTANCES) and not site.stored())
    wait_until_idle(cluster)
    return node


def wait_until_idle(cluster):
    wait_for(lambda: not any(node.backlog for node in cluster.fleet.nodes()))


def problems(cluster):
    return " ".join(problem for node in cluster.fleet.nodes() for problem in node.problems)


def test_the_last_of_equal_sends_clears_every_node_with_two_relays(sqlite_cluster, site):
    cluster = sqlite_cluster
    site.send("return 'token';\n", "alice", "/pwd/reset/")
    site.send("if (time() > 5) return null;\nreturn true;\n", "old", "/locks/")
    others = site.stored("/pwd/reset/"), site.stored("/locks/")
    nodes = [cluster.node("web-3"), *(start_relay(cluster, site, f"web-{n}") for n in (1, 2))]
    [(name, payload)] = site.stored(INSTANCES).items()
    assert name == "distrib"
    assert re.fullmatch(r"if \(time\(\) > \d+\) return null;\nreturn 'distrib';\n", payload)
    for number in range(8):
        site.send()
        wait_for(lambda: KEY not in site.stored())
        for node in nodes:
            (node.cache / f"page-{number}").touch()
        site.send()
        wait_for(lambda: not any(node.cached() for node in nodes))
    wait_for(lambda: not site.stored())
    assert (site.stored("/pwd/reset/"), site.stored("/locks/")) == others


def test_a_send_that_changes_nothing_is_followed_by_a_broadcast(site, tmp_path):
    write_toml(tmp_path / "distrib.toml", {"modx": {"url": site.url}})
    settings = read_site(Config(tmp_path / "distrib.toml"))
    with closing(settings.open()) as backend:
        one, other = (
            SiteInbox(settings, backend.store("remotes"), make_logger()) for _ in range(2)
        )
        site.send()
        seen, also_seen = one.waiting(), other.waiting()
        debt = one.take("clearCache", seen["clearCache"])
        # Before the broadcast, nothing is left into which a send could merge.
        assert list(site.stored()) == [debt.key]
        assert other.take("clearCache", also_seen["clearCache"]) is None
        assert other.waiting() == {}
        site.send()
        one.settle(debt)
        assert list(site.stored()) == [KEY]


def test_the_site_gets_only_listed_commands_without_arguments(sqlite_cluster, site):
    cluster = sqlite_cluster
    handlers = {"warm": appends("warm"), "deploy": appends("deploy")}
    security = {"signing_key": cluster.signing_key}
    node = start_relay(cluster, site, commands=["warm"], handlers=handlers, security=security)
    evaluated = cluster.folder / "evaluated"
    site.send("return 'deploy';\n", "a")
    site.send("return 'warm x=1';\n", "b")
    site.send("return array('handler' => 'warm', 'args' => array('x' => 1));\n", "c")
    site.send(f"touch('{evaluated}'); return 'warm';\n", "d")
    site.send(CLEAR, "e")
    site.send("return 'warm';\n", "f")
    wait_for(lambda: node.lines() and not site.stored())
    assert node.lines() == ["warm"]
    assert [it["command"] for it in node.events("relayed")] == ["warm"]
    assert sum(it["dropped"] for it in node.events("not in modx.commands")) == 5
    assert not evaluated.exists()


@pytest.mark.parametrize("crashes", [False, True])
def test_a_send_outlives_an_outage_of_the_fleet(postgres_cluster, proxy, site, crashes):
    cluster = postgres_cluster
    web = cluster.node("web-2")
    relay = start_relay(cluster, site, register={"url": proxy.url_for(cluster.url)})
    web.fill_cache()
    proxy.refuse()
    proxy.cut()
    site.send()
    wait_for(lambda: KEY not in site.stored())
    if crashes:
        relay.kill()
        assert web.cached()
        web.configure(modx={"url": site.url})
        web.signal(signal.SIGHUP)
    else:
        wait_for(lambda: "broadcasting for the site" in relay.log)
        proxy.refuse(False)
    wait_for(lambda: not web.cached() and not site.stored())


def test_the_registration_is_renewed_and_a_gap_in_it_costs_a_clear(sqlite_cluster, file_site):
    node = start_relay(sqlite_cluster, file_site, instance={"ttl": 8})
    first = file_site.stored(INSTANCES)
    wait_for(lambda: file_site.stored(INSTANCES) not in ({}, first))
    assert len(node.events("relayed")) == 1
    node.fill_cache()
    (file_site.folder / "distrib/instances/distrib.msg.php").unlink()
    wait_for(lambda: not node.cached() and file_site.stored(INSTANCES))


def test_a_stalled_or_dead_site_is_only_a_problem(sqlite_cluster, sql_site, proxy):
    cluster = sqlite_cluster
    url = f"modx+{proxy.url_for(sql_site.database)}?timezone=UTC"
    node = start_relay(cluster, sql_site, url=url)
    proxy.pause()
    wait_for(lambda: "modx: reading the site's register" in problems(cluster))
    assert cluster.fleet.broadcast("clearCache").wait(30).ok
    proxy.refuse()
    proxy.cut()
    proxy.resume()
    wait_for(lambda: "modx" in (now := problems(cluster)) and "no answer" not in now)
    done = cluster.cli("doctor", "-c", node.config)
    assert done.returncode == 1
    assert "correct modx.url" in done.stdout
    assert PASSWORD not in node.log + problems(cluster) + done.stdout + done.stderr

    node.fill_cache()
    sql_site.send()
    proxy.refuse(False)
    wait_for(lambda: not node.cached() and not problems(cluster))
    assert "knows the fleet as distrib" in cluster.cli("doctor", "-c", node.config).stdout
    proxy.pause()
    assert node.stop() == 0


def test_a_reload_changes_the_relay(sqlite_cluster, file_site):
    cluster, site = sqlite_cluster, file_site
    node = start_relay(cluster, site)

    def reload(modx):
        node.configure(modx=modx)
        node.signal(signal.SIGHUP)

    reload({"commands": []})
    wait_for(lambda: "commands is empty" in problems(cluster))
    (node.folder / "modx.url").write_text(f"{site.url}\n")
    reload({"commands": ["ping"], "name": "shop", "url": None, "url_file": "modx.url"})
    wait_for(lambda: "shop" in site.stored(INSTANCES))
    site.send("return 'ping';\n", topic="/distrib/commands/shop/")
    wait_for(lambda: node.events("relayed")[-1]["command"] == "ping")


@pytest.mark.parametrize(
    ("modx", "reason"),
    [
        ({"name": "shop"}, "either url or url_file"),
        ({"url": "mysql://me:hunter2@127.0.0.1/site"}, "must start with modx+mysql://"),
        ({"url": "modx+mysql://me:hunter2@127.0.0.1/site?timezone=Mars"}, "modx.url"),
        ({"url": "modx+file:///site", "name": "12"}, "start with a letter"),
        ({"url": "modx+file:///site", "command": "x"}, "unknown key"),
    ],
)
def test_a_wrong_section_is_exit_2(sqlite_cluster, modx, reason):
    node = sqlite_cluster.node(modx=modx, start=False)
    done = sqlite_cluster.cli("agent", "-c", node.config)
    assert done.returncode == 2
    assert reason in done.stderr
    assert "hunter2" not in done.stderr


@pytest.mark.parametrize("name", ["modx-plugin.php", "modx-refresh.php"])
def test_the_php_examples_compile(name):
    subprocess.run([find_program("php", "php-cli"), "-l", EXAMPLES / name], check=True)


@pytest.mark.parametrize(
    ("event", "sends"),
    [
        ("OnSiteRefresh", True),
        ("OnDocFormSave", True),
        ("OnCacheUpdate", False),
        ("OnResourceAutoPublish", False),
    ],
)
def test_the_plugin_sends_on_a_save_and_on_no_event_of_a_refresh(event, sends):
    """It runs up to the point where it asks MODX for the registry."""
    script = """
        $modx = new class { public $event; function getService() { exit('sends'); } };
        $modx->event = (object) ['name' => $argv[1]];
        require $argv[2];
    """
    argv = [find_program("php", "php-cli"), "-r", script, event, EXAMPLES / "modx-plugin.php"]
    assert subprocess.check_output(argv, text=True) == "sends" * sends


def test_the_example_handler_fails_unless_the_site_has_refreshed(sqlite_cluster, file_site):
    find_program("php", "php-cli")
    cluster, example = sqlite_cluster, tomllib.loads((EXAMPLES / "modx.toml").read_text())
    example["handlers"]["clearCache"]["run"][1:] = EXAMPLES / "modx-refresh.php", cluster.folder
    del example["handlers"]["clearCache"]["user"]
    example["modx"]["url_file"] = cluster.folder / "modx.url"
    example["modx"]["url_file"].write_text(file_site.url)
    cluster.node(**example)

    def clear():
        result = cluster.fleet.broadcast("clearCache").wait(30).results["web-1"]
        assert result.status == "failed"
        return result.output

    assert "config.core.php" in clear()
    (cluster.folder / "config.core.php").write_text("<?php exit('Site temporarily unavailable');")
    assert "the cache was not refreshed" in clear()


def test_clear_refuses_a_folder_that_holds_the_sites_file_register(sqlite_cluster):
    node = sqlite_cluster.node(start=False)
    site = FileSite(node.cache / "registry")
    site.send(topic="/elsewhere/")
    node.configure(modx={"url": site.url})
    node.start()
    done = sqlite_cluster.cli("broadcast", "clearCache")
    assert (done.returncode, "registry/remotes" in done.stdout) == (1, True)
    assert site.stored("/elsewhere/")
