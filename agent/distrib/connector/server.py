"""Runs the connector until it is told to stop."""

import resource
import signal
import socket
from contextlib import suppress
from functools import partial
from typing import cast

import uvicorn

from distrib.common.logs import make_logger
from distrib.config import Config
from distrib.connector.app import make_app
from distrib.connector.connections import ClientConnection, UnsentAnswers, discarding_unread_bodies
from distrib.connector.settings import read_settings
from distrib.connector.sockets import open_socket
from distrib.connector.workers import Workers
from distrib.fleet.client import Fleet
from distrib.fleet.store import FleetStore
from distrib.registry.api import Registry
from distrib.registry.sql.store import SqlStore


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, workers: Workers) -> None:
        super().__init__(config)
        self._workers = workers

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._workers.stop_waiting()
        await super().shutdown(sockets)


def serve(config: Config, listen: str | None = None) -> None:
    """Starts even if the database is down, and answers 503 until it is back."""
    settings, log = read_settings(config), make_logger()
    with suppress(ValueError, OSError):  # each waiting client holds a descriptor
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with Fleet(config) as fleet, Registry(config) as registry:
        if isinstance(store := registry.register().store, SqlStore):
            fleet.store = FleetStore(store)  # one pool of connections for both
        workers, unsent = Workers(settings.max_wait), UnsentAnswers()
        app = make_app(fleet, registry, workers, unsent, settings, log)
        options = uvicorn.Config(
            discarding_unread_bodies(app),
            http=cast(type[ClientConnection], partial(ClientConnection, unsent)),
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=10,
        )
        server = _Server(options, workers)
        for stop in signal.SIGTERM, signal.SIGINT:  # uvicorn raises them again when it is done
            signal.signal(stop, server.handle_exit)
        listener, address = open_socket(listen or settings.listen, config.folder)
        log.info("ready", listen=address, tokens=len(settings.tokens))
        server.run([listener])
