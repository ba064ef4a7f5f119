"""Each example turns a stale page fresh, through a real agent and the real server."""

import os
import re
import shutil

import pytest

from support.configs import EXAMPLES

NEVER_RECOMPILE = ("opcache.validate_timestamps=0", "opcache.file_update_protection=0")


def make_stale(site, *names):
    for name in names:
        (site.root / name).write_text("old")
        assert site.page(name) == "old"
        (site.root / name).write_text("new")
        assert site.page(name) == "old"


def test_nginx_serves_fresh_pages_and_caches_them_again(site):
    site.start_fpm("opcache.enable=0")
    site.start_nginx("nginx.conf")
    settings = 'again_after = 0\nconfig = "/srv/shop/main.conf"'
    site.start_agent("nginx.toml", (EXAMPLES / "nginx.toml").read_text() + settings)
    pages = ("page.html", "page.php")
    make_stale(site, *pages, "other.html")

    site.purge(urls=[f"https://shop.example/{name}" for name in pages])

    assert site.page("other.html") == "old"
    for name in pages:
        assert site.page(name) == "new"
        (site.root / name).write_text("newer")
        assert site.page(name) == "new"

    site.clear()

    assert [site.page(name) for name in (*pages, "other.html")] == ["newer", "newer", "new"]


@pytest.mark.parametrize("temp_path", ["on", "off"])
def test_nginx_works_and_is_fresh_after_all_of_its_folder_is_cleared(site, temp_path):
    top = site.folder / "all"
    top.mkdir()
    if os.geteuid() == 0:
        shutil.chown(top, "nobody")
    site.start_nginx(
        http=f"""
        proxy_cache_path {top}/pages levels=1:2 keys_zone=pages:1m use_temp_path={temp_path};
        server {{
            listen 127.0.0.1:{site.port};
            open_file_cache max=100 inactive=1h; open_file_cache_valid 1h;
            proxy_temp_path {top}/proxy_temp 1 2;
            proxy_cache pages; proxy_cache_valid 200 1h;
            location / {{ proxy_pass http://127.0.0.1:{site.origin_port}; }}
        }}"""
    )
    site.start_agent("all.toml", f"handlers.clearCache.clear = ['{top}']")
    (site.root / "large").write_text("x" * 3_000_000)
    make_stale(site, "page.html")

    site.clear()

    assert site.page("page.html") == "new"
    assert len(site.page("large")) == 3_000_000
    (site.root / "page.html").write_text("newer")
    assert site.page("page.html") == "new"


def test_nginx_does_not_serve_a_deleted_page_that_it_holds_open(site):
    site.start_nginx(
        http=f"""
        proxy_cache_path {site.folder}/pages keys_zone=pages:1m;
        server {{
            listen 127.0.0.1:{site.port};
            open_file_cache max=100 inactive=1h; open_file_cache_valid 1h;
            proxy_cache pages; proxy_cache_valid 200 1h;
            location / {{ proxy_pass http://127.0.0.1:{site.origin_port}; }}
        }}"""
    )
    site.start_agent("pages.toml", f"handlers.clearCache.clear = ['{site.folder}/pages']")
    make_stale(site, "page.html")

    site.clear()

    assert site.page("page.html") == "new"


def test_varnish_takes_a_ban_from_the_agent_and_not_from_visitors(site):
    site.start_nginx()
    site.start_varnish()
    site.start_agent("varnish.toml")
    make_stale(site, "page.html")
    assert site.request(site.port, "/", "BAN")[0] == 403
    assert site.page("page.html") == "old"

    site.clear()

    assert site.page("page.html") == "new"


def test_the_manuals_purge_handler_purges_a_page_in_a_subfolder(site):
    manual = (EXAMPLES.parents[1] / "docs/reference/handlers.md").read_text()
    site.start_nginx()
    site.start_varnish()
    site.start_agent("purge.toml", re.search(r"\[handlers\.purge\][^`]+", manual)[0])
    (site.root / "pages/blog").mkdir(parents=True)
    make_stale(site, "pages/blog/post", "pages/blog/other")
    assert site.request(site.port, "/pages/blog/other", "PURGE")[0] == 403

    assert site.broadcast("purge", "page=blog/post").returncode == 0

    assert (site.page("pages/blog/post"), site.page("pages/blog/other")) == ("new", "old")


def test_opcache_compiles_a_changed_script_again_but_not_for_a_purge(site):
    pool = site.install("opcache-pool.conf").read_text()
    # This FPM does not run as root, so it can change neither its user nor the socket's owner.
    site.start_fpm(*NEVER_RECOMPILE, pool=re.sub(r"(?m)^(user|group|listen.owner) .*", "", pool))
    site.start_nginx(http=site.uncached_php())
    site.start_agent("opcache.toml")
    make_stale(site, "page.php")
    site.purge(urls="/page.php")
    assert site.page("page.php") == "old"

    site.clear()

    assert site.page("page.php") == "new"
