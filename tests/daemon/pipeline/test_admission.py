"""Admission on its own: a real config, journal and register, but no agent."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from distrib.common.logs import make_logger
from distrib.config import Config
from distrib.daemon.node.config import NodeConfig
from distrib.daemon.node.identity import ThisNode
from distrib.daemon.node.journal import Journal, JournalEntry
from distrib.daemon.pipeline.admission import Admission
from distrib.daemon.pipeline.delivery import Delivery, Discard, Runnable
from distrib.daemon.sources.inbox import InboxSource
from distrib.fleet.model.commands import Command, seal
from distrib.fleet.model.results import Result
from distrib.fleet.model.selector import Selector
from distrib.fleet.model.signing import Signer
from distrib.handlers import Host
from distrib.registry.store import FOREVER, Message
from support.cluster import Cluster, appends
from support.properties import quick

ONCE = Command("remotes", "A1", "broadcast", "once", 5, FOREVER, keep_until=FOREVER)
AGAIN = replace(ONCE, handler="again")
EXPIRED = replace(AGAIN, expires=6)


class Gate:
    def __init__(self, cluster, host):
        node = cluster.node(
            handlers={"once": appends(), "again": appends(repeatable=True)}, start=False
        )
        self.me = ThisNode(NodeConfig(Config(node.config), host), None, make_logger())
        self.store, self.signer, self.folder = (
            cluster.fleet.store,
            Signer(cluster.signing_key),
            host.state,
        )

    def admit(self, command, signed=True, journaled=None, forgotten=0, **row):
        """What becomes of it: "runs", "discarded" or the status that it is answered with."""
        journal = Journal(self.folder / "absent", "machine")
        journal.state.forgotten = {command.handler: forgotten}
        if journaled:
            journal._remember(journaled)
        message = Message("", "A1", seal(command, self.signer if signed else None), **row)
        delivery = Delivery(InboxSource, message, self.me.id).open(self.store)
        verdict = Admission(self.store, self.me, journal).admit(delivery)
        return {Runnable: "runs", Discard: "discarded"}.get(type(verdict)) or verdict.result.status


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("admission")
    with (
        Cluster(folder, f"sqlite:///{folder}/distrib.db") as cluster,
        closing(Host(folder, folder / "state", "web-1", [], print)) as host,
    ):
        yield Gate(cluster, host)


@pytest.mark.parametrize(
    ("command", "options", "fate"),
    [
        (ONCE, {}, "runs"),
        (ONCE, {"signed": False}, "rejected"),
        (ONCE, {"forgotten": 5}, "rejected"),
        (replace(ONCE, handler="ping"), {"signed": False}, "runs"),
        (replace(ONCE, handler="unknown"), {}, "rejected"),
        (replace(ONCE, args={"undeclared": 1}), {}, "rejected"),
        (replace(ONCE, register="other"), {}, "rejected"),
        (replace(ONCE, id="A2"), {}, "rejected"),
        (replace(ONCE, kind="retained"), {}, "rejected"),
        (replace(ONCE, selector=Selector(["web-2"])), {}, "rejected"),
        (replace(ONCE, kind="queue", queue="jobs"), {}, "discarded"),
        (ONCE, {"owner": "gone/1"}, "interrupted"),
        (ONCE, {"journaled": JournalEntry("once", "A1", 5, Result("", "timeout"))}, "timeout"),
        (AGAIN, {"owner": "gone/1", "attempts": 2}, "runs"),
        (AGAIN, {"owner": "gone/1", "attempts": 3}, "interrupted"),
        (AGAIN, {"owner": "gone/1", "kill": True}, "interrupted"),
        (EXPIRED, {"owner": "gone/1"}, "expired"),
        (
            EXPIRED,
            {"owner": "gone/1", "journaled": JournalEntry("again", "A1", 5, None, True)},
            "runs",
        ),
    ],
)
def test_verdicts(gate, command, options, fate):
    assert gate.admit(command, **options) == fate


@quick
@given(
    st.fixed_dictionaries(
        {
            "owner": st.none() | st.text(max_size=3),
            "attempts": st.integers(0, 4),
            "kill": st.booleans(),
        }
    )
)
def test_no_row_makes_a_command_run_twice_unsigned_or_after_its_expiry(gate, row):
    assert gate.admit(ONCE, journaled=JournalEntry("once", "A1", 5), **row) == "interrupted"
    assert gate.admit(AGAIN, signed=False, **row) != "runs"
    if row["owner"] or row["attempts"]:  # an unclaimed one expires as its lane starts it
        assert gate.admit(EXPIRED, **row) != "runs"
