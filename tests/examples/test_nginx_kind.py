"""The `nginx` kind against a real nginx."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from distrib.common.grammar import TAG_HEADERS
from distrib.handlers.kinds.nginx import index as nginx_index
from distrib.handlers.kinds.nginx import keys as nginx_keys
from distrib.handlers.kinds.nginx.config import read_config
from distrib.handlers.kinds.nginx.files import read_page
from distrib.handlers.runtime import helper as client
from support.waiting import wait_for

HELD_OPEN = "open_file_cache max=100 inactive=1h; open_file_cache_valid 1h;"
PAGES = ["", "p/4", "p/42", "p/4/x", "s?q=a+b", "s?q=c", "caf%C3%A9", "a%20b", "blog/1", "blog/2"]
PURGES = [
    ("/p/4", ["p/4"]),
    ("https://shop.example:8443/p/42#reviews", ["p/42"]),
    ("https://shop.example", [""]),
    ("/s?q=a%20b", ["s?q=a+b"]),
    ("/s", ["s?q=a+b", "s?q=c"]),
    ("/café", ["caf%C3%A9"]),
    ("/caf%c3%a9", ["caf%C3%A9"]),
    ("/a%20b", ["a%20b"]),
    ("/blog/*", ["blog/1", "blog/2"]),
    *((it, ["blog/1", "blog/2"]) for it in ("/blog/**", "/blog/*.png", "/blog/.*")),
    ("/nowhere", []),
]


@pytest.fixture
def handler(handler, site):
    return partial(handler, config=str(site.folder / "main.conf"))


@pytest.fixture
def serve(site, origin):
    """Starts nginx with a cache for each key, under the hosts z0, z1…. Gives their folders."""

    def serve(*keys, more="", http=""):
        folders = [site.folder / f"pages{number}" for number in range(len(keys))]
        servers = [
            f"""proxy_cache_path {folder} levels=1:2 keys_zone=z{number}:1m;
            server {{
                listen 127.0.0.1:{site.port}; server_name z{number}; {more}
                proxy_cache z{number}; proxy_cache_valid 200 1h;
                {f'proxy_cache_key "{key}";' if key else ""}
                location / {{ proxy_pass http://127.0.0.1:{origin.port}; }}
            }}"""
            for number, (folder, key) in enumerate(zip(folders, keys, strict=True))
        ]
        site.start_nginx(http="\n".join([http, *servers]))
        return [str(folder) for folder in folders]

    return serve


@pytest.fixture
def refreshed(site, origin, purge):
    """Caches the pages, purges, and gives those that nginx then fetches again."""

    def refreshed(handler, pages, tags=(), urls=(), **headers):
        for page in pages:
            site.page(page, **headers)
        origin.version += "+"
        outcome = purge(handler, tags, urls)
        assert outcome.status == "ok", outcome
        return [page for page in pages if site.page(page, **headers) == origin.version]

    return refreshed


def test_a_url_removes_its_pages_and_no_others_with_each_usual_key(serve, handler, refreshed):
    keys = [
        None,
        "$scheme$request_method$host$request_uri",
        "$scheme://$host$uri$is_args$args",
        "$host$request_uri $cookie_user",
        "$request_method|$request_uri|$host",
    ]
    for number, folder in enumerate(serve(*keys)):
        nginx, headers = handler(nginx=folder, again_after=0), {"Host": f"z{number}"}
        for url, expected in PURGES:
            assert refreshed(nginx, PAGES, urls=[url], **headers) == expected, (keys[number], url)
        many = [f"/{it}*" for it in ("blog", "blog/1", "p/4/", *"tuvwxyz0")]
        assert refreshed(nginx, PAGES, urls=many, **headers) == ["p/4/x", "blog/1", "blog/2"]


def test_a_key_that_hides_the_url_widens_the_purge(serve, handler, refreshed, purge):
    glued, bare, none = serve("$host$request_uri$cookie_user", "$host$uri", "$host$arg_id")
    pages, alice = ["p?id=1", "q?id=2"], {"Host": "z0", "Cookie": "user=alice"}
    for folder, headers in (glued, alice), (bare, {"Host": "z1"}):
        nginx = handler(nginx=folder, again_after=0)
        assert refreshed(nginx, pages, urls=["/p?id=1"], **headers) == ["p?id=1"]
    nginx = handler(nginx=none, again_after=0)
    assert refreshed(nginx, pages, urls=["/p?id=1"], Host="z2") == pages
    assert "$request_uri" in nginx.check()[0]
    assert "no URL in their key" in purge(nginx, urls=["/p"]).output


def test_a_variable_that_may_hold_a_slash_widens_the_purge(site, serve, handler, refreshed):
    befores = ["$realpath_root", "$request_filename", "$server_protocol", "$folder", "$device"]
    folders = serve(
        *(f"{it}$scheme$host$request_uri" for it in befores),
        more=f"root {site.root};",
        http="map $host $folder { default a/b; } map $host $device { default pc; ~^m phone; }",
    )
    for number, (before, folder) in enumerate(zip(befores, folders, strict=True)):
        nginx, is_known = handler(nginx=folder, again_after=0), before == "$device"
        pages, host = ["p/4", "de/p/42", "other"], f"z{number}"
        expected = pages[:1] if is_known else pages[:2]
        assert refreshed(nginx, pages, urls=["/p/4"], Host=host) == expected, before
        assert ["before the URL" in it for it in nginx.check()] == [True] * (not is_known)


def test_a_maps_keys_and_newer_arguments_are_read_correctly(site, serve, handler, refreshed):
    names = "location", "rewrite", "try_files", "set", "server", "proxy_pass", "proxy_cache_path"
    rows = " ".join(f"{it} 1;" for it in names)
    (folder,) = serve(None, http=f"map $arg_a $a {{ {rows} }}")
    # Added once nginx runs, since only 1.29.7 and later would start with it.
    config, upstream = site.folder / "main.conf", "upstream a { server a; keepalive 8 local; }"
    config.write_text(config.read_text().replace("http {", f"http {{ {upstream}"))
    nginx = handler(nginx=folder, again_after=0)
    assert refreshed(nginx, ["p/4", "p/42"], urls=["/p/4"]) == ["p/4"]
    assert nginx.check() == []


@pytest.mark.parametrize("key", [None, "$host$uri$is_args$args", "$host$request_uri"])
def test_a_page_is_purged_by_the_url_that_was_asked_for(origin, serve, handler, refreshed, key):
    rewrite = r"rewrite ^/product/(\d+)$ /show?id=$1;"
    nginx, pages = handler(nginx=serve(key, more=rewrite), again_after=0), ["product/4", "other"]
    is_exact = key == "$host$request_uri"
    assert refreshed(nginx, pages, urls=["/product/4"]) == (pages[:1] if is_exact else pages)
    assert ["$request_uri" in it for it in nginx.check()] == [True] * (not is_exact)


def test_a_path_that_proxy_pass_shortens_is_found(origin, serve, handler, refreshed):
    app = f"location /app/ {{ proxy_cache z0; proxy_pass http://127.0.0.1:{origin.port}/; }}"
    nginx = handler(nginx=serve(None, more=app), again_after=0)
    assert refreshed(nginx, ["app/a/1"], urls=["/app/a/1"]) == ["app/a/1"]


def test_without_nginxs_config_a_url_clears_all_unless_the_key_is_given(
    serve, handler, refreshed, purge
):
    folder, key = serve("$host$request_uri"), "$host$request_uri"
    unknown = handler(nginx=folder, config="absent.conf", again_after=0)
    assert refreshed(unknown, "ab", urls=["/a"]) == ["a", "b"]
    assert "set config or key" in purge(unknown, urls=["/a"]).output
    told = handler(nginx=folder, config="absent.conf", key=key, again_after=0)
    assert refreshed(told, "ab", urls=["/a"]) == ["a"]


def test_nginxs_config_tells_where_a_url_ends(site, serve, handler, refreshed):
    (folder,) = serve("$host$request_uri$cookie_user")
    site.page("p")  # an exact match, which would hide that alice's page has another key
    nginx = handler(nginx=folder, again_after=0)
    assert refreshed(nginx, ["p", "q"], urls=["/p"], Cookie="user=alice") == ["p"]


def test_tags_come_from_both_headers(origin, serve, handler, refreshed, purge):
    origin.headers = {
        "/a": [("Cache-Tag", "product:4,menu"), ("cache-tag", "été")],
        "/b": [("X-Long", "x" * 3700), ("Surrogate-Key", "product:42 menu")],
    }
    nginx = handler(nginx=serve(None, more="proxy_buffer_size 8k;"), again_after=0)
    assert refreshed(nginx, ["c"], tags=["menu"]) == []
    assert "no cached response has a Cache-Tag" in purge(nginx, ["menu"]).output
    for tag, expected in ("product:4", "a"), ("product:42", "b"), ("été", "a"), ("menu", "ab"):
        assert refreshed(nginx, "abc", tags=[tag]) == list(expected)
    assert purge(nginx, ["menu", *map(str, range(9999))]).output == "removed 2 responses"
    assert nginx.check() == []


def test_the_tag_headers_of_other_tools_count(origin, serve, handler, refreshed):
    assert {"Cache-Tags", "X-Magento-Tags", "xkey"} <= set(TAG_HEADERS)
    origin.headers = {f"/{it}": [(it, f"menu {it}:1")] for it in TAG_HEADERS}
    nginx = handler(nginx=serve(None, more="proxy_hide_header Cache-Tags;"), again_after=0)
    for name in TAG_HEADERS:
        assert refreshed(nginx, TAG_HEADERS, tags=[f"{name}:1"]) == [name]


def test_a_tag_that_nginx_adds_itself_clears_all(serve, handler, refreshed):
    nginx = handler(nginx=serve(None, more="add_header Cache-Tag shop;"), again_after=0)
    assert refreshed(nginx, "ab", tags=["menu"]) == []
    assert refreshed(nginx, "ab", tags=["shop"]) == ["a", "b"]


def test_every_variant_goes_even_if_nginx_holds_it_open(site, origin, serve, handler, purge):
    origin.headers = {"/p": [("Vary", "Language")]}
    nginx = handler(nginx=serve(None, more=HELD_OPEN), again_after=0)
    for language in ["de", "en", "fr"] * 2:
        site.page("p", Language=language)
    origin.version = "new"
    assert purge(nginx, urls=["/p"]).output == "removed 3 responses"
    assert {site.page("p", Language=language) for language in ("fr", "en", "de")} == {"new"}


def test_fastcgi_tags_are_found_across_records_and_past_stderr(site, handler, purge):
    site.start_fpm("opcache.enable=0")
    site.start_nginx("nginx.conf", http="fastcgi_buffer_size 32k; fastcgi_buffers 8 32k;")
    tags = [f"tag:{number}" for number in range(1500)]
    script = f"<?php error_log('noise'); header('Cache-Tag: {','.join(tags)}'); echo 'old';"
    (site.root / "p.php").write_text(script)
    nginx = handler(nginx=str(site.folder / "fastcgi"), again_after=0)
    for tag in tags[0], *tags[1020:1040], tags[-1]:  # a record ends after 8 KiB
        assert site.page("p.php") == "old"
        assert purge(nginx, [tag]).output == "removed 1 response", tag


@pytest.mark.parametrize("urls", [["/slow"], []])
def test_a_response_in_flight_goes_later_even_after_a_reload(
    site, origin, serve, handler, purge, urls
):
    nginx, asked, answer = (
        handler(nginx=serve(None), again_after=0.5),
        threading.Event(),
        threading.Event(),
    )
    site.page("other")
    origin.before_answer = lambda: (asked.set(), answer.wait(30))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(site.page, "slow")
        assert asked.wait(30)
        origin.version = "new"
        (helper,) = helpers()
        assert purge(nginx, urls=urls).status == "ok"
        helper.suspend()  # so that the response lands first, however slow this machine is
        try:
            answer.set()
            assert (slow.result(), site.page("slow")) == ("old", "old")
            nginx.stop()
        finally:
            helper.resume()
    wait_for(lambda: site.page("slow") == "new")
    wait_for(lambda: not helpers())


def helpers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] if "_pages " in " ".join(child.cmdline()) else []
    return found


def test_the_index_misses_no_change(site, origin, serve, handler, refreshed, purge):
    (folder,) = serve(None, more="proxy_cache_bypass $http_bypass;")
    nginx = handler(nginx=folder, again_after=0)
    assert refreshed(nginx, "ab", tags=["x"]) == []
    origin.headers = {"/a": [("Cache-Tag", "x")]}
    site.page("a", Bypass="1")  # replaces the file
    assert refreshed(nginx, "ab", tags=["x"]) == ["a"]

    os.rename(folder, f"{folder}.old")
    subprocess.run(["cp", "-a", f"{folder}.old", folder], check=True)
    assert refreshed(nginx, "ab", tags=["x"]) == ["a"]

    for level in os.scandir(folder):
        shutil.rmtree(level)
    assert refreshed(nginx, "ab", tags=["x"]) == ["a"]

    (helper,) = helpers()
    helper.suspend()
    try:  # more notices than the kernel keeps, so that it drops the one for the new page
        with open("/proc/sys/fs/inotify/max_queued_events") as limit:
            names = [f"{folder}/.one", f"{folder}/.two"]
            Path(names[0]).touch()
            for number in range(int(limit.read()) // 2 + 1):
                os.rename(names[number % 2], names[1 - number % 2])
        site.page("c")
    finally:
        helper.resume()
    assert purge(nginx, urls=["/c"]).output == "removed 1 response"

    helper.kill()
    assert refreshed(nginx, "ab", tags=["x"]) == ["a"]


def test_the_index_keeps_up_with_more_notices_than_the_kernel_holds(site, serve, monkeypatch):
    (folder,), pages, reads = serve(None), [f"p/{it}" for it in range(40)], []
    for page in pages:
        site.page(page)
    names = [f"{folder}/.one", f"{folder}/.two"]
    Path(names[0]).touch()
    limit = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())

    def read_on_a_busy_site(path):
        reads.append(path)
        for number in range(limit // len(pages) // 2 * 2):  # two notices each
            os.rename(names[number % 2], names[1 - number % 2])
        return read_page(path)

    monkeypatch.setattr(nginx_index, "read_page", read_on_a_busy_site)
    index = nginx_index.Index()
    for _ in range(2):
        index.update(folder)
    index.watcher.close()
    assert len(reads) == len(index.pages) == len(pages)


def test_a_whole_clear_as_nginxs_user_leaves_other_files(other_user, serve, handler, refreshed):
    (folder,) = serve(None)
    other = Path(folder, "0" * 32)
    other.write_text("not nginx's")
    nginx = handler(nginx=folder, user=other_user.pw_name, again_after=0)
    assert refreshed(nginx, "ab") == ["a", "b"]
    assert [it.uids().real for it in helpers()] == [other_user.pw_uid]
    assert other.read_text() == "not nginx's"


def test_a_users_unit_purges_for_the_agent(
    site, other_user, serve, handler, refreshed, purge, monkeypatch
):
    (folder,), address = serve(None), str(site.folder / other_user.pw_name)
    monkeypatch.setenv("DISTRIB_USER_SOCKETS", str(site.folder))
    monkeypatch.setattr(client, "_is_theirs", lambda folder: True)  # root never needs it
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        nginx = handler(nginx=folder, again_after=0)
        with listener.accept()[0] as connection:
            argv = [sys.executable, "-I", "-m", "distrib.handlers.runtime.user_unit"]
            service = subprocess.Popen(argv, stdin=connection, user=other_user.pw_uid, cwd="/")
    for page in "ab":
        assert refreshed(nginx, "ab", urls=[f"/{page}"]) == [page]
    nginx.stop()
    assert service.wait(30) == 0
    assert "the unit for the user nobody failed" in purge(nginx).error


def test_a_folder_that_is_no_cache_is_named(tmp_path, handler, purge):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").touch()
    assert "holds other files" in purge(handler(nginx="site")).output
    assert "and no cache" in handler(nginx="site").check()[0]
    assert "missing_ok" in purge(handler(nginx="gone")).error
    assert purge(handler(nginx="gone", missing_ok=True)).status == "ok"
    assert "no folder" in handler(nginx="site/index.html").check()[0]


@pytest.mark.parametrize(
    ("key", "form"),
    [
        ("$scheme://${host}${request_uri}", "exact"),
        ("$uri$is_args$args$slice_range", "exact"),
        ("$host$request_uri:$cookie_a", "exact"),
        ("$host${request_uri}_$cookie_a", "loose"),
        ("$host$request_uri$cookie_a", "loose"),
        ("$host$uri", "loose"),
        ("$HOST$Request_URI", "exact"),
        ("$host$uri$is_args$args_of_ours", "loose"),
        ("$http_accept$request_uri", "buried"),
        ("$host$cookie_session$request_uri", "buried"),
        ("$hostile$request_uri", "buried"),
        ("v1/$host$request_uri", "buried"),
        ("$host$request_uri_of_ours", "opaque"),
        ("$cookie_a", "opaque"),
    ],
)
def test_a_keys_form(key, form):
    assert nginx_keys.judge(key).form == form


PASS = "proxy_cache a; proxy_pass http://app;"
AFTER_M = f"proxy_cache_key $m$host$request_uri; location / {{ {PASS} }}"


@pytest.mark.parametrize(
    ("server", "form"),
    [
        (f"location / {{ {PASS} }}", "exact"),
        (f"location / {{ try_files $uri $uri/ @app; }} location @app {{ {PASS} }}", "exact"),
        (f"rewrite ^/a /b permanent; error_page 500 /50x.html; location / {{ {PASS} }}", "exact"),
        (f"location / {{ {PASS} }} }} server {{ rewrite ^/a /b;", "exact"),
        (f"location ~ \\.php$ {{ {PASS} }}", "loose"),
        (f"location /a {{ if ($arg_b) {{ rewrite ^ /b; }} }} location / {{ {PASS} }}", "opaque"),
        (f"location /a {{ try_files $uri /index.php; }} location / {{ {PASS} }}", "opaque"),
        (f"error_page 404 = /index.php; location / {{ {PASS} }}", "opaque"),
        (f"location /files/ {{ internal; {PASS} }}", "opaque"),
        (f"location /f/ {{ internal; try_files $uri @a; }} location @a {{ {PASS} }}", "opaque"),
        (f"location = /auth {{ internal; proxy_pass http://a; }} location / {{ {PASS} }}", "exact"),
        (f"location / {{ set $args ''; {PASS} }}", "opaque"),
        ("location ^~ /app/ { proxy_cache a; proxy_pass http://app/; }", "opaque"),
        ("location / { proxy_cache $zone; proxy_pass $upstream; }", "opaque"),
        (f"location / {{ proxy_cache_key $made_elsewhere; {PASS} }}", "opaque"),
        (f"rewrite ^ /b; proxy_cache_key '$host$request_uri'; location / {{ {PASS} }}", "exact"),
        (f"unknown_module on; location / {{ {PASS} }}", "opaque"),
        (f"location / {{ rewrite_by_lua_file a.lua; {PASS} }}", "opaque"),
        (f"set $k $host$request_uri; proxy_cache_key $k; location / {{ {PASS} }}", "exact"),
        (f"set $m ''; if ($a) {{ set $m m_; }} {AFTER_M}", "exact"),
        (f"set $m ''; if ($a) {{ set $m $document_root; }} {AFTER_M}", "buried"),
        (f"set $m ''; auth_request_set $m $upstream_http_a; {AFTER_M}", "buried"),
        (f"set $m ''; location ~ (?<m>.*) {{ }} {AFTER_M}", "buried"),
        (f"}} map $a $m {{ default 0; ~(.*) $1; }} server {{ {AFTER_M}", "buried"),
        (f"}} map $a $m {{ default 0; ~Mobile 1; }} server {{ {AFTER_M}", "exact"),
        (f"}} upstream app {{ keepalive 8 local; }} server {{ location / {{ {PASS} }}", "exact"),
        (f"location / {{ # proxy_cache_key $uri;\n {PASS} }}", "exact"),
        ("location / { proxy_cache other; proxy_pass http://app; }", None),
        (f"include absent.conf; location / {{ {PASS} }}", None),
    ],
)
def test_the_config_tells_the_form(tmp_path, server, form):
    (tmp_path / "nginx.conf").write_text("http { include sites/*; }")
    (tmp_path / "sites").mkdir()
    (tmp_path / "sites/shop").write_text(
        f"proxy_cache_path /c/proxy keys_zone=a:1m; server {{ {server} }}"
    )
    config = read_config(tmp_path / "nginx.conf", Path("/c"))
    assert (config and config.key.form) == form


@pytest.mark.parametrize("end", ["", ":"])
def test_the_default_key_of_an_upstream_on_a_unix_socket(site, origin, handler, purge, end):
    socket_path, folder = site.folder / "app.sock", site.folder / "pages"
    site.start_nginx(
        http=f"""proxy_cache_path {folder} keys_zone=z:1m;
        server {{
            listen 127.0.0.1:{site.port}; proxy_cache z; proxy_cache_valid 200 1h;
            location / {{ proxy_pass http://unix:{socket_path}{end}; }}
        }}
        server {{
            listen unix:{socket_path};
            location / {{ proxy_pass http://127.0.0.1:{origin.port}; }}
        }}"""
    )
    assert (site.page("p/4"), site.page("p/42")) == ("old", "old")
    origin.version = "new"
    assert purge(handler(nginx=str(folder), again_after=0), urls=["/p/4"]).status == "ok"
    assert (site.page("p/4"), site.page("p/42")) == ("new", "old")
