"""`Fleet`: what a program, the CLI and the connector can do to a fleet."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

from distrib.config import Config, secret_file
from distrib.durations import DurationLike, parse_duration
from distrib.fleet import cancelling
from distrib.fleet.broadcaster import Broadcaster, Request
from distrib.fleet.instances import Node, describe, read_instances
from distrib.fleet.records import read_record
from distrib.fleet.reports import Report
from distrib.fleet.selector import Patterns, Where, make_selector
from distrib.fleet.signing import Signer
from distrib.fleet.watching import Broadcast
from distrib.registry.sql.store import SqlStore


class Fleet:
    """Safe to share across threads and to keep across a fork."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.store = SqlStore.from_config(config)

    @classmethod
    def from_config(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Without a path, the config is found as the CLI finds it."""
        return cls(Config(path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.store.close()

    @cached_property
    def _broadcaster(self) -> Broadcaster:
        key = self.config.security.signing_key
        signer = Signer(secret_file(key)) if key else None
        return Broadcaster(self.store, signer, self.config.register.retention)

    def broadcast(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        to: Patterns | None = None,
        exclude: Patterns | None = None,
        where: Where | None = None,
        exclude_self: bool = False,
        ttl: DurationLike | None = None,
        retain: bool = False,
        expect: int | None = None,
        key: str | None = None,
        sender: str | None = None,
    ) -> Broadcast:
        """Store a command for every node that matches. `wait` on what it returns for answers."""
        selector = make_selector(to, exclude, where)
        if exclude_self:
            selector.exclude.append(self.config.instance_id)
        lifetime = None if ttl is None else parse_duration(ttl)
        request = Request(
            name, dict(args or {}), selector, lifetime, retain, 1 if expect is None else expect
        )
        return self._broadcaster.broadcast(request, key, sender)

    def find(self, command_id: str) -> Broadcast:
        """A broadcast that was sent earlier, by anyone."""
        return Broadcast(self.store, read_record(self.store, command_id))

    def status(self, command_id: str) -> Report:
        return self.find(command_id).report()

    def nodes(self, all: bool = False) -> list[Node]:
        """The nodes that a broadcast would go to; with `all`, the lost ones too."""
        return [describe(it) for it in read_instances(self.store) if all or not it.lapsed]

    def forget(self, instance: str) -> None:
        """Stop expecting a node that is not coming back."""
        cancelling.forget(self.store, instance, self.config.register.retention)
