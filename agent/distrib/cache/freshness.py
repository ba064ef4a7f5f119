"""Decides for how long a value may be served."""

import math
from collections.abc import Collection

from distrib.cache.basis import NEVER, Basis
from distrib.cache.layout import EVERYTHING, Slots
from distrib.cache.process import process
from distrib.cache.reader import View


def servable_until(
    basis: Basis,
    slots: Collection[Slots],
    marks: Collection[int],
    view: View,
    sequence: int,
    lag: float,
) -> float:
    """`sequence` is the file's at the start of the computation.

    The date alone would not do. The agent reads the clock before it writes the slots, and a hit in
    between still gives the purged value.
    """
    purged = view.last_purge(slots)
    purged_here = process.last_purge(slots, [EVERYTHING])
    known = min(sequence, view.sequence_before(basis.date))
    if max(purged, view.last_purge([EVERYTHING])) > known or basis.is_private:
        return NEVER
    if max(purged_here, process.last_purge(marks)) >= basis.date:
        return NEVER
    if basis.is_from_primary:
        return basis.expires
    changed_at = max(view.time_of(max(purged, view.last_clear())), purged_here)
    return min(basis.expires, provisional_until(basis.date, changed_at, lag))


def provisional_until(date: float, changed_at: float, lag: float) -> float:
    """A value that is made soon after a change may be from a replica that lacks the change."""
    age = date - changed_at
    return date + max(1, 3 * age) if lag and age <= lag else math.inf
