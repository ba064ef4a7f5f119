"""Run a command on every node of a fleet through the database you already have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distrib.errors import (
    ConfigError,
    DistribError,
    NoTargetsError,
    NotFoundError,
    RegisterError,
    UnroutableError,
    UsageError,
)

if TYPE_CHECKING:
    from distrib.fleet.api import Fleet
    from distrib.fleet.nodes import Node
    from distrib.fleet.reports import Report
    from distrib.fleet.results import Result
    from distrib.fleet.watching import Broadcast
    from distrib.registry.api import Registry
    from distrib.registry.capture import LogHandler, LogProcessor
    from distrib.registry.register import Register

__version__ = "0.1.0"
__all__ = [
    "Broadcast",
    "ConfigError",
    "DistribError",
    "Fleet",
    "LogHandler",
    "LogProcessor",
    "NoTargetsError",
    "Node",
    "NotFoundError",
    "Register",
    "RegisterError",
    "Registry",
    "Report",
    "Result",
    "UnroutableError",
    "UsageError",
]

# Imported on first use, so that `distrib --help` does not wait for SQLAlchemy.
_HOMES = {
    "Broadcast": "fleet.watching",
    "Fleet": "fleet.api",
    "LogHandler": "registry.capture",
    "LogProcessor": "registry.capture",
    "Register": "registry.register",
    "Registry": "registry.api",
    "Node": "fleet.nodes",
    "Report": "fleet.reports",
    "Result": "fleet.results",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'distrib' has no attribute {name!r}")
    return getattr(import_module(f"distrib.{_HOMES[name]}"), name)
