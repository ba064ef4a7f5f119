"""Waiting on conditions, so that no test depends on how fast the machine is."""

import time


def wait_for(condition, timeout=30, what=None):
    """Call `condition` until it returns something truthy, and return that."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            what = what or condition.__qualname__
            raise AssertionError(f"waited {timeout} s for {what}; the last value was {value!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value
