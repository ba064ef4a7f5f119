"""Whether a command counts as failing, when its results come late or never."""

from distrib.fleet.model.totals import Series
from support.nodes import EPHEMERAL, statuses, wait_for_state
from support.waiting import wait_for

EXITS = {"exit": {"run": ["sh", "-c", 'exit "$0"', "{code}"], "args": {"code": {"type": "int"}}}}


def total(cluster):
    return cluster.fleet.store.ledger.totals().by_series.get(Series("exit", "broadcast"))


def test_a_late_success_hides_no_newer_failure(sqlite_cluster):
    fleet, (present, away) = sqlite_cluster.fleet, sqlite_cluster.nodes(2, EXITS)
    away.stop()
    old = fleet.broadcast("exit", {"code": 0})
    wait_for(lambda: statuses(old)[present.id] == "ok")
    fleet.broadcast("exit", {"code": 1}, to=present.id)
    wait_for(lambda: total(sqlite_cluster))
    away.start()
    wait_for(lambda: total(sqlite_cluster).succeeded_at)
    assert total(sqlite_cluster).is_failing


def test_a_success_ends_a_failure_without_waiting_for_a_node_that_has_left(sqlite_cluster):
    fleet = sqlite_cluster.fleet
    _, gone = sqlite_cluster.nodes(2, EXITS, instance=EPHEMERAL)
    gone.stop()
    wait_for_state(gone, "left")
    fleet.broadcast("exit", {"code": 1})
    wait_for(lambda: (it := total(sqlite_cluster)) and it.is_failing)
    assert gone.id in fleet.broadcast("exit", {"code": 0}).targets
    wait_for(lambda: not total(sqlite_cluster).is_failing)


def test_a_delayed_command_that_fails_early_hides_no_later_success(sqlite_cluster):
    fleet, (present, gone) = sqlite_cluster.fleet, sqlite_cluster.nodes(2, EXITS)
    gone.stop()
    fleet.broadcast("exit", {"code": 0}, to=gone.id, delay="1h")
    fleet.forget(gone.id)
    failed_at = wait_for(lambda: (it := total(sqlite_cluster)) and it.failed_at)
    wait_for(lambda: fleet.store.now() > failed_at)
    fleet.broadcast("exit", {"code": 0}, to=present.id)
    wait_for(lambda: not total(sqlite_cluster).is_failing)
