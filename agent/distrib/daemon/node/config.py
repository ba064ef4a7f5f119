"""What a config allows this node to do. A reload builds a new one, or fails and changes nothing."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from distrib.config import Config
from distrib.daemon.node.hooks import after_purges, alert_handler
from distrib.daemon.node.modx_site import ModxSite, read_site
from distrib.daemon.node.schedule import Schedule
from distrib.errors import ConfigError, UsageError
from distrib.fleet.model.commands import CLEAR_CACHE, Command, Envelope
from distrib.fleet.model.signing import TrustedKeys
from distrib.fleet.store import sqlite_file
from distrib.handlers import Handler, HandlerTable, Host
from distrib.registry.logins import is_same_database


class NodeConfig:
    def __init__(self, config: Config, host: Host) -> None:
        self.parsed = config
        self.retention = config.register.retention
        self._url = config.url
        self.handlers = HandlerTable(config.handlers, host)
        shared = TrustedKeys(config.security.trusted_keys)
        self.keys = {
            name: shared if handler.trusted_keys is None else TrustedKeys(handler.trusted_keys)
            for name, handler in self.handlers.items()
        }
        clear = self.handlers.get(CLEAR_CACHE)
        #: An entry has no signature, no claim and no place among other commands, and a node makes
        #: up for any that it misses by a whole clear. With other options, purges use the inbox.
        self.reads_log = bool(clear and clear.reruns and clear.on_join and not clear.signed)
        self.site = read_site(config)
        self.protected = protected_paths(config, self.site, self.handlers.values())
        self.schedules = self._schedules()
        self.on_failure = alert_handler(config, host)
        self.after_purges = after_purges(config, host)

    def reloaded(self, host: Host) -> "NodeConfig":
        old, new = self.parsed, Config(self.parsed.path)
        wakeups = old.register.wakeup, new.register.wakeup
        for what, is_same in (
            ("the register's URL", is_same_database(self._url, new.url, new.folder)),
            ("register.name", old.register.name == new.register.name),
            ("register.wakeup", is_same_database(*wakeups, new.folder)),
            ("the id or instance.state_dir", old.state_folder == new.state_folder),
        ):
            if not is_same:
                raise ConfigError(f"{what} has changed, which takes a restart")
        return NodeConfig(new, host)

    def allow(
        self, name: str, command: Command | None, envelope: Envelope | None
    ) -> tuple[Handler, dict[str, Any], bool]:
        """The handler, its arguments and whether they are signed; or UsageError."""
        handler = self.handlers.get(name)
        if handler is None:
            raise UsageError(self.handlers.explain_missing(name))
        if signed := bool(handler.signed or (command and command.args)):
            if envelope is None:
                raise UsageError("it needs a signature: send it with `distrib broadcast`")
            data = bytes(envelope.command)
            if refusal := self.keys[name].refusal(data, envelope.key, envelope.signature):
                raise UsageError(refusal)
        return handler, handler.bind(command.args if command else {}), signed

    def _schedules(self) -> dict[str, Schedule]:
        entries: dict[str, Schedule] = {}
        for table in self.parsed.schedule:
            entry = Schedule(table, self.handlers)
            if entries.setdefault(entry.key, entry) is not entry:
                raise table.error("it repeats an earlier entry: remove one")
        return entries


def protected_paths(
    config: Config, site: ModxSite | None, handlers: Iterable[Handler]
) -> list[Path]:
    """What `clear` must never delete."""
    paths = [
        config.path,
        config.register.url_file,
        *(site.protected if site else ()),
        sqlite_file(config),
        config.state_folder,
        config.security.signing_key,
        *config.security.trusted_keys,
        *(key for handler in handlers for key in handler.trusted_keys or ()),
    ]
    return [path for path in paths if isinstance(path, Path)]
