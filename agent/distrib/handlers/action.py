"""What a kind of handler implements."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

from msgspec import Struct

from distrib.handlers.outcome import Outcome
from distrib.handlers.runtime.job import Context, Job


class Action(Struct):
    """A kind of handler. Its fields are its config keys, and one has its entry point's name.

    `__post_init__` may raise ValueError to refuse the config.
    """

    # True if `run` returns promptly once `job.stopped`. Otherwise it gets a thread of its own,
    # which is abandoned if it is still running after the timeout.
    stops_itself: ClassVar[bool] = False
    # True if `run` itself validates the arguments that the config does not declare.
    judges_arguments: ClassVar[bool] = False
    # True if a purge passes over it, unless its config says `on_purge = "run"`.
    skips_purges: ClassVar[bool] = False

    # True if `run` is so quick that the agent's main thread may do it.
    is_instant: ClassVar[bool] = False

    @property
    def works_after_result(self) -> bool:
        """If so, an `on_join` handler runs again after a crash, which may have cut that short."""
        return False

    def run(self, job: Job) -> Outcome:
        """Does the work. An exception makes the result `failed`."""
        raise NotImplementedError(f"{type(self).__name__} has no run method")

    def actions(self) -> Iterable["Action"]:
        """Itself, or the actions that it is made of."""
        return (self,)

    def templates(self) -> Iterable[str]:
        """The texts that `run` gives to `job.fill`, so that a wrong `{name}` is found early."""
        return ()

    def vet(self, texts: Mapping[str, str], free: frozenset[str]) -> None:
        """Raises UsageError if an argument would be read as code, an option or a host name.

        `free` names the arguments that no type, pattern or choices constrain.
        """

    def check(self, context: Context) -> list[str]:
        """Why `run` could not work here, each with its fix. Changes nothing."""
        return []

    def start(self, context: Context) -> None:
        """Called by a running agent before the first run. Must not block."""

    def stop(self, context: Context) -> None:
        """Undoes `start`: after a reload once the runs have ended, and at exit. Must not block."""
