"""The views of how the fleet stands. They need no script, so no browser either."""

import html
import re

import msgspec
import pytest
from msgspec.structs import replace

from connector.browser import Session
from connector.conftest import Connector
from distrib.fleet.control.tallying import Tallier
from distrib.fleet.model.instances import Registration
from distrib.fleet.model.results import Result
from distrib.fleet.store import topics
from distrib.fleet.store.broadcasts import record_draft
from distrib.fleet.store.results import result_draft
from distrib.registry.store import Draft
from support.clocks import WallClock
from support.cluster import gated
from support.nodes import VERSION, catch_up, deploy, succeed
from support.waiting import wait_for

FRAGILE = 'if [ -e "full$0" ]; then echo "step 1"; echo "disk is full"; exit 2; fi'
DEPLOY = {"deploy": {"run": ["sh", "-c", FRAGILE, ""], "args": VERSION}}


def part(page, name):
    """The markup from the element of that id up to the next one with an id of its kind."""
    kind = name.partition("-")[0]
    found = re.search(
        rf'<(\w+) id="{name}"(.*?)(</\1>\s*(<\1 id="{kind}|</[tu])|</main>)', page, re.S
    )
    return found[2].partition(">")[2] if found else ""


def text(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup.replace("</p>", " "))).split())


def rest(markup):
    """The text and the address of each link to the rest of a list."""
    found = re.findall('<a class="more" href="([^"#]*)[^>]*>([^<]*)', markup)
    return {words: html.unescape(address) for address, words in found}


def rows(page):
    return re.findall('<tr id="node-([^"]+)', page)


def shows(session, path, name, words):
    wait_for(lambda: words in text(part(session.ask(path).data, name)), what=f"{words} in {name}")
    return session.ask(path).data


def register(cluster, name, **facts):
    """A node with no agent, which stays live."""
    registration = Registration(1, 3600, handlers=["clearCache", "ping"], **facts)
    body = msgspec.json.encode(registration)
    cluster.fleet.store.sql.put([Draft([topics.INSTANCES], name, body, owner=name)])


def test_a_node_is_named_with_its_cause_until_it_has_recovered(cluster):
    def deploy_on(name, version):
        return cluster.fleet.broadcast("deploy", {"version": version}, to=name)

    blocking = {"deploy": DEPLOY["deploy"] | {"block_traffic": 0.01}}
    _, broken = cluster.nodes(2, blocking, instance={"serving_file": "serving", "heartbeat": 0.5})
    connector = Connector(cluster)
    ci, monitor, cms = (Session(connector, it) for it in ("ci", "monitor", "cms"))
    succeed(deploy(cluster, "v1", batch=1))
    shows(ci, "/", "node-web-2", "deploy version=v1 up to date")
    shows(ci, "/", "health", "All is well")

    (broken.folder / "full").touch()
    assert not deploy_on("web-2", "v2").wait().ok
    succeed(deploy_on("web-1", "v1"))
    cause = "deploy version=v2 failed: disk is full (exit code 2)"
    shows(ci, "/", "health", "1 node needs attention")
    page = shows(ci, "/", "concerns", f"web-2 {cause} Out of the load balancer")
    assert rows(page) == ["web-2", "web-1"]
    assert "failing out of load balancer" in text(part(page, "node-web-2"))
    assert cause in text(ci.ask("/nodes/web-2").data)
    for session, words in (monitor, "web-2 deploy failed"), (cms, "web-2 A command failed"):
        page = shows(session, "/", "concerns", words)
        assert not re.search("disk is full|version=v2|/activity/", page)
        assert "may not see 1 retained command" in text(session.ask("/retained").data)

    (broken.folder / "full").unlink()
    succeed(deploy_on("web-2", "v2"))
    shows(ci, "/", "concerns", "web-2 On another release: last ran deploy version=v2, while new")
    succeed(deploy_on("web-2", "v1"))
    shows(ci, "/", "health", "All is well")


