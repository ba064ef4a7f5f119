"""The requests, transactions and sessions through which a caller may still see old data.

Each counts for the threads and tasks that have made or used it, and for the tasks that those start.
If all of these have ended, it is not known who has it now, so it counts for every caller.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from distrib.cache.basis import Basis
from distrib.cache.layout import now
from distrib.cache.locking import lock
from distrib.cache.snapshots.statements import may_write, verb
from distrib.cache.trails import current_trail, pass_on
from distrib.common.forks import register_at_fork

_WARN_AFTER = 300


class Snapshot:
    """Whatever it stands for keeps it alive."""

    name = ""
    has_connection = False
    claim: "Callable[[], Claim | None]" = staticmethod(lambda: None)
    was_reported = False

    def is_open(self) -> bool:
        raise NotImplementedError

    def is_done(self) -> bool:
        """Whether those who have claimed it may forget it."""
        return not self.is_open()

    def basis(self) -> Basis | None:
        """For a value that is made from it, while it is open."""
        raise NotImplementedError


class TransactionSnapshot(Snapshot):
    name, has_connection = "transaction", True

    def __init__(self, is_open: Callable[[], bool], began: float, has_written: bool) -> None:
        self._is_open, self.began, self.has_written = is_open, began, has_written
        self.at_end: list[Callable[[], object]] = []
        self._has_ended = self._has_undone = False
        #: For the computations that were under way when it wrote. A commit makes it harmless.
        self._writes = Basis(is_private=True)

    def is_open(self) -> bool:
        return not self._has_ended and self._is_open()

    def basis(self) -> Basis:
        return Basis(date=self.began, is_private=self.has_written)

    def note(self, statement: object) -> None:
        if may_write(statement):
            self.has_written = True
            pass_on(self._writes)
        elif self.has_written and verb(statement) == "rollback":  # to a savepoint
            self._has_undone = True

    def end(self, has_committed: bool) -> None:
        actions, self.at_end, self._has_ended = self.at_end, [], True
        self._writes.is_private = self._has_undone or not has_committed
        for action in actions:
            action()


class Claim:
    """Only contexts refer to it, so it ends with the last one that has used the snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    def __del__(self) -> None:
        if _unclaimed is not None:  # it is None while the interpreter exits
            leave_unclaimed(self.snapshot)


_claims: ContextVar[tuple[Claim, ...]] = ContextVar("distrib_claims", default=())
#: Takes the place of `_claims` for all the contexts of one request.
_shared: ContextVar[list[Claim] | None] = ContextVar("distrib_shared", default=None)
_unclaimed: set[weakref.ref[Snapshot]] = set()
register_at_fork(after_in_child=_unclaimed.clear)  # those of the threads that the child lacks
#: For snapshots that a context variable cannot follow.
finders: list[Callable[[], Iterable[Snapshot]]] = []


@contextmanager
def one_caller() -> Iterator[None]:
    """What is claimed inside, in any copy of this context, counts for all of them."""
    outer = _shared.get()
    _shared.set([] if outer is None else outer)
    try:
        yield
    finally:
        _shared.set(outer)


def _held() -> tuple[Claim, ...]:
    return (*_claims.get(), *shared) if (shared := _shared.get()) else _claims.get()


def claim(snapshot: Snapshot) -> None:
    """The caller has made it, or uses it."""
    if (held := snapshot.claim()) and held in _held():
        return
    held = held or Claim(snapshot)
    snapshot.claim = weakref.ref(held)
    _unclaimed.discard(weakref.ref(snapshot))
    if (shared := _shared.get()) is None:
        _claims.set((*[it for it in _claims.get() if not it.snapshot.is_done()], held))
        return
    shared.append(held)
    for it in [it for it in shared if it is not held and it.snapshot.is_done()]:
        with suppress(ValueError):  # another thread of the request has removed it
            shared.remove(it)


def claim_in_use(snapshot: Snapshot) -> None:
    """For one that was open before. A computation may close it, or use it in another thread."""
    if snapshot.claim() not in _held():
        claim(snapshot)
        if (trail := current_trail()) and snapshot.is_open() and (basis := snapshot.basis()):
            trail.add(basis)


def leave_unclaimed(snapshot: Snapshot) -> None:
    _unclaimed.add(weakref.ref(snapshot, _unclaimed.discard))


def claimed() -> list[Snapshot]:
    return [it.snapshot for it in _held() if it.snapshot.is_open()]


def bases() -> list[Basis]:
    """Of all that count for the caller."""
    snapshots = claimed()
    for reference in _unclaimed.copy() if _unclaimed else ():
        if (it := reference()) and it.is_open():
            snapshots.append(it)
        else:
            _unclaimed.discard(reference)
    for find in finders:
        snapshots += find()
    found = []
    for it in snapshots:
        if basis := it.basis():
            found.append(basis)
            if basis.date < now() - _WARN_AFTER and not it.was_reported:
                it.was_reported = True
                lock.warn(
                    f"a {it.name} has been open for over {_WARN_AFTER} s. Until it ends, distrib "
                    "keeps no value that is computed in it and was purged since it began"
                )
    return found


def is_only_request() -> bool:
    """Whether the caller has no transaction or session. False if in doubt."""
    return not (_unclaimed or (_held() and claimed()))


def has_connection() -> bool:
    return any(it.has_connection for it in claimed())


def at_commit(action: Callable[[], object]) -> bool:
    """Runs it at the commit of each transaction in which the caller has written, if any."""
    writing = [it for it in claimed() if isinstance(it, TransactionSnapshot) and it.has_written]
    for it in writing:
        it.at_end.append(action)
    return bool(writing)
