"""Who this node is, for all parts of the agent."""

from collections.abc import Callable

from distrib.common.logs import Logger
from distrib.config import InstanceSettings
from distrib.daemon.node.config import NodeConfig
from distrib.daemon.node.journal import Release
from distrib.daemon.node.problems import Problems
from distrib.fleet.model.instances import MISSED_HEARTBEATS, Cursor, new_incarnation

_CONTENDERS = 10


class ThisNode:
    def __init__(self, config: NodeConfig, alias: str | None, log: Logger) -> None:
        #: A reload replaces it.
        self.config = config
        self.log = log
        self.configured_id = config.parsed.instance_id
        #: Differs from the configured id if another machine has taken that.
        self.id = alias or self.configured_id
        #: Tells this process from every other that has had, or takes, the same id.
        self.incarnation = new_incarnation(self.configured_id)
        self.problems = Problems(log)
        #: The handlers that have a retained command for this node.
        self.retained: list[str] = []
        #: Of those, the ones that it may run.
        self.releases: dict[str, Release] = {}
        #: What its registration says of the purge log.
        self.cursor: Cursor | None = None
        self.since = 0
        #: Whether `distrib ready` succeeds, and whether the serving file exists if there is one.
        self.is_ready = self.has_been_ready = False
        self.is_serving: bool | None = None
        #: Whether the agent is ending only to be started again.
        self.restarts = False
        #: Whether the node is about to have `left`. It may have to ask systemd.
        self.is_leaving: Callable[[], bool] = lambda: False
        #: By id, when each of its running tasks started.
        self.started: dict[str, int] = {}
        #: False if the agent connects anew for each use, so that polling is costly.
        self.keeps_connection = True
        #: Whether each heartbeat is followed by a read of the table of purges.
        self.reads_table = False
        #: How many nodes were registered when the agent last counted; 0 if it has no need to.
        self.fleet_size = 0
        #: Any part may set it, to have the next turn start with a heartbeat.
        self.heartbeat_due = True

    @property
    def settings(self) -> InstanceSettings:
        return self.config.parsed.instance

    @property
    def contention_pause(self) -> float:
        """In a large fleet only some ask for a duty in each heartbeat, which is as good as all."""
        return self.settings.heartbeat * (self.fleet_size // _CONTENDERS)

    @property
    def labels(self) -> dict[str, str]:
        return self.config.parsed.labels

    @property
    def bindings(self) -> list[str]:
        return self.settings.bindings

    @property
    def clone_of(self) -> str | None:
        return None if self.id == self.configured_id else self.configured_id

    @property
    def holder(self) -> tuple[str, str]:
        return self.id, self.incarnation

    @property
    def lease(self) -> float:
        """The seconds for which a claim on a task, or on a turn to leave service, holds."""
        return (MISSED_HEARTBEATS + 1) * max(self.settings.heartbeat, 0.5)

    @property
    def config_warning(self) -> str | None:
        """For each result, while the config in force is not the one on the disk."""
        if refusal := self.problems.get("reload"):
            digest = self.config.parsed.digest
            return f"runs its old config {digest}, since a reload was refused: {refusal}"
        return None
