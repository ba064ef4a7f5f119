"""What the registrations, retained commands and rollouts say about the fleet."""

from collections.abc import Collection, Iterator

from distrib import __version__
from distrib.common.durations import format_duration, micros
from distrib.common.text import counted, grouped
from distrib.doctor.findings import Finding, listed, note, ok, problem
from distrib.errors import SetupError
from distrib.fleet.control.behind import read_adoption
from distrib.fleet.model.commands import Command, Envelope
from distrib.fleet.model.instances import Instance, served_queues
from distrib.fleet.model.releases import describe_last
from distrib.fleet.store import FleetStore
from distrib.fleet.store.leases import DRAINING
from distrib.fleet.store.messages import Waiting
from distrib.fleet.store.purges import BATCH
from distrib.handlers.defaults import built_in

_LONG_BACKLOG = 100
_LONG_WAIT = 60
_WIDENING_IS_NEWS = 3600


def check_fleet(store: FleetStore, own_key: str | None) -> Iterator[Finding]:
    instances = store.instances.all()
    present = [it for it in instances if it.state in ("live", "late")]
    yield from _check_states(instances)
    if present:
        yield from _check_ids(present)
        yield _check_versions(present)
    reported = grouped((text, it.id) for it in present for text in it.registration.problems)
    for text, names in sorted(reported.items()):
        fix = "see the agent's log, and run `distrib doctor` there"
        yield problem("nodes", f"{listed(names)}: {text}", fix)
    signed = [it for it in present if own_key and it.registration.keys]
    if wary := [it.id for it in signed if own_key not in it.registration.keys]:
        fix = "add its .pub to their trusted_keys, if this sender is meant for them"
        yield note("keys", f"the key {own_key} is not trusted by {listed(wary)}", fix)
    yield from _check_backlogs(store, instances)
    yield from _check_purges(store)
    yield from _check_log(store, instances)
    yield from _check_retained(store, present)
    for command_id, progress in store.rollouts.unfinished().items():
        if progress and progress.is_held:
            fix = f"distrib resume {command_id}, or distrib cancel {command_id}"
            yield note("rollouts", f"{command_id} is paused after wave {progress.released}", fix)
    served = served_queues(instances)
    for queue, count in store.messages.counts(tasks=True).items():
        if queue not in served:
            message = f"no live node serves {queue}, which holds {counted(count, 'task')}"
            yield problem("queues", message, f"add {queue} to instance.queues on a node")


def _check_states(instances: list[Instance]) -> Iterator[Finding]:
    by_state = grouped((it.state, it.id) for it in instances)
    if live := by_state.get("live"):
        yield ok("nodes", f"{counted(len(live), 'node')} live")
    else:
        yield note("nodes", "no node is live", "start `distrib agent`, or check register.name")
    fix = "start its agent, or `distrib forget ID` if the machine is gone"
    if late := by_state.get("late"):
        yield problem("nodes", f"late: {listed(late)}", fix)
    if lost := by_state.get("lost"):
        fix += "; for nodes that end with their agents, set instance.ephemeral"
        yield problem("nodes", f"lost: {listed(lost)}", fix)


def _check_backlogs(store: FleetStore, instances: list[Instance]) -> Iterator[Finding]:
    inboxes, now = store.messages.waiting(tasks=False), store.now()
    fix = "`distrib nodes` shows what runs there: give slow handlers a lane of their own, or cancel"
    waits = {
        it.id: waiting for it in instances if it.state == "live" and (waiting := inboxes.get(it.id))
    }
    for level, longest in ((problem, _LONG_WAIT), (note, 1)):
        found = {
            name: waits.pop(name)
            for name, it in list(waits.items())
            if it.messages >= _LONG_BACKLOG or now - it.since > micros(longest)
        }
        if found:
            yield level("backlog", f"on {listed(list(found))}: {_wait(found.values(), now)}", fix)
    served = served_queues(instances)
    for queue, waiting in store.messages.waiting(tasks=True).items():
        if queue in served and now - waiting.since > micros(_LONG_WAIT):
            message = f"in the queue {queue}: {_wait([waiting], now)}"
            yield note("backlog", message, "add workers, or raise instance.concurrency")


def _wait(backlogs: Collection[Waiting], now: int) -> str:
    longest = format_duration(round((now - min(it.since for it in backlogs)) / 1e6))
    most = counted(max(it.messages for it in backlogs), "command")
    return f"{'up to ' * (len(backlogs) > 1)}{most} waiting, the oldest for {longest}"


