"""What a config's handlers need from the machine, read from their keys alone."""

import os
import re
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
    #: None for the agent's own, here and below.
    user: str | None


class UnitCall(NamedTuple):
    handler: str
    verb: str
    unit: str
    user: str | None


class Needs:
    def __init__(self, config: Config) -> None:
        self.caches: list[Cached] = []
        #: By user.
        self.written: dict[str | None, list[Path]] = {None: []}
        self.unit_calls: list[UnitCall] = []
        #: Each user that is named, with a handler that names it.
        self.users: dict[str, str] = {}
        #: Those of them that do more than clear caches.
        self.program_users: set[str] = set()
        #: By handler: its program, if that changes the user.
        self.escalations: dict[str, str] = {}
        alerts = _parts(config.alerts, "on_failure") if config.alerts else []
        after = _parts(config.purges, "after") if config.purges else []
        for name, table in [
            *config.handlers.items(),
            *(("alerts.on_failure", it) for it in alerts),
            *(("purges.after", it) for it in after),
        ]:
            self._add(name, table, None)

    def _add(self, name: str, table: Table, outer_user: str | None) -> None:
        step = table.split(_Step.__struct_fields__)[0].parse(_Step)
        user, folders = step.user or outer_user, [*step.clear, *step.nginx]
        for inner in (steps := _parts(table, "steps")):
            self._add(name, inner, user)
        self.caches += [Cached(name, it, step.missing_ok, user) for it in folders]
        self.written.setdefault(user, []).extend(step.writes)
        if isinstance(step.memory, Path):
            self.written[None].append(step.memory.parent)
        if user:
            self.users[user] = name
            if not (folders or steps or step.memory):
                self.program_users.add(user)
        program = os.path.basename(step.run[0]) if step.run else ""
        if program in ("sudo", "su", "doas", "runuser", "pkexec"):
            self.escalations[name] = program
        verb, *units = [it for it in step.run[1:] if not it.startswith("-")] or [""]
        if program == "systemctl" and verb in _VERBS and "--user" not in step.run:
            units = [it if _UNIT_TYPE.fullmatch(it) else f"{it}.service" for it in units]
            self.unit_calls += [UnitCall(name, _VERBS[verb], it, user) for it in units]


def _parts(table: Table, key: str) -> list[Table]:
    """The table under that key, or each of those in a list there."""
    found = table.data.get(key)
    listed = found if isinstance(found, list) else [found]
    return [
        replace(table, data=it, keys=(*table.keys, key)) for it in listed if isinstance(it, dict)
    ]
