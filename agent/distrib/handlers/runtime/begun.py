"""A run that another process works on. While it is quick, it needs no thread."""

from collections.abc import Sequence
from typing import Literal, Protocol

from distrib.handlers.action import Action
from distrib.handlers.outcome import Outcome
from distrib.handlers.runtime.job import Job

#: `over`: `finish` returns at once. `troubled`: only `finish` can take it further, and may block.
Stage = Literal["working", "over", "troubled"]


class Begun(Protocol):
    #: One of them turns readable when `advance` has something to do.
    descriptors: Sequence[int]

    def advance(self) -> Stage:
        """Does not block."""

    def finish(self) -> Outcome:
        """Blocks until the run has ended, and ends it at its timeout or when it is cancelled."""


class NonBlockingAction(Action):
    def begin(self, job: Job) -> Begun | None:
        """Starts a run without blocking. None if it cannot, and has done nothing."""
        raise NotImplementedError
