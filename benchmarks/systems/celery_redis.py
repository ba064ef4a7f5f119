"""Celery's remote control on Redis, with the workers' chatter turned off."""

import socket
import sys
from contextlib import ExitStack, contextmanager

from celery import Celery

from benchmarks import ROOT
from benchmarks.systems import RunningFleet
from support.ports import HOST
from support.processes import Child, environment
from support.servers import Server, find_program
from support.waiting import wait_for

SIZES = (10, 50)
_LEAN = ["--pool=solo", "--without-gossip", "--without-mingle", "--without-heartbeat"]


class Redis(Server):
    def _command(self):
        return [find_program("redis-server", "redis-server"), "--bind", HOST, "--port", self.port]

    def _ping(self):
        socket.create_connection((HOST, self.port)).close()


def start_worker(name, home, broker):
    app = ["--app", "benchmarks.systems.celery_worker", "--broker", broker]
    argv = [sys.executable, "-m", "celery", *app, "worker", "--hostname", name, *_LEAN]
    with (home / "worker.log").open("wb") as log:
        return Child(argv, cwd=home, env=environment({"PYTHONPATH": ROOT}), stdout=log, stderr=log)


@contextmanager
def running(folder, nodes):
    names = [f"web-{number}@localhost" for number in range(1, nodes + 1)]
    caches = {name: folder / name / "cache" for name in names}
    with Redis() as redis, ExitStack() as cleanup:
        broker = f"redis://{HOST}:{redis.port}"
        workers = {}
        for name, cache in caches.items():
            cache.mkdir(parents=True)
            workers[name] = start_worker(name, cache.parent, broker)
            cleanup.callback(workers[name].destroy)
        control = cleanup.enter_context(Celery(broker=broker)).control

        def broadcast(command, timeout=60):
            # With a limit, it returns at the last reply instead of waiting out the timeout.
            replies = control.broadcast(command, reply=True, limit=nodes, timeout=timeout)
            return [name for reply in replies for name, answer in reply.items() if "ok" in answer]

        def all_answer():
            for name, worker in workers.items():
                assert worker.poll() is None, (folder / name / "worker.log").read_text()
            return len(broadcast("ping", timeout=1)) == nodes

        wait_for(all_answer, timeout=60 + 2 * nodes, what="Celery's workers to answer")
        yield RunningFleet(caches, broadcast)
