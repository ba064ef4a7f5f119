"""Stores the output of running commands, for as long as somebody follows them."""

import math
import time

from distrib.daemon.loop.part import Part
from distrib.daemon.pipeline.lanes import Execution
from distrib.daemon.pipeline.pipeline import Pipeline
from distrib.fleet.store.outputs import FOLLOWED_FOR, Tail

_EVERY = 0.3


class LiveOutput(Part):
    is_urgent = True

    def __init__(self, pipeline: Pipeline) -> None:
        self._store, self._me, self._lanes = pipeline.store, pipeline.me, pipeline.lanes
        #: By lane: each run that is followed, and the size of its output when that was stored.
        self._followed: dict[str, tuple[Execution, int]] = {}
        self._store_at = math.inf

    @property
    def due_at(self) -> float:
        return self._store_at

    def run(self) -> None:
        now, running, followed = time.monotonic(), self._lanes.executions, self._followed
        for lane, execution in running.items():
            if lane not in followed and _is_followed(execution, now):
                followed[lane], self._store_at = (execution, 0), 0
        if followed and (
            now >= self._store_at
            or any(running.get(lane) is not it for lane, (it, _) in followed.items())
        ):
            self._store_changes(now)

    def _store_changes(self, now: float) -> None:
        tails, staying = dict[str, Tail](), {}
        for lane, (execution, stored) in self._followed.items():
            has_ended = self._lanes.executions.get(lane) is not execution
            size, data = execution.invocation.job.output.tail()
            if size > stored or (has_ended and size):
                tail = Tail(execution.started, size, data, has_ended)
                asked_for = (it for it in execution.runnables if it.delivery.followed_at > 0)
                tails |= {it.delivery.id: tail for it in asked_for}
            if not has_ended and _is_followed(execution, now):
                staying[lane] = execution, size
        if tails:
            self._store.outputs.put(self._me.id, tails)
        self._followed, self._store_at = staying, now + _EVERY if staying else math.inf


def _is_followed(execution: Execution, now: float) -> bool:
    for runnable in execution.runnables:
        if now - runnable.delivery.followed_at < FOLLOWED_FOR:
            return True
    return False
