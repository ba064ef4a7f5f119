"""One run: faults while the senders work, then quiet, then the evidence and its check."""

import json
import time
from collections import Counter
from contextlib import suppress
from random import Random
from typing import NamedTuple

from chaos.checker import Command, Evidence, Violation, check
from chaos.faults import Faults
from chaos.sender import Sender, read_diary
from chaos.workload import RUNS
from chaos.world import World
from support.waiting import wait_for

#: How long the fleet may go without progress.
_PATIENCE = 90


class Outcome(NamedTuple):
    violations: list
    statuses: Counter
    faults: Counter
    evidence: Evidence


def run(folder, variant, seed, size, bugs=""):
    with World(folder, variant, seed, size, bugs) as world:
        world.build()
        faults = Faults(world, Random(seed))
        _torment(world, faults)
        (folder / "enough").touch()
        for name, sender in world.senders.items():
            assert sender.wait(_PATIENCE) == 0, f"sender {name} failed"
        commands = _read_diaries(folder)
        _collect_answers(world.cluster.fleet, commands)
        commands |= _miss_the_last_clear(world)
        runs = {node.id: (node.folder / RUNS).read_text() for node in world.nodes}
        evidence = Evidence(commands, runs, {node.id: node.cached() for node in world.nodes})
        violations = [*check(evidence), *_accidents(world)]
    statuses = Counter(status for it in commands.values() for status, _ in it.final.values())
    return Outcome(violations, statuses, faults.done, evidence)


def _torment(world, faults):
    """Faults keep pace with the commands, so a slow machine gets the same mix as a quick one."""
    plan, wanted = faults.plan(world.size.faults), world.size.commands
    spacing, sent, deadline = wanted / (len(plan) + 1), 0, time.monotonic() + _PATIENCE
    diaries = [world.enter_context(world.diary(name).open()) for name in world.senders]
    while not faults.mend() or plan or sent < wanted:
        if more := sum(map(_newly_sent, diaries)):
            sent, deadline = sent + more, time.monotonic() + _PATIENCE
        assert time.monotonic() < deadline, f"nothing could be sent for {_PATIENCE} s"
        if plan and sent >= spacing * (faults.done.total() + 1) and faults.inflict(plan[0]):
            del plan[0]
        time.sleep(0.02)


def _newly_sent(diary):
    sent = 0
    for line in diary.readlines():
        with suppress(ValueError):  # read as it was written: the run is a little longer for it
            entry = json.loads(line)
            sent += len(entry["targets"]) or 1 if entry["event"] == "stored" else 0
    return sent


def _read_diaries(folder, pattern="*.diary"):
    commands = {}
    for entry in (entry for path in folder.glob(pattern) for entry in read_diary(path)):
        token = entry["token"]
        if entry["event"] == "asked":
            commands[token] = Command(token, entry["name"], entry["options"], entry["at"])
        elif entry["event"] == "stored":
            command = commands[token]
            command.id, command.targets, command.stored = entry["id"], entry["targets"], entry["at"]
        else:
            commands[token].told.append(entry)
    return commands


def _collect_answers(fleet, commands):
    """Until all are final, or nothing moves any more. The checker names what is left."""
    waiting, deadline = list(commands.values()), time.monotonic() + _PATIENCE
    while waiting and time.monotonic() < deadline:
        for command in list(waiting):
            results = fleet.status(command.id).results
            command.final = {node: (it.status, it.error) for node, it in results.items()}
            if not any(it.pending for it in results.values()):
                waiting.remove(command)
                deadline = time.monotonic() + _PATIENCE
        time.sleep(0.1)


def _miss_the_last_clear(world):
    """A later clear hides a missed one, so the last of all expires while a node is down."""
    fleet, absent = world.cluster.fleet, world.nodes[0]
    absent.kill()
    sender = Sender(fleet, world.diary("last"), world.folder / "nodes")
    sent = sender.send({"token": "last", "name": "clearCache", "args": {}, "options": {"ttl": 0.3}})
    wait_for(lambda: sent.report().results[absent.id].status == "expired")
    world.start(absent)
    absent.wait_until_ready()
    commands = _read_diaries(world.folder, "last.diary")
    _collect_answers(fleet, commands)
    with suppress(AssertionError):  # the checker names the caches
        wait_for(lambda: not any(node.cached() for node in world.nodes), timeout=20)
    return commands


def _accidents(world):
    for node in world.nodes:
        if node.process.poll() is not None:
            yield Violation("agent died", "", node.id, node.log[-500:])
        for event in node.events("unexpected error") + node.events("displaced"):
            yield Violation("agent erred", "", node.id, json.dumps(event)[-500:])
