"""Config files as people save and type them."""

import os
from pathlib import Path

import pytest

from distrib import Fleet, Registry
from distrib.config import Config
from distrib.errors import ConfigError

CLEAN = """\
[register]
url = "sqlite:///a.db"
[instance]
labels = { php = "8.10", rack = "7", city = "São Paulo" }
bindings = ["site.#"]
state_dir = "/home/zoë/my state"
ttl = 600
"""


def load(folder, text):
    (folder / "distrib.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    config = Config(folder / "distrib.toml")
    return config.url, config.instance


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("[register]", "\ufeff[register]"),
        ("\n", "\r\n"),
        ("600\n", "600"),
        ("/home/zoë", "~"),
        ('"8.10"', "8.10"),
        ('"7"', "7"),
        ('"7"', '" 7 "'),
        ('["site.#"]', '"site.#"'),
        ("600", '"10 min"'),
        ("600", '"600"'),
        ('"sqlite', '" sqlite'),
    ],
)
def test_it_reads_like_the_clean_file(tmp_path, monkeypatch, clean, typed):
    monkeypatch.setenv("HOME", "/home/zoë")
    url, instance = load(tmp_path, CLEAN.replace(clean, typed))
    assert (url, instance) == load(tmp_path, CLEAN)
    assert (instance.labels["php"], instance.state_dir) == ("8.10", Path("/home/zoë/my state"))


@pytest.mark.parametrize(
    ("clean", "typed", "says"),
    [
        ("ttl", "TTL", "instance.TTL: .*did you mean ttl"),
        ("[instance]", "[Instance]", "Instance: .*did you mean instance"),
        ("ttl", "retention", r"instance.retention: .*under \[register\]"),
        ("[register]\n", "", r"url: .*under \[register\]"),
        ("600", "10 min", "line 7.*value of ttl in quotes"),
        ("600", '"10 mni"', 'instance.ttl: .*"10m"'),
        ("600", '"1M"', "instance.ttl: .*minutes or months"),
        ("600", "“10m”", "line 7.*curly quote"),
        ("ttl =", "ttl\xa0=", "line 7.*special space"),
        ("/home/zoë", r"C:\zoë", "line 6.*backslash"),
        ('["site.#"]', '"site.#, blog.#"', "instance.bindings: .*as a list"),
        ("rack", '"rack=7"', "instance.labels.rack=7: "),
        ('"7"', '["7"]', "instance.labels.rack: must be text"),
        ("sqlite:///", "", "register.url: .*SCHEME://"),
        pytest.param("600", "9" * 5000, "too long", id="long"),
        pytest.param("600", "0x" + "f" * 5000, "too long", id="long hex"),
        pytest.param("600", "[" * 5000, "nested too deeply", id="deep list"),
        pytest.param("ttl", "a." * 900 + "a", "nested too deeply", id="deep key"),
    ],
)
def test_the_error_names_file_key_and_fix(tmp_path, clean, typed, says):
    with pytest.raises(ConfigError, match=f"^{tmp_path}/distrib.toml.*{says}"):
        load(tmp_path, CLEAN.replace(clean, typed))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load(tmp_path, CLEAN.encode(encoding))


def test_the_error_names_the_file_that_set_the_key(tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "conf.d/a.toml").write_text("instance.concurrency = 0")
    (tmp_path / "conf.d/b.toml").write_text("instance.poll = 2")
    with pytest.raises(ConfigError, match=r"a\.toml: instance\.concurrency"):
        load(tmp_path, CLEAN)


def test_a_conf_d_that_cannot_be_listed_is_not_taken_for_empty(tmp_path):
    os.symlink("conf.d", tmp_path / "conf.d")
    with pytest.raises(ConfigError, match=r"cannot read .*conf\.d"):
        load(tmp_path, CLEAN)


@pytest.mark.parametrize("text", ["", '"mysql://u:secret@h/d', "mysql://u:secret@h/d\n# live"])
def test_a_bad_url_file_is_named_and_not_shown(tmp_path, text):
    (tmp_path / "url").write_text(text)
    with pytest.raises(ConfigError, match="url must hold the URL alone") as caught:
        load(tmp_path, 'register.url_file = "url"')
    assert "u:secret" not in str(caught.value)


@pytest.mark.parametrize("client", [Fleet, Registry])
@pytest.mark.parametrize("url", ["oracle://u:secret@h/d", "mysql://u:secret@h:99999/d"])
def test_a_url_that_cannot_be_used_names_where_it_was_set(tmp_path, monkeypatch, client, url):
    def refused(setting, place):
        (tmp_path / "distrib.toml").write_text(setting)
        with pytest.raises(ConfigError, match=f"^{place}: ") as caught:
            client.from_config(tmp_path / "distrib.toml")
        assert "u:secret" not in str(caught.value)

    refused(f'register.url = "{url}"', f"{tmp_path}/distrib.toml: register.url")
    (tmp_path / "url").write_text(url)
    refused('register.url_file = "url"', f"{tmp_path}/url")
    monkeypatch.setenv("DISTRIB_URL", url)
    refused(CLEAN, "DISTRIB_URL")


def test_a_fleet_works_on_files_saved_by_windows(sqlite_cluster):
    cluster = sqlite_cluster
    url_file = cluster.folder / "база данных.txt"
    url_file.write_text(cluster.url + "\n")
    node = cluster.node(
        handlers={"check": {"run": ["true"], "timeout": "10 min"}},
        instance={"labels": {"city": "São Paulo"}},
        register={"url": None, "url_file": url_file},
        start=False,
    )
    for path in (cluster.config, cluster.signing_key, cluster.public_key, node.config, url_file):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    node.start()
    assert cluster.json("broadcast", "check", "--where", "city=São Paulo")[0] == 0


@pytest.mark.parametrize(
    "text",
    [
        'register.url_file = "postgresql://u:SECRET@db/x"',
        f'security.signing_key = "{"SECRET":A<43}="',
    ],
)
def test_a_secret_in_place_of_a_path_is_not_shown(tmp_path, text):
    with pytest.raises(ConfigError, match="must be") as refusal:
        load(tmp_path, text)
    assert "SECRET" not in str(refusal.value)


def test_variables_that_were_made_from_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"URL": "sqlite:///a.db", "INSTANCE": "web-1", "CONFIG_TOML": "instance.ttl = 60"}
    for name, value in given.items():
        monkeypatch.setenv(f"DISTRIB_{name}", f"\ufeff{value}\r\n")
    config = Config()
    assert (config.url, config.instance_id, config.instance.ttl) == ("sqlite:///a.db", "web-1", 60)
