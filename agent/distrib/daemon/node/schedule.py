"""A `[[schedule]]` entry of the config."""

import json
import time
from hashlib import sha256
from typing import Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from msgspec import Struct

from distrib.common.text import call_text, did_you_mean
from distrib.config.settings import Table, Text
from distrib.daemon.node.cron import NEVER_FIRES, Cron
from distrib.errors import UsageError
from distrib.fleet.model.instances import ScheduleFacts
from distrib.handlers import HandlerTable
from distrib.registry.messages.bodies import check_body


class ScheduleSettings(Struct):
    cron: str
    command: Text
    on: Literal["each", "one"] = "each"
    timezone: str | None = None
    args: dict[str, Any] = {}


class Schedule:
    def __init__(self, table: Table, handlers: HandlerTable) -> None:
        settings = table.parse(ScheduleSettings)
        self.on = settings.on
        line = " ".join(settings.cron.split())[:200]
        self.zone = _zone(table, settings.timezone)
        with table.checking("cron"):
            self.cron = Cron(settings.cron)
        if self.cron.next_tick(time.time(), self.zone) is None:
            raise table.error(NEVER_FIRES, "cron")
        if settings.command not in handlers:
            raise table.error(handlers.explain_missing(settings.command), "command")
        self.handler = handlers[settings.command]
        with table.checking("args"):
            self.args = _as_json(settings.args)
            self.handler.bind(self.args)
        # Nodes compete for a tick under this key, so it must not change between versions.
        when = self.cron.times, self.cron.fixed_time, settings.timezone
        meaning = *when, settings.command, self.args, self.on
        self.key = sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:32]
        arguments = call_text("", self.args).strip()[:200]
        self.facts = ScheduleFacts(
            settings.command, line, settings.on, settings.timezone, self.key, arguments
        )


def _zone(table: Table, name: str | None) -> ZoneInfo | None:
    try:
        return None if name is None else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        hint = did_you_mean(name or "", available_timezones()) or ": name one such as Europe/Paris"
        raise table.error(f"this host knows no zone {name!r:.60}{hint}", "timezone") from None


def _as_json(args: dict[str, Any]) -> dict[str, Any]:
    try:
        plain: dict[str, Any] = json.loads(json.dumps(args, allow_nan=False))
    except (TypeError, ValueError):
        raise UsageError("put dates, times, inf and nan in quotes") from None
    check_body(plain, "the arguments")
    return plain
