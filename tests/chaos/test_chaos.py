import subprocess

import pytest

from chaos import sabotage
from chaos.run import run
from chaos.world import VARIANTS, Size
from support.cluster import DISTRIB

SHORT = Size(agents=3, senders=2, commands=400, faults=10, longest_fault=0.8, heartbeat=0.5, ttl=2)
#: Each costs seconds, so only one of the short runs has them.
SLOW = ("long outage", "long absence", "failover")


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_promises_hold_under_faults(tmp_path, variant):
    outcome = run(tmp_path, variant, 1, SHORT, without=() if variant == "postgresql" else SLOW)
    assert outcome.violations == []
    assert outcome.statuses.total() >= SHORT.commands * 3 / 4  # a failover takes some back
    assert outcome.statuses["ok"] > outcome.statuses.total() / 2
    assert outcome.faults.total() >= SHORT.faults
    assert outcome.purges and outcome.reads["hits"]


def test_the_checker_catches_a_broken_agent(tmp_path):
    outcome = run(tmp_path, "sqlite", 1, SHORT, "skip_runs jump_the_lane drop_messages", SLOW)
    broken = {violation.rule for violation in outcome.violations}
    assert broken >= {"ok without a run", "exit 0, yet undone", "out of order", "lost"}


def test_every_bug_can_be_planted():
    """One that fails to apply would fail a run too, and so seem to have been found."""
    subprocess.run([*sabotage.prefix(" ".join(sabotage.BUGS)), *DISTRIB, "--version"], check=True)
