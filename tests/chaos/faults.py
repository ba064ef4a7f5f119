"""Each fault is a generator: it does harm, yields for how many seconds, and then mends it."""

import signal
import sqlite3
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from functools import partial

from chaos.workload import RUNS
from support.waiting import wait_for


class Faults:
    """The seed fixes the faults' kinds and order. Victims and timing also depend on the host."""

    def __init__(self, world, random):
        self._world, self._random = world, random
        self._mending, self._busy = [], set()
        self.done = Counter()
        #: By name: the fault, and its share.
        self.kinds = {
            "KILL agent": (self._kill_agent, 14),
            "STOP agent": (self._stop_agent, 22),
            "restart agent": (self._restart_agent, 6),
            "join": (self._join, 2),
            "KILL sender": (self._kill_sender, 3),
            "STOP sender": (self._stop_sender, 5),
        }
        if world.proxies:
            self.kinds["cut"] = self._cut, 22
            self.kinds["cut at COMMIT"] = self._cut_at_commit, 14
            self.kinds["stall"] = self._stall, 9
        else:
            self.kinds["lock database"] = self._lock_database, 5
        for name, server in world.servers.items():
            self.kinds[f"crash {name}"] = partial(self._crash, server), 2

    def plan(self, count):
        """Every kind once, and the rest by their shares."""
        names, shares = list(self.kinds), [share for _, share in self.kinds.values()]
        plan = names + self._random.choices(names, shares, k=max(count - len(names), 0))
        self._random.shuffle(plan)
        return plan

    def inflict(self, name):
        """False if all who could suffer it are suffering already."""
        fault = self.kinds[name][0]()
        try:
            seconds = next(fault)
        except _NoVictimError:
            return False
        self._mending.append((time.monotonic() + seconds, fault))
        self.done[name] += 1
        return True

    def mend(self):
        """Moves on the faults whose time is up. Returns whether all are over."""
        mending, self._mending = self._mending, []
        for due, fault in mending:
            if due > time.monotonic():
                self._mending.append((due, fault))
            elif (seconds := next(fault, None)) is not None:
                self._mending.append((time.monotonic() + seconds, fault))
        return not self._mending

    @contextmanager
    def _one_of(self, candidates):
        if not (free := [it for it in candidates if it not in self._busy]):
            raise _NoVictimError
        self._busy.add(victim := self._random.choice(free))
        yield victim
        self._busy.remove(victim)

    def _while(self):
        """Mostly brief, and at times long enough for a node to turn late and lose its leases."""
        longest = self._world.size.longest_fault
        return self._random.uniform(0, longest if self._random.random() < 0.2 else longest / 8)

    def _kill_agent(self):
        with self._one_of(self._world.nodes) as node:
            with suppress(AssertionError):  # in mid-run, if there is a run soon
                wait_for(lambda: _last_line(node.folder / RUNS).startswith(b"+"), timeout=0.2)
            node.kill()
            yield self._while()
            yield from self._world.starting(node)

    def _restart_agent(self):
        with self._one_of(self._world.nodes) as node:
            node.signal(signal.SIGTERM)
            yield 0
            while node.process.poll() is None:
                yield 0.05
            assert node.process.returncode == 0, f"{node.id} failed to stop:\n{node.log[-2000:]}"
            yield self._while()
            yield from self._world.starting(node)

    def _stop_agent(self):
        with self._one_of(self._world.nodes) as node:
            yield from self._freeze(node.process)

    def _join(self):
        with self._one_of([self._world.add_node()]) as node:
            yield 0
            yield from self._world.starting(node)

    def _kill_sender(self):
        with self._one_of(self._world.senders) as name:
            self._world.senders[name].kill()
            self._world.senders[name].wait()
            yield 0
            self._world.start_sender(name)

    def _stop_sender(self):
        with self._one_of(self._world.senders) as name:
            yield from self._freeze(self._world.senders[name])

    def _freeze(self, process):
        process.send_signal(signal.SIGSTOP)
        yield self._while()
        process.send_signal(signal.SIGCONT)

    def _cut(self):
        with self._one_of(self._world.proxies) as proxy:
            proxy.cut()
            yield 0

    def _cut_at_commit(self):
        """The client cannot know whether the server has acted on it."""
        with self._one_of(self._world.proxies) as proxy:
            sprung = proxy.cut_after(b"COMMIT", forward=self._random.random() < 0.7)
            yield 0.5
            if not sprung.is_set():
                proxy.cut()

    def _stall(self):
        with self._one_of(self._world.proxies) as proxy:
            proxy.pause()
            yield self._while()
            proxy.resume()

    def _lock_database(self):
        connection = sqlite3.connect(self._world.file, timeout=0.5, isolation_level=None)
        with closing(connection):
            try:
                connection.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:  # a stopped process has the lock, or an earlier fault
                raise _NoVictimError from None
            yield self._while()

    def _crash(self, server):
        with self._one_of([server]):
            server.crash()
            yield 0
            server.start()


class _NoVictimError(Exception):
    pass


def _last_line(path):
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 40, 0))
        return file.read().rstrip().rpartition(b"\n")[2]
