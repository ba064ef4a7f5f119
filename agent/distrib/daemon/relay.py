"""Turns what a MODX site sends into broadcasts, on a thread that the agent never waits for."""

import threading
import time
from contextlib import closing

from distrib.config import Config
from distrib.daemon.intake import Debt, Intake
from distrib.daemon.problems import Problems
from distrib.daemon.site import Site
from distrib.fleet.api import Fleet
from distrib.logs import Logger

_SUBJECT = "modx"
_LONGEST_BACKOFF = 8
_LAST_WAIT = 0.5


class Relay:
    """The main thread's side."""

    def __init__(self, problems: Problems, log: Logger) -> None:
        self._problems = problems
        self._log = log
        self._worker: _Worker | None = None

    def adopt(self, site: Site | None, config: Config) -> None:
        if self._worker and self._worker.site == site:
            self._worker.config = config
            return
        if self._worker:
            self._worker.stopped.set()  # what it still owes has a reminder
        self._worker = _Worker(site, config, self._log) if site else None
        if self._worker:
            self._worker.start()
        self.report()

    def report(self) -> None:
        self._problems.set(_SUBJECT, self._worker.problem() if self._worker else None)

    def close(self) -> None:
        if self._worker:
            self._worker.stopped.set()
            self._worker.join(_LAST_WAIT)


class _Worker(threading.Thread):
    def __init__(self, site: Site, config: Config, log: Logger) -> None:
        super().__init__(name="relay", daemon=True)
        self.site = site
        self.config = config
        self.stopped = threading.Event()
        self._log = log
        self._backend = site.open()
        self._intake = Intake(site, self._backend.store(site.register), log)
        self._owed: list[Debt] = []
        self._paid: list[Debt] = []
        self._failure: str | None = None
        #: What it waits for, and since when.
        self._busy: tuple[str, float] | None = None

    def problem(self) -> str | None:
        busy = self._busy
        is_stuck = busy and time.monotonic() - busy[1] > self.site.patience
        return self._failure or (f"{busy[0]}: no answer" if busy and is_stuck else None)

    def run(self) -> None:
        pause = self.site.poll
        with closing(self._backend):
            while not self.stopped.is_set():
                self._failure = self._round()
                slower = max(min(2 * pause, _LONGEST_BACKOFF), self.site.poll)
                pause = slower if self._failure else self.site.poll
                self.stopped.wait(pause)

    def _round(self) -> str | None:
        """Each step is tried, since either register may be away without the other."""
        failure = None
        for what, step in (
            ("reading the site's register", self._collect),
            ("broadcasting for the site", self._broadcast),
            ("writing to the site's register", self._settle),
        ):
            self._busy = what, time.monotonic()
            try:
                step()
            except Exception as error:
                failure = failure or f"{what}: {self.site.explain(error)}"
        self._busy = None
        return failure

    def _collect(self) -> None:
        self._intake.renew()
        owed = {debt.command for debt in self._owed}
        paid = {debt.key for debt in self._paid}
        for command, found in self._intake.waiting().items():
            sends = [it for it in found if it.key not in paid]
            # A broadcast that failed may have been stored, so later sends wait for their own.
            if sends and command not in owed and (debt := self._intake.take(command, sends)):
                self._owed.append(debt)

    def _broadcast(self) -> None:
        if not self._owed:
            return
        # Closed after each use: an idle agent holds one connection to the fleet's register.
        with Fleet(self.config) as fleet:
            sender = f"modx@{self.config.instance_id}"
            for debt in list(self._owed):
                sent = fleet.broadcast(debt.command, key=debt.key, sender=sender)
                self._log.info("relayed", command=debt.command, id=sent.id)
                self._owed.remove(debt)
                self._paid.append(debt)

    def _settle(self) -> None:
        while self._paid:
            self._intake.settle(self._paid[-1])
            self._paid.pop()
        self._intake.drop_refused()
