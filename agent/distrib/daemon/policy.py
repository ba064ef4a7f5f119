"""What a config allows this node to do. A reload builds a new one, or fails and changes nothing."""

from pathlib import Path

from distrib.config import Config
from distrib.fleet.signing import TrustedKeys
from distrib.handlers import HandlerTable, Host
from distrib.registry.sql.address import Address


class Policy:
    def __init__(self, config: Config, host: Host) -> None:
        self.config = config
        self.handlers = HandlerTable(config.handlers, host)
        shared = TrustedKeys(config.security.trusted_keys)
        self.keys = {
            name: shared if handler.trusted_keys is None else TrustedKeys(handler.trusted_keys)
            for name, handler in self.handlers.items()
        }
        self.protected = self._protected()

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
