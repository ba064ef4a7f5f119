"""What a config's handlers need from the machine, read from their keys alone."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from distrib.config import Config
from distrib.config.settings import Table, Text

#: The verbs of `systemctl` that change one unit, and what polkit calls each.
_VERBS = {
    **{it: it for it in ("start", "stop", "restart", "reload", "kill", "try-restart")},
    "reload-or-restart": "reload-or-restart",
    "try-reload-or-restart": "reload-or-try-restart",
}
_UNIT_TYPE = re.compile(r".*\.(service|socket|target|timer|path|mount)")


class _Step(Struct):
    clear: list[Path] = []
    nginx: list[Path] = []
    writes: list[Path] = []
    memory: bool | Path = False
    run: list[Text] = []
    user: Text | None = None
    missing_ok: bool = False


class Cached(NamedTuple):
    handler: str
    folder: Path
    missing_ok: bool


class UnitCall(NamedTuple):
    handler: str
    verb: str
    unit: str


class Needs:
    def __init__(self, config: Config) -> None:
        self.caches: list[Cached] = []
        self.written: list[Path] = []
        self.unit_calls: list[UnitCall] = []
        #: By handler: the user that it names, and its program if that changes the user.
        self.users: dict[str, str] = {}
        self.escalations: dict[str, str] = {}
        alerts = _parts(config.alerts, "on_failure") if config.alerts else []
        after = _parts(config.purges, "after") if config.purges else []
        for name, table in [
            *config.handlers.items(),
            *(("alerts.on_failure", it) for it in alerts),
            *(("purges.after", it) for it in after),
        ]:
            for step in _steps(table):
                self._add(name, step)

    def _add(self, name: str, step: _Step) -> None:
        self.caches += [Cached(name, it, step.missing_ok) for it in (*step.clear, *step.nginx)]
        self.written += step.writes
        if isinstance(step.memory, Path):
            self.written.append(step.memory.parent)
        if step.user:
            self.users[name] = step.user
        program = os.path.basename(step.run[0]) if step.run else ""
        if program in ("sudo", "su", "doas", "runuser", "pkexec"):
            self.escalations[name] = program
        verb, *units = [it for it in step.run[1:] if not it.startswith("-")] or [""]
        if program == "systemctl" and verb in _VERBS and "--user" not in step.run:
            units = [it if _UNIT_TYPE.fullmatch(it) else f"{it}.service" for it in units]
            self.unit_calls += [UnitCall(name, _VERBS[verb], it) for it in units]


def _steps(table: Table) -> Iterator[_Step]:
    yield table.split(_Step.__struct_fields__)[0].parse(_Step)
    for step in _parts(table, "steps"):
        yield from _steps(step)


def _parts(table: Table, key: str) -> list[Table]:
    """The table under that key, or each of those in a list there."""
    found = table.data.get(key)
    listed = found if isinstance(found, list) else [found]
    return [
        replace(table, data=it, keys=(*table.keys, key)) for it in listed if isinstance(it, dict)
    ]