def _check_purges(store: FleetStore) -> Iterator[Finding]:
    if not store.purges.has_table():
        return
    lease = store.leases.get(DRAINING)
    if lease and lease.owner and lease.ready_at > store.now():
        yield ok("purges", "an agent drains distrib_purges")
        return
    try:
        rows = len(store.purges.pending().taken.ids)
    except SetupError:
        message = "no agent drains distrib_purges, and this login may not see whether rows wait"
        yield note("purges", message, "run `distrib doctor` on a node")
        return
    if rows:
        held = f"{'at least ' * (rows >= BATCH)}{counted(rows, 'row')}"
        fix = "start an agent of this version, with the grants SELECT and DELETE on that table"
        yield problem("purges", f"no agent drains distrib_purges, which holds {held}", fix)


def _check_log(store: FleetStore, instances: list[Instance]) -> Iterator[Finding]:
    live = {it.id: it for it in instances if it.state == "live"}
    lags = store.log.lags(list(live.values()))
    if behind := {
        name: lag for name, lag in lags.items() if lag.is_overdue(live[name].registration.heartbeat)
    }:
        entries, seconds = map(max, zip(*behind.values(), strict=True))
        message = f"{listed(list(behind))}: {'up to ' * (len(behind) > 1)}"
        message += f"{counted(entries, 'purge')} behind, for {format_duration(round(seconds))}"
        yield problem(
            "purge log", message, "clearCache is slow or fails there: see the agent's log"
        )
    elif lags:
        yield ok("purge log", f"no live node is behind, of {len(lags):,} that read it")
    if entry := store.log.newest_widened():
        level = problem if store.now() - entry.sent < micros(_WIDENING_IS_NEWS) else note
        message = f"{entry.id} cleared every cache: {entry.widened}"
        yield level("purge log", message, "correct what inserts into distrib_purges")


def _check_ids(present: list[Instance]) -> Iterator[Finding]:
    clones = grouped((name, it.id) for it in present if (name := it.registration.clone_of))
    for name, others in sorted(clones.items()):
        message = f"more than one machine has the id {name}: also {listed(others)}"
        yield problem("ids", message, "give each its own instance.id, and restart their agents")
    if not clones:
        yield ok("ids", "no conflicts")


def _check_versions(present: list[Instance]) -> Finding:
    versions = sorted(grouped((it.registration.version, it.id) for it in present).items())
    if len(versions) > 1:
        mixed = "; ".join(f"{version} on {listed(names)}" for version, names in versions)
        return problem("versions", f"mixed versions: {mixed}", "upgrade the older nodes")
    message = f"every node runs {versions[0][0]}"
    if versions[0][0] != __version__:
        return note("versions", f"{message}, and this is {__version__}", "upgrade the older side")
    return ok("versions", message)


def _check_retained(store: FleetStore, present: list[Instance]) -> Iterator[Finding]:
    adoptions, faults = read_adoption(store, present), 0
    for (_, envelope, command), nodes, behind in adoptions:
        what = f"{command.handler} ({command.first_id})"
        refusals = {it.id: why for it in nodes if (why := _refusal(envelope, command, it))}
        for why, names in sorted(grouped((why, name) for name, why in refusals.items()).items()):
            fix = f"correct their config, or send it again with --retain, or cancel {command.id}"
            yield problem("retained", f"{what} would not run on {listed(names)}: {why}", fix)
        others = (it for it in behind if it.id not in refusals)
        for (why, is_busy), names in grouped(
            ((describe_last(it, command.handler), _is_busy(it, command)), it.id) for it in others
        ).items():
            message = f"behind {what}: {listed(names)}: {why}"
            fix = "send the version that you want with --retain, or to these nodes with --to"
            yield (
                note("retained", message, "wait") if is_busy else problem("retained", message, fix)
            )
        faults += len(refusals) + len(behind)
    if adoptions and not faults:
        yield ok("retained", f"every node runs its own of {counted(len(adoptions), 'command')}")


def _is_busy(node: Instance, command: Command) -> bool:
    last = node.registration.last.get(command.handler)
    return last is not None and last.status == "running"


def _refusal(envelope: Envelope, command: Command, node: Instance) -> str | None:
    if command.handler not in node.registration.handlers:
        return "no such handler"
    # Whether these need a signature is up to the node's config. It reports a refusal itself.
    may_be_unsigned = not command.args and (
        built_in(command.handler).options.get("signed") is False or not envelope.key
    )
    if may_be_unsigned or envelope.key in node.registration.keys:
        return None
    return f"its key {envelope.key} is not trusted" if envelope.key else "it is not signed"
