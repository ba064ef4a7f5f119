"""The names of the fleet's topics."""

from distrib.registry.messages.names import INBOXES

INSTANCES = "/distrib/instances/"
#: The parent of every inbox. A wake-up for it wakes all agents.
COMMANDS = INBOXES
BROADCASTS = "/distrib/broadcasts/"
#: The records of purges. They are kept apart, so that a flood of them crowds out no other.
PURGES = "/distrib/purges/"
#: The numbered log of purges to the whole fleet. A wake-up for it wakes all agents that read it.
LOG = "/distrib/log/"
#: While the table of purges is slow to read, the draining agent counts its passes over it here.
PASSES = "/distrib/passes/"
RESULTS = "/distrib/results/"
RETAINED = "/distrib/retained/"
#: By the id of a retained command, the one that it replaced. An agent of 0.1.0 removes such a row
#: once the command has succeeded.
PREDECESSORS = "/distrib/trials/"
QUEUES = "/distrib/queues/"
#: How far each unfinished rollout has come.
ROLLOUTS = "/distrib/rollouts/"
#: How each rollout ended that did not finish, and which tasks have been cancelled.
STOPPED = "/distrib/stopped/"
#: Which node has fired each tick of the schedules with `on = "one"`.
TICKS = "/distrib/ticks/"
#: Commands that are too large to copy into each inbox, or that wait for their wave.
PAYLOADS = "/distrib/payloads/"
#: Idempotency keys.
KEYS = "/distrib/keys/"
LEASES = "/distrib/leases/"
#: The commands whose results are yet to be counted. Tasks and purges are apart, as they are many.
OPEN, OPEN_BULK = "/distrib/open/commands/", "/distrib/open/bulk/"
TOTALS = "/distrib/totals/"
#: By the id of a command to many nodes, how many results have each status, once all are in.
SUMMARIES = "/distrib/summaries/"
#: The ids of the commands that have ended badly.
FAILURES = "/distrib/failures/"
#: The alerts that no node has run yet, and the states of nodes that have raised one.
ALERTS, LOST = "/distrib/alerts/", "/distrib/lost/"
#: How far `[purges] after` has come, and the ids of the broadcasts that it has yet to get.
FORWARDED, UNFORWARDED = "/distrib/forwarded/", "/distrib/unforwarded/"
#: A digest of the watched tables' definitions, as an agent last saw them.
WATCHED = "/distrib/watched/"
#: Who has paused, resumed, cancelled or retried a command.
ACTS = "/distrib/acts/"
#: By a config's digest, its handlers' arguments and its schedules.
CATALOGS = "/distrib/catalogs/"
#: Digests of the dashboard's cookies that have signed out.
SIGNED_OUT = "/distrib/signed-out/"
#: The dashboard's forms between their preview and their sending, encrypted.
FORMS = "/distrib/forms/"


def inbox(instance: str) -> str:
    return f"{COMMANDS}{instance}/"


def queue(name: str) -> str:
    return f"{QUEUES}{name}/"


def results(command_id: str) -> str:
    return f"{RESULTS}{command_id}/"


def output(command_id: str) -> str:
    return f"/distrib/output/{command_id}/"


def last_part(topic: str) -> str:
    """The instance of an inbox, the name of a queue, or the command id of a topic of results."""
    return topic.rstrip("/").rpartition("/")[2]
