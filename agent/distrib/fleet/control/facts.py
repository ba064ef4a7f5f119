"""Reads what the register holds about one command."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from distrib.common.text import counted
from distrib.errors import SetupError
from distrib.fleet.model.commands import CLEAR_CACHE, Command
from distrib.fleet.model.instances import Instance, moment
from distrib.fleet.model.prepared import rollback_key
from distrib.fleet.model.purge_log import Readers
from distrib.fleet.model.records import Record
from distrib.fleet.model.releases import still_needs
from distrib.fleet.model.reports import Facts, result_of
from distrib.fleet.model.results import Result
from distrib.fleet.store import FleetStore


def ask_for_results(store: FleetStore, record: Record, expected: int) -> None:
    """The readers of a logged purge would otherwise report it only with their next heartbeats."""
    if record.entry and not record.is_asked:
        with suppress(SetupError):  # this login may only read
            store.log.ask(record, expected)
        record.is_asked = True


def gather_logged(store: FleetStore, record: Record, readers: Readers | None = None) -> Facts:
    """For a purge in the log. A reader that has stored no result is judged by its cursor."""
    assert record.entry
    results = {} if readers else store.results.of_entry(record)
    if readers or not results.keys() >= set(record.readers):
        readers = readers or store.log.readers()
        # A node stores a failure before its cursor passes the entry, so results are read last.
        results = store.results.of_entry(record)
        results |= {
            it: readers.result(it, record.entry) for it in record.readers if it not in results
        }
    facts = gather_some(store, record, record.inboxes)
    facts.results = {**facts.results, **{it: results[it] for it in record.readers}}
    return facts


def gather_facts(store: FleetStore, record: Record) -> Facts:
    command = record.command
    if record.entry:
        return gather_logged(store, record)
    # A rollout's progress is read first, so that each target of a released wave is sure to have a
    # message or a result in the reads that follow.
    progress = found[1] if record.plan and (found := store.rollouts.get(command.id)) else None
    if record.plan:  # nodes that have joined may have been added to its targets
        record = store.broadcasts.find(command.id) or record
    released = record.plan.start_of(progress.released) if record.plan and progress else None
    facts = gather_some(store, record, record.addressees[:released], whole=True)
    facts.progress = progress
    if record.plan and not progress:
        facts.stopped = store.rollouts.stopped(command.id)
    if facts.stopped and command.rollback:
        receipt = store.broadcasts.receipt(rollback_key(command.id))
        if (undo := receipt and store.broadcasts.find(receipt.id)) and not undo.command.rollback:
            facts.undo = gather_facts(store, undo)
    if command.is_task:
        for name, message in facts.messages.items():
            if message.owner:
                facts.worker = name = store.instances.name_of(message.owner)
                if worker := facts.instances.get(name) or store.instances.get(name):
                    facts.started = worker.registration.started.get(command.id, 0)
            else:
                facts.ahead = {name: _ahead_in_queue(store, record)}
    else:
        facts.ahead = _ahead_in_inboxes(store, facts)
    if command.retain and command.kind == "broadcast":
        current = store.retained.in_slot_of(command)
        facts.retained = current is not None and current.command.first_id == command.first_id
        if facts.retained and record.plan and not progress and command.handler != CLEAR_CACHE:
            facts.earlier = list(_catching_up(store, facts))
    for earlier_id, names in record.unanswered.items():
        if earlier := store.broadcasts.find(earlier_id):
            some = (
                gather_facts(store, earlier)
                if earlier.entry
                else gather_some(store, earlier, names)
            )
            facts.earlier += (result_of(it, some) for it in names)
    return facts


def nodes_needing(store: FleetStore, release: Command) -> list[Instance]:
    """The nodes that match a release and still need it, whether or not they are its targets."""
    selector, matches = release.selector, release.selector.matcher()
    nodes = (
        store.instances.with_clones(selector.to) if selector.names_few else store.instances.all()
    )
    return [it for it in nodes if still_needs(it, release) and matches(it.id, it.registration)]


def _catching_up(store: FleetStore, facts: Facts) -> Iterator[Result]:
    """The nodes that may serve an older release, though the results do not show it.

    A new node that has run nothing is left out: it does not serve until it has run this release.
    """
    command, known = facts.record.command, facts.record.accounted_for
    for node in nodes_needing(store, command):
        last, result = node.registration.last.get(command.handler), facts.results.get(node.id)
        if result and result.status == "ok" and result.started:
            # The result is ok, but the registration lacks that run. If it shows an earlier run, the
            # node's next heartbeat will correct it. Otherwise another machine has taken the id.
            counts = not node.is_old and (not last or moment(last.started) > result.started)
        elif node.id in known:
            counts = result is not None and result.node == "left"
        else:
            succeeded = node.registration.applied.get(command.handler, (0, 0))[1]
            counts = bool(succeeded or (last and last.release != command.first_id))
        if counts:
            has_failed = last and last.release == command.first_id and last.status != "running"
            yield Result(node.id, "failed" if has_failed else "queued", node=node.state)


def gather_some(
    store: FleetStore,
    record: Record,
    targets: Sequence[str],
    whole: bool = False,
    with_nodes: bool = True,
) -> Facts:
    """Reads only the rows of `targets`. With `whole`, it reads all results in one scan instead."""
    command = record.command

    def answers() -> dict[str, Result]:
        return store.results.all(command.id) if whole else store.results.find(command.id, targets)

    results = answers()
    silent = [] if command.is_task and results else [it for it in targets if it not in results]
    if not silent:
        return Facts(record, store.now(), results)
    nodes, instances = store.instances, {}
    if with_nodes:
        instances = nodes.workers(command.queue) if command.is_task else nodes.find(silent)
    now = store.now()
    messages = store.messages.of(record, silent)
    if len(messages) < len(silent):  # some targets have answered since the results were read
        results = answers()
    return Facts(record, now, results, messages, instances)


def _ahead_in_queue(store: FleetStore, record: Record) -> str:
    command = record.command
    earlier = store.messages.waiting(tasks=True, before=command.id).get(command.queue)
    running = sum(queue == command.queue for queue, _ in store.messages.claimed(tasks=True))
    count = running + (earlier.messages if earlier else 0)
    return f"{counted(count, 'task')} in its queue" if count else ""


def _ahead_in_inboxes(store: FleetStore, facts: Facts) -> dict[str, str]:
    command = facts.record.command
    waiting = [
        node
        for name, message in facts.messages.items()
        if not message.owner and (node := facts.instances.get(name)) and node.state == "live"
    ]
    if not waiting:
        return {}
    earlier = store.messages.waiting(tasks=False, before=command.id)
    running, by_id = defaultdict(list), {}
    for name, message in store.messages.claimed(tasks=False):
        running[name].append(message.key)
        by_id[message.key] = message
    handler_of = cache(lambda key: store.broadcasts.handler_of(by_id[key]))
    ahead = {}
    for node in waiting:
        lanes = node.registration.lanes
        lane = lanes.get(command.handler)
        in_lane = [key for key in running[node.id] if lanes.get(handler_of(key)) == lane]
        parts = [f"{handler_of(key)} ({key})" for key in in_lane[:1]]
        # Earlier commands are counted across all lanes. They can delay this one only if it is in
        # the shared lane or its own lane is busy, so only then are they mentioned.
        if node.id in earlier and (parts or lane is None):
            parts.append(counted(earlier[node.id].messages, "earlier command"))
        ahead[node.id] = " and ".join(parts)
    return ahead
