"""`[purges] after` runs once for the fleet, and never leaves a cache in front of it stale."""

import json
import sqlite3
from contextlib import closing

import pytest

from distrib.fleet.model.scopes import Scope
from distrib.fleet.store import topics
from distrib.fleet.store.forwarding import Missed
from distrib.registry.store import Draft
from support.cluster import gated
from support.nodes import QUICK, catch_up, problems, succeed, wait_for_state
from support.waiting import wait_for

WHOLE = {"tags": [], "urls": [], "everything": True}
#: Adds its JSON to one file, unless the file `down` is beside that.
FORWARD = 'test ! -e "$0/down" && echo "$(cat)" >> "$0/forwarded"'
HELD = {"clearCache": gated()}
BREAKABLE = {"clearCache": {"run": ["test", "!", "-e", "broken"]}}


def start(cluster, name="web-1", handlers=None, **settings):
    after = {"after": {"run": ["sh", "-c", FORWARD, cluster.folder]}, **settings}
    node = cluster.node(name, handlers, start=False, purges=after, instance=QUICK)
    node.open_gate()
    node.start()
    return catch_up(node)


def forwarded(cluster, count=0):
    def read():
        path = cluster.folder / "forwarded"
        return [json.loads(it) for it in path.read_text().split("\n")[:-1]] if path.exists() else []

    wait_for(lambda: len(read()) >= count)
    return read()


def tags(*names):
    return {"tags": [*names], "urls": [], "everything": False}


def test_each_kind_of_purge_is_forwarded_once(cluster):
    first, fleet = start(cluster), cluster.fleet
    start(cluster, "web-2")
    fleet.purge(tags=["a"], urls=["/p/*"])
    assert forwarded(cluster, 1) == [{"tags": ["a"], "urls": ["/p/*"], "everything": False}]
    fleet.cancel(fleet.broadcast("clearCache", delay=0.5).id)
    many = [f"tag-{n}" for n in range(400)]  # more than a record holds
    fleet.purge(tags=many, to=[first.id])
    forwarded(cluster, 2)
    fleet.broadcast("clearCache")
    forwarded(cluster, 3)
    start(cluster, "web-3", {"clearCache": {"signed": True}})  # it clears, and reads no log
    fleet.purge(tags=["last"])
    assert forwarded(cluster, 4)[1:] == [tags(*many), WHOLE, tags("last")]
    wait_for(lambda: not fleet.store.sql.count(topics.UNFORWARDED))
    assert len(forwarded(cluster)) == 4


@pytest.mark.parametrize("options", [{}, {"to": ["web-*"]}], ids=["log", "inbox"])
def test_it_waits_for_the_slowest_node(sqlite_cluster, options):
    start(sqlite_cluster)
    slow, fleet = start(sqlite_cluster, "web-2", HELD), sqlite_cluster.fleet
    slow.close_gate()
    fleet.purge(tags=["held"], **options)
    fleet.purge(tags=["passes"], to=["web-1"])
    assert forwarded(sqlite_cluster, 1) == [tags("passes")]
    slow.open_gate()
    assert forwarded(sqlite_cluster, 2)[1:] == [tags("held")]


@pytest.mark.parametrize("options", [{}, {"to": ["web-*"]}], ids=["log", "inbox"])
@pytest.mark.parametrize("fault", ["slow", "stopped", "failing"])
def test_what_a_node_has_missed_is_forwarded_again(sqlite_cluster, fault, options):
    wait = 0.2 if fault == "slow" else 600
    start(sqlite_cluster, wait=wait)
    node = start(sqlite_cluster, "web-2", HELD if fault == "slow" else BREAKABLE, wait=wait)
    if fault == "stopped":
        node.stop()
        wait_for_state(node, "late")
    else:
        node.close_gate()
        (node.folder / "broken").touch()
    for count, tag in enumerate("ab", 1):
        sqlite_cluster.fleet.purge(tags=[tag], **options)
        forwarded(sqlite_cluster, count)
    assert forwarded(sqlite_cluster) == [tags("a"), tags("b")]
    node.open_gate()
    (node.folder / "broken").unlink(missing_ok=True)
    if fault == "stopped":
        node.start()
    assert forwarded(sqlite_cluster, 3)[2:] == [tags("a", "b")]


