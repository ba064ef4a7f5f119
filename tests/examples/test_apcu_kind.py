"""The `apcu` kind against a real PHP-FPM."""

import re
from pathlib import Path

import pytest

from distrib.errors import ConfigError
from distrib.handlers.kinds.caches import apcu as kind
from support.servers import unavailable

PAGE = "<?php echo apcu_entry('text', fn() => file_get_contents(__DIR__ . '/text'));"


@pytest.fixture(autouse=True)
def has_apcu():
    if not any(Path("/etc/php").glob("*/fpm/conf.d/*apcu.ini")):
        unavailable("APCu is not installed (Debian: apt install php-apcu)")


def test_the_example_empties_another_pools_entries_for_a_clear_and_a_purge(site):
    pool = site.install("opcache-pool.conf").read_text()
    # This FPM does not run as root, so it can change neither its user nor the socket's owner.
    site.start_fpm(pool=re.sub(r"(?m)^(user|group|listen.owner) .*", "", pool))
    site.start_nginx(http=site.uncached_php())
    site.start_agent("apcu.toml")
    (site.root / "page.php").write_text(PAGE)

    def page_after_writing(text):
        (site.root / "text").write_text(text)
        return site.page("page.php")

    assert page_after_writing("old") == page_after_writing("new") == "old"
    site.clear()
    assert site.page("page.php") == page_after_writing("newer") == "new"
    site.purge(tags="product:4")
    assert site.page("page.php") == "newer"


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("apc.enabled=0", "APCu is off"), ("disable_functions=apcu_clear_cache", "disable_functions")],
)
def test_a_clear_that_php_refuses_fails_with_the_cause(site, handler, purge, setting, cause):
    site.start_fpm(setting)
    apcu = handler(apcu=f"127.0.0.1:{site.fpm_port}")
    outcome = purge(apcu)
    assert outcome.status == "failed" and cause in outcome.error
    assert apcu.check() == [outcome.error]


def test_a_check_keeps_the_entries_and_a_clear_that_keeps_them_fails(site, handler, purge):
    site.start_fpm()
    site.start_nginx(http=site.uncached_php())
    (site.root / "page.php").write_text("<?php echo apcu_inc('visits');")
    address = f"127.0.0.1:{site.fpm_port}"
    assert site.page("page.php") == "1"
    assert (handler(apcu=address).check(), site.page("page.php")) == ([], "2")
    script = site.folder / "idle.php"
    script.write_text(kind.SCRIPT.read_text().replace("apcu_clear_cache();", ""))
    assert "did not confirm" in purge(handler(apcu=address, script=str(script))).error


def test_an_address_without_fpm_is_named(tmp_path, handler, purge):
    assert "correct apcu" in purge(handler(apcu=f"{tmp_path}/none")).error
    with pytest.raises(ConfigError, match="apcu must be where FPM listens"):
        handler(apcu="http://127.0.0.1:9000")
