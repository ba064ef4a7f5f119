"""Connects to the first of a server's addresses that works, in bounded time."""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from distrib.errors import RegisterError, SetupError
from distrib.registry.sql.connections.address import Address

T = TypeVar("T")
Target = TypeVar("Target", bound=Hashable)

#: libpq allows no shorter wait.
_SHORTEST = 2


def dial(
    address: Address,
    targets: Sequence[Target],
    connect: Callable[[Target, float], T],
    timeout: float,
) -> T:
    """The targets share the timeout. Drivers give all of it to each, which adds up to more than
    a watchdog allows. A target that has stalled is tried last, so the next call gets further."""
    stalled_at = address.stalled_at = {it: address.stalled_at.get(it, 0.0) for it in targets}
    deadline = time.monotonic() + timeout
    errors: list[RegisterError] = []
    for target in sorted(targets, key=stalled_at.__getitem__):
        began = time.monotonic()
        if errors and began >= deadline:
            break
        share = max((deadline - began) / (len(targets) - len(errors)), min(_SHORTEST, timeout))
        try:
            return connect(target, share)
        except RegisterError as error:
            errors.append(error)
            if time.monotonic() - began > share / 2:
                stalled_at[target] = time.monotonic()
    # A refused login is more useful to report than a server that is down.
    raise next((it for it in errors if isinstance(it, SetupError)), errors[-1])
