"""Fleets with default settings on a stock MariaDB: idle statements a second, and `clearCache`."""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack

from benchmarks import ROOT
from benchmarks.scale_agents import time_command, wait_until_ready
from support.cluster import Cluster
from support.processes import Child, environment
from support.servers import MariaDB

_PER_PROCESS = 25


def start_agents(stack, cluster, count):
    defaults = {"heartbeat": None, "poll": None}
    if count <= _PER_PROCESS:
        cluster.nodes(count, instance=defaults)
        return
    nodes = cluster.nodes(count, start=False, instance=defaults)
    for start in range(0, count, _PER_PROCESS):
        some = nodes[start : start + _PER_PROCESS]
        argv = [sys.executable, "-m", "benchmarks.scale_agents", "--host"]
        with some[0].log_file.open("ab") as log:
            configs = (it.config for it in some)
            process = Child([*argv, *configs], cwd=ROOT, env=environment(), stdout=log, stderr=log)
        stack.callback(process.destroy)
        wait_until_ready(process, some[0], len(some))


def statements(server):
    return int(server.sql("SHOW GLOBAL STATUS LIKE 'Questions'")[0][1])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.polling", description=__doc__)
    parser.add_argument("--nodes", nargs="+", type=int, default=[10, 50, 200])
    for count in parser.parse_args().nodes:
        with ExitStack() as stack:
            server = stack.enter_context(MariaDB())
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="distrib-bench-"))
            cluster = stack.enter_context(Cluster(folder, server.create_database()))
            start_agents(stack, cluster, count)
            seconds = max(count / 8, 10)
            time.sleep(seconds + 5)  # until every agent has counted the whole fleet
            before = statements(server)
            time.sleep(seconds)
            rate = (statements(server) - before) / seconds
            rounds = 21 if count <= 50 else 3
            clear, purge = (
                time_command(cluster, count, rounds, it) for it in ("clearCache", "purge")
            )
            print(
                f"{count} nodes: {rate:.0f} idle statements a second;"
                f" clearCache {clear} ms; a purge {purge} ms",
                flush=True,
            )


if __name__ == "__main__":
    main()
