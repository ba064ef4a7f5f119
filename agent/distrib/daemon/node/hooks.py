"""The handlers that the agent runs once for the fleet. No table has them, so no sender can."""

from dataclasses import replace
from typing import NamedTuple

from msgspec import Struct

from distrib.config import Config
from distrib.config.settings import Duration, Table
from distrib.handlers import Handler, Host

ON_FAILURE, AFTER_PURGES = "alerts.on_failure", "purges.after"
_FOR_COMMANDS = {
    *("args", "lane", "signed", "on_join"),
    *("coalesce", "trusted_keys", "repeatable", "block_traffic"),
}


class AlertSettings(Struct):
    on_failure: Table


class PurgeSettings(Struct):
    after: Table
    wait: Duration = 30


class AfterPurges(NamedTuple):
    handler: Handler
    #: For how long a node may hold a purge back.
    wait: float


def alert_handler(config: Config, host: Host) -> Handler | None:
    if config.alerts is None:
        return None
    table = config.alerts.parse(AlertSettings).on_failure
    handler = _hook(ON_FAILURE, table, host, args={"summary": {}})
    with table.checking():  # a summary is free text, and must be refused now if it would be code
        handler.bind({"summary": "deploy has failed on web-1"})
    return handler


def after_purges(config: Config, host: Host) -> AfterPurges | None:
    if config.purges is None:
        return None
    settings = config.purges.parse(PurgeSettings)
    if "attempts" in settings.after.data:
        raise settings.after.error("it is tried until it succeeds: remove this key", "attempts")
    return AfterPurges(_hook(AFTER_PURGES, settings.after, host, repeatable=True), settings.wait)


def _hook(name: str, table: Table, host: Host, **options: object) -> Handler:
    for key in table.data.keys() & _FOR_COMMANDS:
        raise table.error(f"{name} does not take this key", key)
    data = {"timeout": 60, **table.data, "lane": name, "signed": False, **options}
    return Handler(name, replace(table, data=data), host)
