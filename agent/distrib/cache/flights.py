"""Lets callers that miss the same key share a computation, as long as that does them no harm."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from distrib.cache import snapshots
from distrib.cache.basis import NEVER, UNKNOWN, Basis
from distrib.cache.entries import MISSING, CacheEntry, still_names
from distrib.cache.frames import Frame
from distrib.cache.freshness import provisional_until
from distrib.cache.layout import entry_slots, now
from distrib.cache.locking import lock
from distrib.cache.store import EntryTable
from distrib.cache.trails import Trail, current_trail, pass_on
from distrib.common.forks import register_at_fork

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

#: After this many seconds one more caller starts to compute, since the first may be stuck on what
#: the others hold. That one gets twice as long, and so on.
PATIENCE = 1.5
#: A caller that has waited in vain for this many computations does its own.
_MOST_LETDOWNS = 2
#: Libraries do not derive their timeouts from TimeoutError. A wrong match costs one computation.
_TIMEOUT_NAMES = "timeout", "timelimit", "deadline", "cancel"


class Flight:
    def __init__(self, miss: "Miss", frame: Frame, before: "Flight | None") -> None:
        self.key, self.frame, self.loop = miss.key, frame, miss.loop
        self.thread = threading.get_ident()
        self.has_connection = snapshots.has_connection()
        self.patience: float = PATIENCE
        if before and frame.began >= before.overdue_at:
            self.patience = 2 * before.patience
        #: Shared with the key's earlier flights that still run: whichever ends wakes them all.
        self.waiters: dict[Miss, Callable[[], object]] = before.waiters if before else {}
        #: Set when it ends.
        self.basis: Basis | None = None
        self.value = MISSING
        self.error: tuple[BaseException, TracebackType | None] | None = None

    @property
    def overdue_at(self) -> float:
        return self.frame.began + self.patience


#: By table and hash of the key, the newest flight that others may join.
_flights: dict[tuple[EntryTable, int], Flight] = {}
register_at_fork(after_in_child=_flights.clear)


class Miss:
    """One caller's way to a value: wait while `must_wait`, then compute if `value` is MISSING."""

    def __init__(
        self,
        table: EntryTable,
        key: Hashable,
        tags: list[str],
        loop: "AbstractEventLoop | None",
        is_alone: bool,
    ) -> None:
        #: It takes no other caller's value, and waits for none.
        self._is_alone = is_alone
        self._table, self.key, self._tags, self.loop = table, key, frozenset(tags), loop
        self._place = table, hash(key)
        #: When it first met a flight, and the sequence number and time of the purge before that.
        self._arrival: tuple[float, int, float] | None = None
        self._letdowns = 0
        self._joined: Flight | None = None
        self.value: Any = MISSING
        self.entry: CacheEntry | None = None

    def must_wait(self) -> bool:
        """If so, call `wait_with`. It raises the error of a computation that it has shared."""
        with lock:
            if self._is_alone:
                self._own = Flight(self, self._table.begin(Trail(), self._tags), None)
                return False
            if entry := self._table.find(self.key, self._tags):
                self.value, self.entry = entry.value, entry
                pass_on(entry.basis)
                if self._joined:  # it is no hit: it may have begun before the caller's computation
                    pass_on(Basis(date=entry.date))
                return False
            if self._joined and self._joined.basis and self._take(self._joined, self._joined.basis):
                return False
            if self._joined and now() < self._joined.overdue_at:  # another of its key has ended
                return True
            flight = _flights.get(self._place)
            flight = flight if flight and flight.key == self.key else None
            frame = self._table.begin(Trail(), self._tags)
            if flight and self._may_join(flight, frame):
                self._joined = flight
                return True
            self._own, self._joined = Flight(self, frame, flight), None
            if not frame.own.is_private:
                _flights[self._place] = self._own
            return False

    def _may_join(self, flight: Flight, frame: Frame) -> bool:
        if self._letdowns >= _MOST_LETDOWNS or now() >= flight.overdue_at:
            return False
        is_same_loop = self.loop and self.loop is flight.loop
        if (flight.thread == threading.get_ident() and not is_same_loop) or (
            (trail := current_trail()) and trail.is_within(flight.frame.trail)
        ):
            return False  # it would wait for itself
        if flight.loop and not flight.loop.is_running():
            return False
        if frame.own.is_private or (snapshots.has_connection() and not flight.has_connection):
            return False  # it holds locks or a connection, which the other may need
        own = flight.frame.own
        return self._was_fresh(flight, own)

    def _was_fresh(self, flight: Flight, basis: Basis) -> bool:
        """Whether a hit at this caller's arrival could have given the flight's value."""
        table, frame = self._table, flight.frame
        self._arrival = arrived, sequence, purged_at = self._arrival or (
            now(),
            *table.newest_purge(),
        )
        if not frame.view or arrived >= min(basis.expires, frame.began + table.ttl):
            return False
        if (
            frame.sequence >= sequence
            and basis.date > purged_at
            and arrived < provisional_until(basis.date, purged_at, table.lag)
        ):
            return True  # no purge at all came between its date and the arrival
        slots = entry_slots(basis.tags | self._tags)
        return arrived < table.judge(self._place[1], frame, basis, slots)

    def _take(self, flight: Flight, basis: Basis) -> bool:
        """The outcome of a flight whose value is not in the table, if this caller may have it."""
        own, self._joined = flight.frame.own, None
        self._letdowns += 1
        if basis.is_private or (flight.value is MISSING and not flight.error):
            return False
        # What was known at the start was checked on joining. Later purges are no harm to a waiter.
        is_known = (basis.tags, basis.marks, basis.date, basis.expires) == (
            own.tags, own.marks, own.date, own.expires
        )  # fmt: skip
        if not (is_known or self._was_fresh(flight, basis)):
            return False
        pass_on(Basis(basis.tags | self._tags, date=basis.date, expires=NEVER))
        if flight.error:
            error, traceback = flight.error
            raise error.with_traceback(traceback)  # or each waiter would lengthen it
        self.value = flight.value
        return True

    def wait_with(self, wake: Callable[[], object]) -> float:
        """Returns how long to wait for a call of `wake`. Call `stop_waiting` afterwards."""
        with lock:
            assert self._joined
            self._joined.waiters[self] = wake
            return 0 if self._joined.basis else self._joined.overdue_at - now()

    def stop_waiting(self) -> None:
        with lock:
            assert self._joined
            self._joined.waiters.pop(self, None)

    def __enter__(self) -> Self:
        """The block computes `value`."""
        self._own.frame.trail.__enter__()
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: Any) -> None:
        flight, basis = self._own, UNKNOWN
        del self._own  # an error's traceback leads back here
        flight.frame.trail.__exit__()
        try:
            # The garbage collector ends an abandoned coroutine, in the middle of any other code.
            if not isinstance(error, GeneratorExit):
                basis = flight.frame.gather()
                self._keep(flight.frame, basis, error)
        finally:
            if isinstance(error, Exception) and not _is_timeout(error):
                flight.error = error, traceback
            self._land(flight, basis)

    def _keep(self, frame: Frame, basis: Basis, error: BaseException | None) -> None:
        if not error and still_names(self.key, self._place[1]):
            with lock:
                expires = frame.began + self._table.ttl
                self.entry = self._table.keep(self.key, self.value, frame, basis, expires)
        # Whoever catches an error depends on what caused it.
        for it in [basis] if error else basis_of_fill(basis, self.entry):
            pass_on(it)

    def _land(self, flight: Flight, basis: Basis) -> None:
        with lock:
            flight.value, flight.basis = self.value, basis
            if _flights.get(self._place) is flight:
                del _flights[self._place]
            # If one must take over, the newest has the most time left before its own timeout.
            for wake in reversed(list(flight.waiters.values())):
                with suppress(RuntimeError):  # its loop is closed
                    wake()


def basis_of_fill(basis: Basis, entry: CacheEntry | None) -> list[Basis]:
    """What a computation inherits from one that ran inside it."""
    return [basis, entry.basis if entry else Basis(expires=NEVER)]


def _is_timeout(error: BaseException) -> bool:
    """A caller's deadline says nothing about the others'."""
    chain = filter(None, [error, error.__cause__, error.__context__])
    names = " ".join(kind.__name__ for it in chain for kind in type(it).__mro__).lower()
    return any(it in names for it in _TIMEOUT_NAMES)