def test_purges_merge_while_it_fails_and_outlive_its_node(sqlite_cluster):
    first, fleet = start(sqlite_cluster), sqlite_cluster.fleet
    (sqlite_cluster.folder / "down").touch()
    succeed(fleet.purge(tags=["a"]))
    wait_for(lambda: any("purges.after" in it for it in problems(first)))
    succeed(fleet.purge(tags=["b"], to=[first.id]))
    first.kill()
    (sqlite_cluster.folder / "down").unlink()
    start(sqlite_cluster, "web-2")
    assert forwarded(sqlite_cluster, 1) == [tags("a", "b")]


def test_a_gap_in_the_log_forwards_everything(sqlite_cluster):
    node, fleet = start(sqlite_cluster), sqlite_cluster.fleet
    node.stop()
    for tag in "abc":
        fleet.purge(tags=[tag], key=tag)
    fleet.store.sql.remove(fleet.store.sql.scan(topics.LOG, limit=1))
    node.start()
    assert forwarded(sqlite_cluster, 1)[0] == WHOLE


def test_a_rollout_is_forwarded_at_its_end(sqlite_cluster):
    start(sqlite_cluster), start(sqlite_cluster, "web-2")
    rollout = sqlite_cluster.fleet.broadcast("clearCache", batch=1, pause="manual")
    assert rollout.wait().rollout.state == "paused"
    sqlite_cluster.fleet.purge(tags=["passes"], to=["web-1"])
    assert forwarded(sqlite_cluster, 1) == [tags("passes")]
    rollout.resume()
    assert forwarded(sqlite_cluster, 2)[1:] == [WHOLE]


def test_a_function_gets_the_arguments_that_it_names(sqlite_cluster):
    after = {"after": {"call": "cdn:purge"}}
    node = sqlite_cluster.node(start=False, purges=after, instance=QUICK)
    (node.folder / "cdn.py").write_text(
        "def purge(urls, everything):\n    open('runs', 'a').write(f'{urls} {everything}\\n')\n"
    )
    node.env["PYTHONPATH"] = node.folder
    node.start()
    sqlite_cluster.fleet.purge(tags=["a"], urls=["/b"])
    assert wait_for(node.lines) == ["['/b'] False"]
    assert len(sqlite_cluster.fleet.history(command="purges.after")) == 1


def test_a_fleet_without_it_stores_no_marks(sqlite_cluster):
    catch_up(sqlite_cluster.node())
    succeed(sqlite_cluster.fleet.broadcast("clearCache"))
    assert not sqlite_cluster.fleet.store.sql.count(topics.UNFORWARDED)


def test_a_malformed_note_forwards_everything(sqlite_cluster):
    node, store = start(sqlite_cluster), sqlite_cluster.fleet.store
    row, state = store.forwarding.state()
    state.missed = {node.id: Missed(Scope(urls=("no URL",)), 0)}
    store.forwarding.save(row, state, row.expires_at)
    assert forwarded(sqlite_cluster, 1) == [WHOLE]


def test_a_mark_that_cannot_be_removed_is_ignored(sqlite_cluster):
    node, fleet = start(sqlite_cluster), sqlite_cluster.fleet
    node.stop()
    fleet.store.sql.put([Draft([topics.UNFORWARDED], "odd", b"null")])
    with (
        closing(sqlite3.connect(sqlite_cluster.url.removeprefix("sqlite:///"))) as database,
        database,
    ):
        database.execute("UPDATE distrib_messages SET key = CAST(x'ff' AS TEXT) WHERE key = 'odd'")
    node.start()
    for count, tag in enumerate("ab", 1):
        fleet.purge(tags=[tag])
        assert forwarded(sqlite_cluster, count)[-1] == tags(tag)


def test_another_node_takes_over_from_one_on_which_it_fails(sqlite_cluster):
    broken = sqlite_cluster.node(purges={"after": {"run": ["false"]}}, instance=QUICK)
    succeed(sqlite_cluster.fleet.purge(tags=["a"]))
    wait_for(lambda: problems(broken))
    start(sqlite_cluster, "web-2")
    assert forwarded(sqlite_cluster, 1) == [tags("a")]
    wait_for(lambda: not problems(broken))
