"""What the journal can still tell about the runs that it has dropped."""

from contextlib import closing

import pytest

from distrib.daemon.node import dropped, journal
from distrib.daemon.node.journal import Journal, JournalEntry

TASKS = "job queue"


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(journal, "RUNS_PER_HANDLER", 3)
    monkeypatch.setattr(dropped, "PAGE_TASKS", 4)
    monkeypatch.setattr(dropped, "PAGES", 2)


def run(folder, dues, handler=TASKS, **options):
    with closing(Journal(folder, "machine")) as it:
        for due in dues:
            assert it.record_durably(JournalEntry(handler, f"id{due}", due, **options))


def refused(folder, dues, handler=TASKS):
    it = Journal(folder, "machine")
    return [
        due
        for due in dues
        if it.find(handler, f"id{due}") or it.may_have_dropped(handler, f"id{due}", due)
    ]


def test_a_task_that_comes_late_is_told_from_a_replay_across_restarts(tmp_path):
    run(tmp_path, [90, 2, 4, 6, 8])
    run(tmp_path, [10, 12, 14])
    assert refused(tmp_path, [*range(1, 16), 90]) == [2, 4, 6, 8, 10, 12, 14, 90]


def test_past_its_limit_the_oldest_are_all_refused(tmp_path):
    run(tmp_path, range(2, 26, 2))
    assert refused(tmp_path, range(1, 13)) == [*range(1, 9), 10, 12]


@pytest.mark.parametrize(("handler", "repeatable"), [("deploy", False), (TASKS, True)])
def test_other_runs_are_judged_by_their_age(tmp_path, handler, repeatable):
    run(tmp_path, [2, 4, 6, 8, 10], handler, repeatable=repeatable)
    assert refused(tmp_path, range(1, 8), handler) == [1, 2, 3, 4, 6]


def test_no_replay_passes_after_an_agent_that_keeps_no_ids(tmp_path):
    run(tmp_path, [2, 4, 6, 8, 10])
    run(tmp_path, [12])
    lines = (path := tmp_path / "journal").read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(it for it in lines if b'"dropped"' not in it))
    assert refused(tmp_path, range(1, 8)) == [1, 2, 3, 4, 6]
