"""Keys that sort by the register's clock. A command's id is one."""

import os

from distrib.registry.forks import fork_safe_lock

_DIGITS = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_PAIRS = [first + second for first in _DIGITS for second in _DIGITS]
#: In the year 2540. Keys have room for twice as much.
LAST_TIME = 2**54
_lock = fork_safe_lock()
_latest = 0


def make_key(now: int) -> str:
    """11 base-32 digits of time, then 7 random ones."""
    return key_at(next_moment(now))


def next_moment(now: int) -> int:
    """`now`, or a little later, so that the values strictly increase within a process."""
    global _latest
    with _lock:
        # If `now` is over a minute behind, it comes from another register's clock: start again.
        _latest = moment = _latest + 1 if 0 <= _latest - now < 60_000_000 else now
    return moment


def key_at(moment: int) -> str:
    return _spell(max(moment, 0) << 35 | int.from_bytes(os.urandom(5)) >> 5)


def first_key_at(moment: int) -> str:
    """Sorts before every key that is made from `moment` on."""
    return _spell(max(moment, 0) << 35)[:11]


def _spell(number: int) -> str:
    return "".join([_PAIRS[number >> shift & 1023] for shift in range(80, -1, -10)])
