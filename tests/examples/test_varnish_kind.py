"""The `varnish` kind against a real Varnish."""

from contextlib import closing
from http.client import HTTPConnection

import pytest

from distrib.common.grammar import TAG_HEADERS
from distrib.errors import ConfigError
from support.configs import EXAMPLES
from support.waiting import wait_for

ODD_TAG = r'a"b\c.*|(x)&&{y}'
PAGES = [
    "",
    "p/4",
    "p/42",
    "s?q=a+b",
    "s?q=c",
    "caf%C3%A9",
    "blog/1",
    "blog/2",
    "x" * 2000,
]
VCL = (EXAMPLES / "varnish.vcl").read_text()
# What the agent relies on in the previous varnish.vcl.
OLDER_VCL = """
    vcl 4.1;
    import std;
    backend default { .host = "127.0.0.1"; .port = "8000"; }
    sub vcl_recv {
        if (req.method == "DISTRIB" && (!req.http.Distrib-Ban || std.ban(req.http.Distrib-Ban))) {
            return (synth(200));
        }
    }
    sub vcl_synth { set resp.body = "distrib: ok"; return (deliver); }
    sub vcl_backend_response { set beresp.http.Distrib-Marked = "1"; }
"""
SITE_VCL = r"""
    sub vcl_recv {
        if (req.method == "PURGE" && req.http.Key == "secret") { return (purge); }
        if (req.url ~ "^/moved/") {
            set req.url = regsub(req.url, "^/moved", "");
            return (restart);
        }
        set req.url = std.querysort(regsub(req.url, "^/alias/", "/"));
        set req.url = regsub(regsub(req.url, "[?&]utm=.*", ""), "width=3..", "width=300");
    }
    sub vcl_hash {
        if (req.url ~ "(?i)^/case") {
            hash_data(std.tolower(regsub(req.url, "\?.*", "")));
            return (lookup);
        }
    }
    sub vcl_backend_response {
        if (bereq.url == "/unvaried") { unset beresp.http.Vary; }
    }
"""


@pytest.fixture
def start(site, origin, handler, purge):
    """Starts Varnish. Gives a function that purges, and lists which of `pages` that refreshed."""

    def start(vcl, pages):
        site.start_varnish(vcl, origin)
        varnish = handler(varnish=f"http://127.0.0.1:{site.control_port}", again_after=0)

        def refreshed(tags=(), urls=(), pages=pages):
            for page in pages:
                site.page(page)
            origin.version += "+"
            assert varnish.check() == []
            outcome = purge(varnish, tags, urls)
            assert outcome.status == "ok", outcome
            return [page for page in pages if site.page(page) == origin.version]

        return refreshed

    return start


def test_a_purge_bans_its_objects_and_no_others(site, origin, handler, purge, start):
    origin.headers = {
        "/p/4": [("Cache-Tag", "product:4,menu"), ("Cache-Tag", "été")],
        "/p/42": [("Surrogate-Key", f"product:42 menu {ODD_TAG}")],
    }
    refreshed = start(VCL, PAGES)

    assert refreshed(["product:4"]) == refreshed(["été"]) == ["p/4"]
    assert refreshed(["product:4,product:42"]) == ["p/4", "p/42"]
    assert refreshed([ODD_TAG]) == ["p/42"]
    assert refreshed([".*", "x || obj.status != 0", '"', "\\"], ["/.+x", "/p/4 && a"]) == []
    assert refreshed([*(f"product:{n}" for n in range(100, 10_099)), "menu"]) == ["p/4", "p/42"]
    assert refreshed(urls=["https://shop.example", "/p/4#top"]) == ["", "p/4"]
    assert refreshed(urls=["/s?q=a%20b", "/café"]) == ["s?q=a+b", "caf%C3%A9"]
    assert refreshed(urls=["/s", "/blog/*"]) == ["s?q=a+b", "s?q=c", "blog/1", "blog/2"]
    assert refreshed(urls=[f"/{PAGES[-1]}", "/" * 9 + "é/" * 1000]) == PAGES[-1:]
    assert refreshed([f"{n:0200}" for n in range(10_000)]) == refreshed() == PAGES
    varnish = handler(varnish=f"http://127.0.0.1:{site.control_port}", again_after=0)
    assert purge(varnish, "ab", ["/"]).output == "banned 2 tags and 1 URL"

    public = handler(varnish=f"http://127.0.0.1:{site.port}")
    assert "not the listener named distrib" in purge(public).error
    with closing(HTTPConnection("127.0.0.1", site.port)) as visitor:
        visitor.request("GET", "/p/4")
        assert "distrib" not in str(visitor.getresponse().headers).lower()


def test_the_usual_tag_headers_count_and_no_amount_of_tags_hides_an_object(origin, start):
    origin.headers = {f"/{it}": [(it, "a b"), (it, f"c,{it}")] for it in TAG_HEADERS}
    lines = [("Cache-Tag", ",".join(f"p{n}-{it:04}" for it in range(950))) for n in range(4)]
    origin.headers |= {"/30KB": lines, "/7KB": lines[:1]}
    refreshed = start(VCL, ["30KB", "7KB"])

    for header in TAG_HEADERS:
        assert refreshed([header], pages=TAG_HEADERS) == [header]
    assert refreshed(["b"], pages=TAG_HEADERS) == list(TAG_HEADERS)
    assert refreshed(["p3-0949"]) == refreshed(urls=["/30KB"]) == refreshed(["other"]) == ["30KB"]
    assert refreshed(["p0-0949"]) == ["30KB", "7KB"]


