"""What a config allows this node to do. A reload builds a new one, or fails and changes nothing."""

from pathlib import Path
from typing import Any

from distrib.config import Config
from distrib.errors import ConfigError, UsageError
from distrib.fleet.commands import Command, Envelope
from distrib.fleet.signing import TrustedKeys
from distrib.handlers import Handler, HandlerTable, Host
from distrib.registry.sql.address import Address


class Policy:
    def __init__(self, config: Config, host: Host) -> None:
        self.config = config
        self._url = config.url
        self.handlers = HandlerTable(config.handlers, host)
        shared = TrustedKeys(config.security.trusted_keys)
        self.keys = {
            name: shared if handler.trusted_keys is None else TrustedKeys(handler.trusted_keys)
            for name, handler in self.handlers.items()
        }
        self.protected = self._protected()

    def reloaded(self, host: Host) -> "Policy":
        old, new = self.config, Config(self.config.path)
        for what, before, after in (
            ("the register's URL", self._url, new.url),
            ("register.name", old.register.name, new.register.name),
            ("register.wakeup", old.register.wakeup, new.register.wakeup),
            ("the id or instance.state_dir", old.state_folder, new.state_folder),
        ):
            if before != after:
                raise ConfigError(f"{what} has changed, which takes a restart")
        return Policy(new, host)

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

    def _protected(self) -> list[Path]:
        """What `clear` must never delete."""
        config = self.config
        paths = [
            config.path,
            config.register.url_file,
            Address(config.url, config.folder).file,
            config.state_folder,
            config.security.signing_key,
            *config.security.trusted_keys,
            *(key for handler in self.handlers.values() for key in handler.trusted_keys or ()),
        ]
        return [path for path in paths if path]
