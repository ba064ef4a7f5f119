from pathlib import Path

import pytest

from distrib import Config, ConfigError
from distrib.fleet.model.signing import Signer, TrustedKeys, generate_keys


def test_a_mapping_is_read_as_a_file_would_be_and_no_file_is(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTRIB_CONFIG", str(tmp_path / "missing.toml"))
    settings = {
        "register": {"url": "sqlite:///a.db", "retention": "1h", "name": None},
        "instance": {"queues": ("a", "b")},
        "security": {"signing_key": Path("signing.key")},
    }
    config = Config.from_mapping(settings, tmp_path)
    assert (config.url, config.register.retention) == ("sqlite:///a.db", 3600)
    assert (config.register.name, config.instance.queues) == ("remotes", ["a", "b"])
    assert config.security.signing_key == tmp_path / "signing.key"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"url": "sqlite:///a.db"}, r"belongs under \[register\]"),
        ({"register": {"url": None}}, "register.url is missing"),
        ({"instance": {"heartbeat": object()}}, "instance.heartbeat"),
        ("distrib.toml", "are a mapping"),
    ],
)
def test_a_bad_mapping_is_refused_with_its_cause(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        _ = Config.from_mapping(settings).url


def test_the_environments_text_is_merged_last_and_named_in_errors(tmp_path, monkeypatch):
    (tmp_path / "distrib.toml").write_text('instance = { id = "file", labels = { a = "1" } }')
    monkeypatch.setenv("DISTRIB_CONFIG_TOML", 'instance = { id = "text", labels = { b = "2" } }')
    settings = Config(tmp_path / "distrib.toml").instance
    assert (settings.id, settings.labels) == ("text", {"a": "1", "b": "2"})
    monkeypatch.setenv("DISTRIB_CONFIG_TOML", "instance.lables = {}")
    with pytest.raises(ConfigError, match=r"DISTRIB_CONFIG_TOML: instance\.lables: .*labels"):
        Config(tmp_path / "distrib.toml")


def test_no_error_shows_a_private_key_that_is_given_as_text(tmp_path):
    generate_keys(tmp_path / "a.key", tmp_path / "a.pub")
    line = (tmp_path / "a.key").read_text()
    security = Config.from_mapping(
        {"security": {"trusted_keys": line, "signing_key": line[:-5]}}
    ).security
    for read in lambda: TrustedKeys(security.trusted_keys), lambda: Signer(security.private_key):
        with pytest.raises(ConfigError, match="a key in the config is") as caught:
            read()
        assert line.split()[1][:8] not in f"{caught.value} {security}"
