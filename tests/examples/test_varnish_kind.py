"""The `varnish` kind against a real Varnish."""

from contextlib import closing
from http.client import HTTPConnection

import pytest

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
    "%83%41",
    "blog/1",
    "blog/2",
    "x" * 2000,
]


def test_a_purge_bans_its_objects_and_no_others(site, origin, handler, purge):
    origin.headers = {
        "/p/4": [("Cache-Tag", "product:4,menu"), ("Cache-Tag", "été")],
        "/p/42": [("Surrogate-Key", f"product:42 menu {ODD_TAG}")],
    }
    site.start_varnish((EXAMPLES / "varnish.vcl").read_text(), origin)
    varnish = handler(varnish=f"http://127.0.0.1:{site.control_port}", again_after=0)

    def refreshed(tags=(), urls=()):
        for page in PAGES:
            site.page(page)
        origin.version += "+"
        assert varnish.check() == []
        outcome = purge(varnish, tags, urls)
        assert outcome.status == "ok", outcome
        return [page for page in PAGES if site.page(page) == origin.version]

    assert refreshed(["product:4"]) == refreshed(["été"]) == ["p/4"]
    assert refreshed(["product:4,product:42"]) == ["p/4", "p/42"]
    assert refreshed(urls=["/%83%41"]) == ["%83%41"]
    assert refreshed([ODD_TAG]) == ["p/42"]
    assert refreshed([".*", "x || obj.status != 0", '"', "\\"], ["/.+x", "/p/4 && a"]) == []
    assert refreshed([*(f"product:{n}" for n in range(100, 10_099)), "menu"]) == ["p/4", "p/42"]
    assert refreshed(urls=["https://shop.example", "/p/4#top"]) == ["", "p/4"]
    assert refreshed(urls=["/s?q=a%20b", "/café"]) == ["s?q=a+b", "caf%C3%A9"]
    assert refreshed(urls=["/s", "/blog/*"]) == ["s?q=a+b", "s?q=c", "blog/1", "blog/2"]
    assert refreshed(urls=[f"/{PAGES[-1]}", "/" * 9 + "é/" * 1000]) == PAGES[-1:]
    assert refreshed([f"{n:0200}" for n in range(10_000)]) == refreshed() == PAGES
    assert purge(varnish, "ab", ["/"]).output == "banned 2 tags and 1 URL"

    public = handler(varnish=f"http://127.0.0.1:{site.port}")
    assert "not the listener named distrib" in purge(public).error
    with closing(HTTPConnection("127.0.0.1", site.port)) as visitor:
        visitor.request("GET", "/p/4")
        assert "distrib" not in str(visitor.getresponse().headers).lower()


def test_objects_from_before_the_snippet_and_in_flight_go_too(site, origin, handler, purge):
    vcl = (EXAMPLES / "varnish.vcl").read_text()
    unmarked = 'sub vcl_backend_response { if (bereq.url == "/early") { return (deliver); } }\n'
    site.start_varnish(vcl.replace("sub vcl_recv", f"{unmarked}sub vcl_recv", 1), origin)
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
