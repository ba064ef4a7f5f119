"""The list of the agent's duties. A new one is a `Part`, and a line here."""

from importlib import import_module

from distrib.daemon.catalog import CatalogKeeper
from distrib.daemon.following import LiveOutput
from distrib.daemon.leader import LeaderDuties
from distrib.daemon.logins import LoginKeeper
from distrib.daemon.loop.part import Part
from distrib.daemon.loop.timers import Timers
from distrib.daemon.memory_lease import MemoryLease
from distrib.daemon.outcomes import Outcomes
from distrib.daemon.pipeline.pipeline import Pipeline
from distrib.daemon.purge_table import PurgeDrain
from distrib.daemon.relay.relay import Relay
from distrib.daemon.serving import ServingFile
from distrib.daemon.sources.after_purges import AfterPurgesSource
from distrib.daemon.sources.alerts import AlertSource
from distrib.daemon.sources.inbox import InboxSource
from distrib.daemon.sources.on_join import OnJoinSource
from distrib.daemon.sources.purge_log.answers import Answers
from distrib.daemon.sources.purge_log.source import LogSource
from distrib.daemon.sources.queues.source import QueueSource
from distrib.daemon.sources.reruns import RerunSource
from distrib.daemon.sources.retained import RetainedSource
from distrib.daemon.sources.schedules import ScheduleSource


def make_parts(pipeline: Pipeline, timers: Timers) -> list[Part]:
    """In this order, one turn takes a command from its source to its start, or to its result."""
    inbox = InboxSource(pipeline)
    answers = Answers(pipeline.store, pipeline.me)
    log = LogSource(pipeline, inbox, answers)
    return [
        log,
        inbox,
        pipeline.lookout,
        QueueSource(pipeline),
        pipeline.lanes,
        LiveOutput(pipeline),  # before the outbox, so that a run's last output precedes its result
        pipeline.outbox,
        answers,
        import_module("distrib.tracking.duty").TableWatch(pipeline),  # before the first lease
        OnJoinSource(pipeline, inbox),
        MemoryLease(pipeline, inbox, log),
        RerunSource(pipeline, inbox),
        RetainedSource(pipeline, inbox),
        Outcomes(pipeline),  # before the schedules, which read what it keeps
        ServingFile(pipeline),
        ScheduleSource(pipeline, inbox, timers),
        AlertSource(pipeline, inbox),
        AfterPurgesSource(pipeline, inbox),
        CatalogKeeper(pipeline.store, pipeline.me),
        LeaderDuties(pipeline.store, pipeline.me),
        PurgeDrain(pipeline.store, pipeline.me),
        Relay(pipeline.me),
        LoginKeeper(pipeline.store, pipeline.me),
    ]
