"""A real nginx keeps some errors in memory, with no file. A purge is then not `ok`."""

import pytest

from distrib.fleet.model.scopes import EVERYTHING

INTERCEPT = "proxy_intercept_errors on; error_page 404 500 /error;"
IGNORE = "proxy_ignore_headers Cache-Control Expires X-Accel-Expires;"
HANG_UP, HELD, FRESH = None, True, False
#: Settings, the site's first answer, whether nginx keeps it, and the fix if a purge must fail.
CASES = [
    (f"{INTERCEPT} {IGNORE} proxy_cache_valid 404 1h;", 404, HELD, "proxy_intercept_errors off"),
    (INTERCEPT, 404, HELD, "proxy_intercept_errors off"),
    (f"{INTERCEPT} {IGNORE} proxy_cache_valid 500 1h;", 500, HELD, "proxy_cache_valid 500 0;"),
    ("proxy_cache_valid any 1h;", HANG_UP, HELD, "proxy_cache_valid 502 504 0;"),
    ("proxy_cache_valid any 1m;", HANG_UP, HELD, None),
    ("proxy_cache_valid 502 504 0; proxy_cache_valid any 1h;", HANG_UP, FRESH, None),
    ("error_page 404 /error; proxy_cache_valid 404 1h;", 404, FRESH, None),
    (f"{INTERCEPT} {IGNORE} proxy_cache_valid 200 1h;", 404, FRESH, None),
]


@pytest.fixture
def cache(site, origin, handler):
    """Starts nginx with a cache for each case, under the hosts z0, z1…. Gives their handlers."""
    servers = [
        f"""proxy_cache_path pages{number} keys_zone=z{number}:1m;
        server {{
            listen 127.0.0.1:{site.port}; server_name z{number}; {settings}
            proxy_cache z{number}; proxy_cache_key $host$request_uri;
            location / {{ proxy_pass http://127.0.0.1:{origin.port}; }}
            location = /error {{ return 200 sorry; }}
        }}"""
        for number, (settings, *_) in enumerate(CASES)
    ]
    site.start_nginx(http="\n".join(servers))
    keys = {"config": str(site.folder / "main.conf"), "again_after": 0}
    return lambda number, **more: handler(nginx=f"{site.folder}/pages{number}", **keys, **more)


def hang_up():
    raise ConnectionAbortedError


def test_an_error_that_outlasts_a_purge_fails_it_and_names_the_setting(site, origin, cache, purge):
    origin.headers = {"/p": [("Cache-Control", "max-age=3600")]}
    for number, (settings, status, is_held, fix) in enumerate(CASES):
        nginx, host = cache(number), {"Host": f"z{number}"}
        origin.status, origin.before_answer = status, (lambda: None) if status else hang_up
        assert site.request(site.port, "/p", headers=host)[0] == (status or 502)
        site.request(site.origin_port, "/")  # nginx has stored the answer by then
        origin.status, origin.before_answer = 200, lambda: None
        for outcome in purge(nginx, urls=["/p"]), purge(nginx, ["a"]), purge(nginx):
            assert outcome.status == ("failed" if fix else "ok"), settings
            assert not fix or fix in outcome.error
        assert (site.request(site.port, "/p", headers=host)[0] != 200) == is_held, settings
        assert len(nginx.check()) == is_held, settings


def test_a_node_can_still_join_and_the_config_can_accept_it(cache, purge):
    joining = cache(0).invoke({}, "command-1", EVERYTHING, is_join=True).run()
    assert joining.status == "ok" and "proxy_intercept_errors off" in joining.output
    accepting = cache(0, held_errors_ok=True)
    assert (purge(accepting).status, accepting.check()) == ("ok", [])
