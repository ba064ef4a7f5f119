"""The systems under test. Each is a module here with:

- `SIZES`, the numbers of nodes that it is timed with by default;
- `running(folder, nodes)`, a context manager that starts it and gives a `RunningFleet`.
"""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

BASELINE = "distrib-postgres"
ALL = (BASELINE, "distrib-sqlite", "celery-redis")


class RunningFleet(NamedTuple):
    caches: dict[str, Path]
    """Each node's cache folder, by the node's name."""

    broadcast: Callable[[str], list[str]]
    """Runs a command on all nodes, waits for them, and names those that answered with success."""


def load(name):
    """Imported on demand, so that timing distrib alone needs no peer installed."""
    return import_module(f"{__name__}.{name.replace('-', '_')}")