def test_nodes_that_reject_lag_or_stop_and_a_paused_rollout(cluster):
    settings = {"instance": {"heartbeat": 0.3}}
    stuck = cluster.node("web-1", {"clearCache": gated(), **DEPLOY}, start=False, **settings)
    stuck.open_gate()
    stuck.start()
    catch_up(stuck).close_gate()
    cluster.node("web-2", {"deploy": {"run": ["true"]}}, **settings)
    stopped = cluster.node("web-3", **settings)
    ci, fleet = Session(Connector(cluster), "ci"), cluster.fleet
    rollout = fleet.broadcast("ping", batch=1, pause="manual")
    rollout.wait()
    stopped.stop()
    fleet.purge(["a"])
    fleet.broadcast("deploy", {"version": "v1"}, to="web-2")
    for words in (
        "web-1 Behind on purges",
        "web-2 deploy was rejected",
        "web-3 Its agent is stopped",
        "ping Paused: after wave 1 of 3",
    ):
        shows(ci, "/", "concerns", words)
    shows(ci, "/", "health", "3 nodes and 1 other thing need attention")
    shows(ci, "/", "node-web-1", " s behind")
    shows(ci, "/activity", f"entry-{rollout.id}", "paused: needs a resume")


def test_every_cut_gives_the_true_count_and_leads_to_the_rest(cluster):
    for n in range(1, 21):
        problem = f"disk: {n if n < 13 else 'many'} bad blocks"
        register(cluster, f"web-{n}", labels={"rack": str(n % 8)}, problems=[problem])
    fleet, ci = cluster.fleet, Session(Connector(cluster), "ci")
    page = ci.ask("/").data
    links = rest(page)
    assert "20 nodes need attention" in text(page)
    assert rows(ci.ask(links["and 4 more of 8 nodes"]).data) == [f"web-{n}" for n in range(13, 21)]
    assert ci.ask(links["and 3 more of 13"]).data.count('<li id="concern-') == 13
    assert ci.ask(links["and 2 more of 8"]).data.count('id="choice-label') == 8

    fleet.broadcast("clearCache", retain=True)
    whole = ci.ask(rest(ci.ask("/retained").data)["and 14 more of 20"]).data
    assert whole.count('href="/nodes/') == 20

    for n in range(7):
        fleet.purge([f"t{n}"], key=f"k{n}", **({"to": "web-1"} if n % 2 else {}))
    page = ci.ask("/activity").data
    assert page.count(">purge</a>") == 5
    assert ci.ask(rest(page)["and 2 more of 7 purges"]).data.count(">purge</a>") == 7


def test_filters_add_up_and_match_as_the_cli_does(cluster):
    register(cluster, "web-1", labels={"role": "web", "zone": "a"}, version="0.0.9")
    register(cluster, "web-2", labels={"role": "web", "zone": "b"}, version="0.2.0", stopped=True)
    register(cluster, "latest", labels={"role": "webhook", "zone": "a"}, version="0.2.0")
    ci = Session(Connector(cluster), "ci")
    for search, found in {
        "late": ["web-2"],
        "0.0.9": ["web-1"],
        "web-*": ["web-2", "web-1"],
        "role%3Dweb": ["web-2", "web-1"],
        "role!%3Dweb+zone%3Da": ["latest"],
        "stopped": ["web-2"],
    }.items():
        assert rows(ci.ask(f"/?q={search}").data) == found, search
    assert "is no condition" in ci.ask("/?q=%3Dweb").data
    chip = re.search(
        'id="choice-label-zone%3Da" [^>]*href="([^"]+)', ci.ask("/?label=role%3Dweb").data
    )
    assert rows(ci.ask(html.unescape(chip[1])).data) == ["web-1"]

    senders = "token:ops", "ops@laptop", "ops", "devops"
    sent = [cluster.fleet.broadcast("ping", sender=it).id for it in senders]
    assert re.findall(r'id="entry-(\w+)', ci.ask("/activity?sender=ops").data) == sent[2::-1]


