"""The `[connector]` section."""

import re

from msgspec import Struct

from distrib.common import limits
from distrib.config import Config
from distrib.config.settings import Duration
from distrib.connector.tokens import Token, hash_of
from distrib.errors import ConfigError


class Settings(Struct):
    #: `HOST:PORT` or `unix:PATH`.
    listen: str = "127.0.0.1:8377"
    max_wait: Duration = 60
    #: The path under which a proxy serves it, such as `/distrib`.
    path_prefix: str = ""
    tokens: dict[str, Token] = {}

    def __post_init__(self) -> None:
        self.path_prefix = self.path_prefix.removesuffix("/")
        if not re.fullmatch(r"(/[\w~-][\w.~-]*)*", self.path_prefix, re.ASCII):
            raise ValueError("path_prefix is a plain path such as /distrib")
        for name in self.tokens:
            limits.check_id("token name", name)
        if len({token.hash for token in self.tokens.values()}) < len(self.tokens):
            raise ValueError("two tokens have the same hash: make each with `distrib token`")

    def name_of(self, secret: str) -> str | None:
        """That of the token with this secret."""
        wanted = hash_of(secret.strip())
        return next((name for name, it in self.tokens.items() if it.hash == wanted), None)


def read_settings(config: Config) -> Settings:
    settings = config.connector.parse(Settings) if config.connector else Settings()
    if not config.connector or not settings.tokens:
        raise ConfigError("[connector] has no token: make one with `distrib token NAME`")
    for name, token in settings.tokens.items():
        for store in set(token.stores) - {"", *config.stores}:
            problem = f"{store!r:.60} is not under [stores]"
            raise config.connector.error(problem, "tokens", name, "stores")
    return settings
