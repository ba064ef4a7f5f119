"""`distrib send`, `read`, `exchange` and `publish`, and the processors behind the first two."""

import json
import signal
import subprocess

import pytest

from distrib import Registry
from distrib.registry.processors import Read, Send
from support.waiting import wait_for


@pytest.fixture
def site(sqlite_cluster):
    return sqlite_cluster


def test_the_processors_on_every_store(store_url):
    with Registry(store_url) as registry:

        def read(**parameters):
            processor = Read(topic="/t/", register="r", **parameters)
            received = list(processor.receive(registry))
            html = processor.format == "html_log"
            return (processor.as_html if html else processor.as_data)(received)

        def send(message, **parameters):
            return Send(topic="/t/", register="r", message=message, **parameters).run(registry)

        send(json.dumps(list(range(21))), message_format="json")
        send("[1]", kill=True)
        if not store_url.startswith("modx+file"):  # which refuses a delay
            send("later", delay="1h", ttl="2h")
        assert read() == list(range(20))
        assert read(poll_limit=0, time_limit=0) == [20, "[1]"]

        entry = {"level": 'Error"><b', "msg": "<script>\x1b", "file": "<f>", "line": 3}
        assert send(json.dumps(entry), message_format="json", message_key="k") == ["k"]
        assert read(include_keys=True, remove_read=False) == {"k": entry}
        span = '<span class="errorb">{}&lt;script&gt;&#27;</span><br />\n'
        assert read(format="html_log", remove_read=False) == span.format("")
        place = "<small>(@ &lt;f&gt; line 3)</small>"
        assert read(format="html_log", show_filename=True) == span.format(place)
        assert read() == []


def test_send_and_read(site):
    assert site.cli("send", "/beer/", "007", "--key", "a").stdout == "a\n"
    sent = site.json("send", "beer", "-", "--format", "json", input='{"b": "<i>", "c": 0}')
    assert sent == (0, {"keys": ["b", "c"]})
    everything = {"a": "007", "b": "<i>", "c": 0}
    assert site.json("read", "/beer/", "--keep", "--include-keys") == (0, everything)
    html = site.cli("read", "/beer/b", "--format", "html_log").stdout
    assert html == '<span class="info">&lt;i&gt;</span><br />\n'
    assert site.json("read", "beer") == (0, ["007", 0])


def test_a_look_at_the_fleet_removes_nothing(site):
    with Registry(site.url) as registry:
        register = registry.register()
        register.send("/distrib/commands/web-1/", "clearCache")
        assert site.json("read", "/distrib/commands/web-1/") == (0, ["clearCache"])
        register.subscribe("/distrib/commands/web-1/")
        assert register.read(poll_limit=1) == ["clearCache"]


def test_follow(site):
    follower = site.spawn("read", "/t/", "--follow", "-r", "food", stdout=subprocess.PIPE)
    with Registry(site.url) as registry:
        for body in "first", {"n": 2}:
            registry.register("food").send("/t/", [body])
            assert json.loads(follower.stdout.readline()) == body
    follower.send_signal(signal.SIGTERM)
    assert follower.wait(30) == 0


def test_a_stopped_read_prints_what_it_has_removed(site):
    with Registry(site.url) as registry:
        register = registry.register()
        register.send("/t/", "only copy")
        reader = site.spawn("read", "/t/", "--poll-limit", "0", "--time-limit", "0")
        wait_for(lambda: list(site.folder.parent.glob("*-wake/distrib_*")))
    reader.send_signal(signal.SIGTERM)
    assert json.loads(reader.communicate(timeout=30)[0]) == ["only copy"]


def test_a_named_store(site, tmp_path):
    config = tmp_path / "stores.toml"
    config.write_text(f'register.url = "{site.url}"\nstores.spare = "sqlite:///spare.db"')
    assert site.cli("send", "/t/", "x", "--register-class", "spare", "-c", config).returncode == 0
    with Registry(f"sqlite:///{tmp_path}/spare.db") as registry:
        register = registry.register()
        register.subscribe("/t/")
        assert register.read(poll_limit=1) == ["x"]


def test_exchange_and_publish(site):
    binding = ["mail", "/eu/", "-H", "zone=eu", "-H", "vip", "--any"]
    assert site.cli("exchange", "declare", "mail", "--type", "headers").returncode == 0
    assert site.cli("exchange", "bind", *binding).returncode == 0
    assert "zone=eu,vip,x-match=any" in site.cli("exchange", "list").stdout
    assert site.json("publish", "mail", "", "hi", "-H", "vip=1") == (0, {"topics": ["/eu/"]})
    assert site.cli("exchange", "unbind", *binding).returncode == 0
    assert site.cli("publish", "mail", "", "hi", "-H", "vip=1", "--mandatory").returncode == 4
    assert site.json("exchange", "delete", "mail") == (0, {"deleted": "mail"})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("send /t/ { --format json", "not JSON"),
        ("read /t/ --register-class site", "[stores]"),
        ("read /t/ --follow -n 1", "no limits"),
        ("exchange bind amq.match /t/ -H a=1 -H a=2", "given twice"),
        ("publish nowhere k x", "declare it first"),
    ],
)
def test_bad_input_gets_one_line(site, line, cause):
    done = site.cli(*line.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
