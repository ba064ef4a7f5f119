"""The `opcache` kind against a real PHP-FPM."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from distrib.errors import ConfigError
from distrib.handlers.kinds.caches import opcache as kind
from support.waiting import wait_for

NEVER_RECOMPILE = ("opcache.validate_timestamps=0", "opcache.file_update_protection=0")


def test_resets_succeed_while_a_long_request_holds_the_cache(site, handler, purge):
    site.start_fpm(*NEVER_RECOMPILE)
    site.start_nginx(http=site.uncached_php())
    opcache, page = handler(opcache=f"127.0.0.1:{site.fpm_port}"), site.root / "page.php"
    page.write_text("old")
    site.page("page.php")
    page.write_text("new")
    assert (opcache.check(), site.page("page.php")) == ([], "old")
    gate = site.folder / "gate"
    (site.root / "slow.php").write_text(
        f"<?php touch('{gate}'); while (file_exists('{gate}')) usleep(10000);"
    )
    with ThreadPoolExecutor() as pool:
        pool.submit(site.page, "slow.php")
        try:
            wait_for(gate.exists)
            for _ in range(2):
                outcome = purge(opcache)
                assert outcome.status == "ok" and "until older requests" in outcome.output
                assert site.page("page.php") == "new"
        finally:
            gate.unlink(missing_ok=True)
    assert (purge(opcache).status, site.page("page.php")) == ("ok", "new")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("opcache.restrict_api=/nowhere", "restrict_api"),
        ("disable_functions=opcache_reset", "disable_functions"),
        ("opcache.enable=0", "OPcache is off"),
        ("open_basedir=/nowhere", "set script"),
    ],
)
def test_a_reset_that_php_refuses_fails_with_the_cause(site, handler, purge, setting, cause):
    site.start_fpm(setting)
    opcache = handler(opcache=f"127.0.0.1:{site.fpm_port}")
    outcome = purge(opcache)
    assert outcome.status == "failed" and cause in outcome.error
    assert opcache.check() == [outcome.error]


def test_a_reset_that_does_not_happen_fails(site, handler, purge):
    site.start_fpm()
    script = site.folder / "idle.php"
    script.write_text(kind.SCRIPT.read_text().replace("opcache_reset();", ""))
    opcache = handler(opcache=f"127.0.0.1:{site.fpm_port}", script=str(script))
    assert "did not reset" in purge(opcache).error


def test_an_address_without_fpm_is_named(tmp_path, handler, purge):
    assert "start PHP-FPM" in purge(handler(opcache=f"unix:{tmp_path}/none")).error
    with pytest.raises(ConfigError, match="where FPM listens"):
        handler(opcache="http://127.0.0.1:9000")


@pytest.mark.parametrize("only", [0, 1])
def test_a_reset_empties_the_file_cache_and_nothing_beside_it(site, handler, purge, only):
    files = site.folder / "files"
    others = [files / "a.bin", files / "mine/a.bin", files / ("0" * 32) / "a.bin"]
    for other in others:
        other.parent.mkdir(exist_ok=True)
        other.write_text("not OPcache's")
        other.parent.chmod(0o777)
    site.start_fpm(
        *NEVER_RECOMPILE, f"opcache.file_cache={files}", f"opcache.file_cache_only={only}"
    )
    site.start_nginx(http=site.uncached_php())
    address, page = f"127.0.0.1:{site.fpm_port}", site.root / "page.php"
    opcache = handler(opcache=address)
    page.write_text("old")
    site.page("page.php")
    page.write_text("new")
    assert (opcache.check(), site.page("page.php")) == ([], "old")
    assert (purge(opcache).status, site.page("page.php")) == ("ok", "new")
    assert all(it.exists() for it in others)

    locked = next(files.rglob("page.php.bin")).parent
    locked.chmod(0o500)
    try:
        outcome = purge(opcache)
        assert outcome.status == "failed" and "empty its folder" in outcome.error
        assert opcache.check() == [outcome.error]
        assert purge(handler(opcache=address, may_keep=["file_cache"])).status == "ok"
    finally:
        locked.chmod(0o700)


def test_preloaded_code_fails_a_reset_unless_the_config_accepts_it(site, handler, purge):
    preloaded, page = site.folder / "preload.php", site.root / "page.php"
    preloaded.write_text("<?php function word() { return 'old'; }")
    site.start_fpm(*NEVER_RECOMPILE, f"opcache.preload={preloaded}")
    site.start_nginx(http=site.uncached_php())
    page.write_text("<?php echo word(), ' old';")
    site.page("page.php")
    for script in (preloaded, page):
        script.write_text(script.read_text().replace("old", "new"))
    address = f"127.0.0.1:{site.fpm_port}"
    outcome = purge(handler(opcache=address))
    assert outcome.status == "failed" and 'may_keep = ["preload"]' in outcome.error
    assert site.page("page.php") == "old new"
    assert handler(opcache=address).check() == [outcome.error]
    accepting = handler(opcache=address, may_keep=["preload"])
    assert (accepting.check(), purge(accepting).status) == ([], "ok")


def test_the_result_warns_that_php_kills_a_request_that_outlasts_the_reset(site, handler, purge):
    site.start_fpm("opcache.force_restart_timeout=1", *NEVER_RECOMPILE)
    site.start_nginx(http=site.uncached_php())
    gate = site.folder / "gate"
    (site.root / "page.php").write_text("page")
    (site.root / "slow.php").write_text(
        f"<?php touch('{gate}'); while (file_exists('{gate}')) usleep(10000);"
    )
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(site.request, site.port, "/slow.php")
        try:
            wait_for(gate.exists)
            outcome = purge(handler(opcache=f"127.0.0.1:{site.fpm_port}"))
            assert outcome.status == "ok" and "kills those that still run 1 s" in outcome.output
            wait_for(lambda: site.page("page.php") and slow.done())
        finally:
            gate.unlink(missing_ok=True)
    assert slow.result()[0] == 502
