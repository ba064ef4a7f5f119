"""A response that was in flight during a purge goes too, even if the agent ends first."""

from contextlib import suppress

import psutil
import pytest

from support.nodes import catch_up, succeed
from support.waiting import wait_for


@pytest.fixture(params=["nginx", "varnish"])
def node(request, site, origin, sqlite_cluster):
    """Its cache holds the page `slow`, which was being computed during a purge."""
    if request.param == "nginx":
        site.start_nginx(
            http=f"""proxy_cache_path pages keys_zone=z:1m;
            server {{
                listen 127.0.0.1:{site.port}; proxy_cache z; proxy_cache_valid 200 1h;
                location / {{ proxy_pass http://127.0.0.1:{origin.port}; }}
            }}"""
        )
        keys = {"nginx": site.folder / "pages", "config": site.folder / "main.conf"}
    else:
        site.start_varnish(origin=origin)
        keys = {"varnish": f"http://127.0.0.1:{site.control_port}"}
    node = catch_up(sqlite_cluster.node(handlers={"clearCache": keys | {"again_after": 2}}))

    def purge_meanwhile():
        origin.version, origin.before_answer = "new", lambda: None
        site.purge(urls="/slow")

    origin.before_answer = purge_meanwhile
    assert site.page("slow") == "old"
    return node


def end_helpers(children):
    """As systemd does with what is left of a service."""
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()


def test_a_stop_waits_for_it(site, node):
    children = psutil.Process(node.pid).children()
    assert node.stop() == 0
    end_helpers(children)
    assert site.page("slow") == "new"


def test_the_first_whole_clear_after_a_restart_is_repeated_too(site, origin, node):
    assert node.stop() == 0
    catch_up(node.start())

    def clear_meanwhile():
        origin.version, origin.before_answer = "newer", lambda: None
        succeed(node.cluster.fleet.broadcast("clearCache"))

    origin.before_answer = clear_meanwhile
    assert site.page("other") == "new"
    wait_for(lambda: site.page("other") == "newer")


def test_after_a_crash_the_next_agent_clears_the_cache(site, node):
    children = psutil.Process(node.pid).children()
    node.kill()
    end_helpers(children)
    node.start()
    wait_for(lambda: site.page("slow") == "new")
