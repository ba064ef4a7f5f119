"""Each run has its own context variables, but a module is imported only once.

So what a module sets while a run imports it must outlast that run.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar, copy_context
from importlib.machinery import SourceFileLoader
from typing import Any

_DECIMAL_SETTINGS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


class LateImports:
    def __init__(self) -> None:
        self._variables: dict[ContextVar[Any], Any] = {}
        #: That context is changed in place, by the run too, so it cannot be carried over.
        self.have_changed_decimal = False
        original = SourceFileLoader.exec_module

        def exec_module(loader: SourceFileLoader, module: Any) -> None:
            changes, before = decimal_changes(), copy_context()
            original(loader, module)
            self.have_changed_decimal |= decimal_changes() != changes
            for variable, value in copy_context().items():
                if before.get(variable) is not value and variable.name != "decimal_context":
                    self._variables[variable] = value

        SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]

    def carry_over(self) -> None:
        """Call it outside a run."""
        while self._variables:
            variable, value = self._variables.popitem()
            variable.set(value)


def decimal_changes() -> list[object] | None:
    """None while the settings are the defaults."""
    decimal: Any = sys.modules.get("decimal")
    if not hasattr(decimal, "getcontext"):
        return None
    current, default = (
        [dict(it.traps), *(getattr(it, name) for name in _DECIMAL_SETTINGS)]
        for it in (decimal.getcontext(), decimal.DefaultContext)
    )
    return None if current == default else current
