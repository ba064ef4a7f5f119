from distrib.fleet.send.broadcaster import this_user
from support.cluster import appends, gated
from support.waiting import wait_for


def test_history_by_node_and_by_command(sqlite_cluster):
    cluster, fleet = sqlite_cluster, sqlite_cluster.fleet
    assert "Nothing" in cluster.cli("history").stderr
    handlers = {"deploy": appends(args={"version": {"pattern": "v[0-9]"}}), "job": gated()}
    worker = cluster.node("web-1", handlers, instance={"queues": ["jobs"]})
    cluster.node("web-2", handlers)
    wait_for(lambda: [it.statuses for it in fleet.history()] == [{"ok": 1}] * 2)
    assert fleet.broadcast("deploy", {"version": "v1"}, sender="ci").wait(30).ok
    assert fleet.broadcast("deploy", {"version": "v2"}, to=["web-2"]).wait(30).ok
    fleet.submit("job", queue="jobs", sender="shop")
    worker.wait_at_gate()

    def history(*options):
        entries = cluster.json("history", *options)[1]
        return [(it["command"], it["sender"], it["statuses"]) for it in entries]

    both, one = ("deploy", "ci", {"ok": 2}), ("deploy", this_user(), {"ok": 1})
    joined, task = ("clearCache", "on_join", {"ok": 1}), ("job", "shop", {"running": 1})
    assert history("--node", "web-1") == [task, both, joined]
    assert history("--node", "web-2") == [one, both, joined]
    assert history("--command", "deploy") == [one, both]

    _, first, second, targets = cluster.cli("history", "-n", "2").stdout.splitlines()
    assert targets == "    --to web-2"
    assert "running on web-1" in first
    assert "deploy version=v2" in second and "ok on web-2" in second
    assert cluster.cli("history", "-n", "0").returncode == 2