def test_a_site_in_vcl_4_0_keeps_its_rewrites_and_its_purge_rule(site, origin, start):
    origin.headers = {"/p": [("Cache-Tag", "p"), ("Vary", "Accept-Language")]}
    refreshed = start(VCL.replace("vcl 4.1;", "vcl 4.0;") + SITE_VCL, ["other"])

    # Each pair shares a hash. The first of it fills the cache, and the second is purged.
    for pair in (
        ("p", "moved/p"),
        ("p", "alias/p"),
        ("moved/p", "alias/p"),
        ("p", "p?utm=1"),
        ("s?a=1&b=2", "s?b=2&a=1"),
        ("s?a=1&utm=1", "s?a=1&utm=2"),
        ("i?width=300", "i?width=302"),
        ("unvaried", "alias/unvaried"),
        ("case", "CASE"),
        ("case?v=1", "case?v=2"),
    ):
        for first, second in (pair, pair[::-1]):
            refreshed()
            fresh = refreshed(urls=[f"/{second}"], pages=[first, second, "other"])
            assert second in fresh and "other" not in fresh, (first, second)
    sorted_pages = ["s?a=1&b=2", "s?a=1&b=3"]
    assert refreshed(urls=["/s?b=2&a=1"], pages=sorted_pages) == sorted_pages[:1]
    pages = ["p", "moved/p", "alias/p"]
    assert refreshed(["p"], pages=pages) == pages
    assert refreshed(["other"], pages=pages) == []
    with closing(HTTPConnection("127.0.0.1", site.port)) as visitor:
        visitor.request("GET", "/p")
        assert visitor.getresponse().headers["Vary"] == "Accept-Language"

    origin.version = "new"
    assert site.request(site.port, "/p", "PURGE")[0] == 403
    assert site.page("p") != "new"
    assert site.request(site.port, "/p", "PURGE", {"Key": "secret"})[0] == 200
    assert {site.page(it) for it in pages} == {"new"}


def test_a_304_without_the_tags_does_not_hide_the_object(site, origin, start):
    origin.headers = {"/p": [("Cache-Tag", "p"), ("ETag", '"1"')]}
    revalidating = """
        sub vcl_backend_fetch { if (bereq.http.If-None-Match) { set bereq.url = "/304"; } }
        sub vcl_backend_response {
            unset beresp.http.Cache-Tag;
            if (!beresp.was_304) { set beresp.ttl = 0.1s; set beresp.grace = 1h; }
        }
    """
    asked = []

    def not_modified(request):
        asked.append(request.path)
        if request.path == "/304":
            request.send_response(304)
            request.end_headers()
        else:
            answer(request)

    pages = origin.server.RequestHandlerClass
    answer, pages.do_GET = pages.do_GET, not_modified
    refreshed = start(VCL + revalidating, ["p"])
    wait_for(lambda: site.page("p") and "/304" in asked)
    assert refreshed(["p"]) == ["p"]


def test_no_cached_url_makes_a_ban_too_costly_for_varnish(start):
    odd = ["/" * 18_500, "%2f" * 600, "%" + "25" * 900, "%70/4", "%83%41"]
    costly = ["s?" + "-" * 2040, "s?" + "///-" * 510, "s?" + "a=&" * 680]
    refreshed = start(VCL, [*odd, *costly, "other"])

    # A panic would empty the cache, and so refresh the last page too.
    assert refreshed(urls=[f"/{n}*" for n in range(310)]) == odd
    for query in ("-" * 290 + "=", "/-" * 145 + "=", "a=&" * 95 + "b=", "a=&" * 95 + "a=1"):
        assert "other" not in refreshed(urls=[f"/s?{query}"])
    assert refreshed(["a"]) == []


def test_an_older_vcl_gets_a_whole_ban_and_the_step_to_take(site, origin, handler, purge):
    site.start_varnish(OLDER_VCL, origin)
    varnish = handler(varnish=f"http://127.0.0.1:{site.control_port}", again_after=0)
    for scope in ({"tags": ["a"]}, {"urls": ["/other"]}, {}):
        site.page("p")
        origin.version += "+"
        outcome = purge(varnish, **scope)
        assert (outcome.status, site.page("p")) == ("ok", origin.version)
        assert outcome.output == f"banned everything; {varnish.check()[0]}"
    assert "load the current one" in outcome.output


def test_objects_from_before_the_snippet_and_in_flight_go_too(site, origin, handler, purge):
    unmarked = 'sub vcl_backend_response { if (bereq.url == "/early") { return (deliver); } }\n'
    site.start_varnish(VCL.replace("sub vcl_recv", f"{unmarked}sub vcl_recv", 1), origin)
    assert (site.page("early"), site.page("late")) == ("old", "old")
    origin.version = "new"
    varnish = handler(varnish=f"http://127.0.0.1:{site.control_port}", again_after=0.5)
    assert purge(varnish, ["a"]).status == "ok"
    assert (site.page("early"), site.page("late")) == ("new", "old")

    def purge_meanwhile():
        origin.version, origin.before_answer = "newer", lambda: None
        purge(varnish, urls=["/slow"])

    origin.before_answer = purge_meanwhile
    assert site.page("slow") == "new"
    wait_for(lambda: site.page("slow") == "newer")


def test_a_varnish_without_the_snippet_fails_though_the_site_says_200(site, origin, handler, purge):
    varnish = handler(varnish=f"http://127.0.0.1:{site.control_port}")
    assert "start Varnish" in varnish.check()[0]
    site.start_varnish('vcl 4.1; backend b { .host = "127.0.0.1"; .port = "8000"; }', origin)
    outcome = purge(varnish, ["a"])
    assert outcome.status == "failed" and "status 200" in outcome.error
    assert "varnish.vcl" in varnish.check()[0]


def test_an_address_that_is_no_url_is_refused(handler):
    with pytest.raises(ConfigError, match="must be a URL"):
        handler(varnish="127.0.0.1:6091")