def test_a_nodes_history_is_found_behind_other_nodes_tasks(cluster):
    register(cluster, "web-1")
    fleet, sql = cluster.fleet, cluster.fleet.store.sql
    answered, waiting = fleet.broadcast("ping"), fleet.broadcast("clearCache")
    sql.put([result_draft(answered.id, Result("web-1", "ok"), 2**60)])
    sql.remove(fleet.store.messages.in_inbox("web-1", [answered.id]))
    task = fleet.submit("ping", queue="jobs").record
    ids = [sql.new_key(sql.now()) for _ in range(10_000)]
    sql.put([record_draft(replace(task, command=replace(task.command, id=it))) for it in ids])
    sql.put([result_draft(it, Result("worker-1", "ok"), 2**60) for it in ids])
    page = Session(Connector(cluster), "ci").ask("/nodes/web-1").data
    assert re.findall(r'id="entry-(\w+)', page) == [waiting.id, answered.id]
    assert [it.id for it in fleet.history(node="worker-1", limit=100)] == ids[:-101:-1]


def test_a_queue_lists_its_tasks(cluster):
    worker = cluster.node(handlers={"slow": gated()}, instance={"queues": ["jobs"]})
    fleet, connector = cluster.fleet, Connector(cluster)
    running = fleet.submit("slow", queue="jobs")
    worker.wait_at_gate()
    delayed = fleet.submit("slow", queue="jobs", delay=600)
    waiting = fleet.submit_many("slow", [{}] * 50, queue="jobs")
    ci = Session(connector, "ci")
    assert 'href="/queues/jobs"' in ci.ask("/queues").data
    page = ci.ask("/queues/jobs").data
    assert "running web-1" in text(part(page, f"task-{running.id}"))
    later = ci.ask(re.search('id="later" [^>]*href="([^"]+)', page)[1]).data
    assert re.findall(r'id="task-(\w+)', page + later)[1:-1] == sorted(it.id for it in waiting)
    assert "delayed" in text(part(later, f"task-{delayed.id}"))
    assert "/activity/" not in Session(connector, "cms").ask("/queues/jobs").data


# SQLite would take its time from the agents' false clock.
@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
def test_each_entry_of_a_schedule_has_its_row_and_names_its_nodes(cluster, tmp_path):
    clock, job = WallClock(tmp_path / "clock"), {"run": ["sh", "-c", FRAGILE, "{disk}"]}
    entries = [{"cron": "0 3 * * *", "command": "slow", "args": {"disk": it}} for it in "ab"]
    handlers = {"slow": job | {"args": {"disk": {}}}}
    nodes = cluster.nodes(2, handlers, **clock.options, schedule=entries)
    (nodes[1].folder / "fulla").touch()
    connector = Connector(cluster)
    ci, cause = Session(connector, "ci"), "web-2 slow disk=a failed: disk is full"
    clock.set("03:00:01")
    succeed(cluster.fleet.broadcast("ping"))

    def entry(disk):
        rows = re.findall('<tr id="schedule-.*?</tr>', ci.ask("/schedules").data, re.S)
        return next(text(it) for it in rows if f">disk={disk}<" in it)

    wait_for(lambda: cause in entry("a") and " ok " in entry("b"))
    shows(ci, "/", "concerns", cause)
    assert "may not see 2 schedules" in text(Session(connector, "cms").ask("/schedules").data)
    assert "/activity" not in part(
        Session(connector, "monitor").ask("/schedules").data, "schedules"
    )
    for node in nodes:
        node.stop()
    wait_for(lambda: "all down web-1 web-2" in entry("a"))
    assert cause in entry("a")


def test_a_large_fleets_counts_are_kept_until_a_result_is_corrected(cluster):
    names = [f"web-{n}" for n in range(100)]
    for name in names:
        register(cluster, name)
    fleet, store = cluster.fleet, cluster.fleet.store
    sent = fleet.broadcast("ping")
    store.sql.put([result_draft(sent.id, Result(it, "ok"), 2**60) for it in names[1:]])
    fleet.cancel(sent.id)
    Tallier(store, is_bulk=False).step()
    assert (
        store.results.summary(sent.id) == fleet.history()[0].statuses == {"ok": 99, "cancelled": 1}
    )
    assert fleet.history(node="web-0")[0].result.status == "cancelled"
    assert fleet.history(failed=True) == []
    store.results.correct(sent.id, Result("web-0", "failed"))
    assert fleet.history()[0].statuses == {"ok": 99, "failed": 1}
