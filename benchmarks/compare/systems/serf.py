"""Serf's agents on their default profile. It has no Python client, so each query is a process."""

import re
import subprocess
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.compare.systems import (
    RunningFleet,
    make_caches,
    output_of,
    start_daemon,
    wait_until_up,
)
from support.servers import find_program
from support.servers.ports import HOST, Port

# A handler that prints nothing sends no response.
_HANDLERS = [
    "-event-handler=query:true=/bin/true && echo ok",
    "-event-handler=query:clearCache=rm -r cache/* && echo ok",
]
_ACK = re.compile(r"Ack from '(.+)'")
_RESPONSE = re.compile(r"Response from '(.+)': ok")


def query(serf, rpc, nodes, name, answer):
    """`serf query` always waits out its timeout, so it is ended at the last answer."""
    acks = [] if answer is _ACK else ["-no-ack"]
    argv = [serf, "query", f"-rpc-addr={rpc}", "-timeout=15s", *acks, name]
    succeeded = set()
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            succeeded.update(answer.findall(line))
            if len(succeeded) == nodes:
                process.kill()
                break
    return list(succeeded)


def free_addresses(count):
    ports = [Port() for _ in range(count)]
    for port in ports:
        port.release()  # Serf needs the UDP port too
    return [f"{HOST}:{port.number}" for port in ports]


@contextmanager
def running(folder, nodes):
    serf = find_program("serf", "serf")
    caches = make_caches(folder, nodes)
    addresses = free_addresses(2 * nodes)
    binds, rpcs = addresses[:nodes], addresses[nodes:]
    with ExitStack() as cleanup:
        agents = []
        for (name, cache), bind, rpc in zip(caches.items(), binds, rpcs, strict=True):
            join = [f"-retry-join={binds[0]}", "-retry-interval=1s"] if agents else []
            argv = [serf, "agent", f"-node={name}", f"-bind={bind}", f"-rpc-addr={rpc}", *join]
            agents.append(start_daemon(cleanup, [*argv, *_HANDLERS], cache.parent))

        def knows_all(rpc):
            try:
                return output_of([serf, "members", f"-rpc-addr={rpc}"]).count("alive") == nodes
            except RuntimeError:  # not listening yet
                return False

        for rpc in rpcs:
            wait_until_up(agents, partial(knows_all, rpc), "Serf's agents to find each other")
        ask = partial(query, serf, rpcs[0], nodes)
        forms = {
            "true": {"by its CLI": partial(ask, "true", _RESPONSE)},
            "clearCache": {"by its CLI": partial(ask, "clearCache", _RESPONSE)},
            "cli": {"to the last ack": partial(ask, "ping", _ACK)},
            "help": {"": [serf]},
        }
        yield RunningFleet(caches, [agent.pid for agent in agents], forms)
