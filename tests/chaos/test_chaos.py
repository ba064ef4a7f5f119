import subprocess

import pytest

from chaos import sabotage
from chaos.judge.checker import Violation
from chaos.judge.verdict import doubts
from chaos.run import run
from chaos.world import VARIANTS, Size
from support.cluster import DISTRIB

SHORT = Size(agents=3, senders=2, commands=400, faults=10, longest_fault=0.8, heartbeat=0.5, ttl=2)
#: Each costs seconds, so only one of the short runs has them.
SLOW = ("long outage", "long absence", "failover", "leave", "vanish")
SLOW += ("failover past purges", "STOP log writer")


# The brokers are left to `make chaos`.
@pytest.mark.parametrize("variant", [it for it in VARIANTS if it not in ("rabbitmq", "redis")])
def test_the_promises_hold_under_faults(tmp_path, variant):
    without = ["failover"] if variant == "postgresql" else SLOW  # one kind of failover will do
    outcome = run(tmp_path, variant, 1, SHORT, without=without)
    assert outcome.violations == []
    assert outcome.statuses.total() >= SHORT.commands * 3 / 4  # a failover takes some back
    assert outcome.statuses["ok"] > outcome.statuses.total() / 2
    assert outcome.faults.total() >= SHORT.faults
    assert outcome.ok_purges.keys() & {"waited", "keyed", "within, waited"}
    assert outcome.ok_purges.keys() & {"unwaited", "within", "plain SQL"}
    assert outcome.release_checks["serving machines at an exit 0"]
    tested = {"primary hits", "session hits", "menu hits", "old from a session"}
    if variant == "postgresql":
        tested |= {"standby hits", "old from a standby"}
        assert outcome.numbers["used again"]
    assert tested <= outcome.reads.keys()


def test_the_checker_catches_a_broken_agent(tmp_path):
    bugs = {it: sabotage.BUGS[it].rule for it in ("skip_runs", "jump_the_lane", "drop_messages")}
    violations = run(tmp_path, "sqlite", 1, SHORT, " ".join(bugs), SLOW).violations
    assert doubts(bugs, violations) == []
    assert "exit 0, yet undone" in {it.rule for it in violations}


@pytest.mark.parametrize("rules", [[], ["out of order"], ["lost", "agent erred"]])
def test_neither_another_rule_nor_a_crash_counts_as_a_find(rules):
    assert doubts({"drop_messages": "lost"}, [Violation(it, "", "") for it in rules])


def test_every_bug_can_be_planted():
    subprocess.run([*sabotage.prefix(" ".join(sabotage.BUGS)), *DISTRIB, "--version"], check=True)


@pytest.mark.parametrize(
    ("name", "patch", "problem"),
    [
        ("shut", lambda self, key: None, "has no attribute 'shut'"),
        ("open", lambda self, key, _: None, "but its patch takes"),
        ("open", lambda self, *_: None, "but its patch takes"),
        ("open", lambda self, key: self._latch, "self._latch, which is gone"),
    ],
)
def test_a_patch_that_no_longer_fits_is_refused(name, patch, problem):
    class Door:
        def open(self, key): ...

    with pytest.raises((AttributeError, TypeError), match=problem):
        sabotage.replace(Door, name, patch)
