"""The routes, and what they all share: the token, the body, the errors and the log."""

from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from distrib.common.logs import Logger
from distrib.connector.access import Access
from distrib.connector.api import openapi, wire
from distrib.connector.api.endpoints import Caller, Endpoints
from distrib.connector.api.openapi import Operation
from distrib.connector.api.operating import Operating
from distrib.connector.connections import UnsentAnswers
from distrib.connector.protocol import (
    error_answer,
    explain,
    json_answer,
    parse_body,
    parse_query,
    read_body,
)
from distrib.connector.settings import Settings
from distrib.connector.ui.pages import Pages
from distrib.connector.workers import Workers
from distrib.errors import UsageError
from distrib.fleet.client import Fleet
from distrib.fleet.watch.logs import Log
from distrib.fleet.watch.nodes import Node
from distrib.fleet.watch.retained import RetainedCommand
from distrib.registry.api import Registry


def _operations(endpoints: Endpoints, operating: Operating) -> list[Operation]:
    async def describe(caller: Caller) -> Response:
        """This document."""
        return json_answer(document)

    report = wire.BroadcastAnswer
    operations = [
        Operation("POST", "/v1/broadcasts", endpoints.broadcast, report, header="Idempotency-Key"),
        Operation("POST", "/v1/purges", endpoints.purge, report, header="Idempotency-Key"),
        Operation("GET", "/v1/broadcasts/{id}", endpoints.status, report),
        Operation("GET", "/v1/broadcasts/{id}/logs", operating.logs, list[Log]),
        Operation("POST", "/v1/broadcasts/{id}/retry", endpoints.retry, report),
        Operation("POST", "/v1/broadcasts/{id}/pause", operating.pause, wire.Done),
        Operation("POST", "/v1/broadcasts/{id}/resume", operating.resume, wire.Done),
        Operation("POST", "/v1/broadcasts/{id}/cancel", operating.cancel, wire.Done),
        Operation("GET", "/v1/history", operating.history, wire.History),
        Operation("GET", "/v1/retained", operating.retained, list[RetainedCommand]),
        Operation("GET", "/v1/nodes", endpoints.nodes, list[Node]),
        Operation("POST", "/v1/send", endpoints.send, wire.Sent),
        Operation("POST", "/v1/read", endpoints.read, list[Any] | dict[str, Any], "text/html"),
        Operation("GET", "/metrics", endpoints.metrics, text="text/plain"),
        Operation("GET", "/openapi.json", describe, dict[str, Any]),
    ]
    document = openapi.document(operations)
    return operations


def make_app(
    fleet: Fleet,
    registry: Registry,
    workers: Workers,
    unsent: UnsentAnswers,
    settings: Settings,
    log: Logger,
) -> ASGIApp:
    operations = _operations(
        Endpoints(fleet, registry, workers, unsent), Operating(workers, unsent)
    )

    def route(operation: Operation) -> Route:
        async def serve(request: Request) -> Response:
            scheme, _, secret = request.headers.get("authorization", "").partition(" ")
            name = settings.name_of(secret) if scheme.lower() == "bearer" else None
            if name is None:
                message = "send a valid token as Authorization: Bearer TOKEN"
                response = error_answer(401, message, {"WWW-Authenticate": "Bearer"})
            else:
                access = Access(fleet, name, settings.tokens[name])
                response = await attempt(operation, Caller(request, access))
            log.info("request", route=operation.path, token=name, status=response.status_code)
            return response

        return Route(operation.path, serve, methods=[operation.method])

    async def attempt(operation: Operation, caller: Caller) -> Response:
        try:
            if operation.query:
                return await operation.serve(caller, parse_query(caller.request, operation.query))
            for name in caller.request.query_params if operation.method == "POST" else ():
                fix = f"put {name!r:.60} in the body" if operation.body else "leave it out"
                raise UsageError(f"this route takes no query: {fix}")
            if not (struct := operation.body):
                return await operation.serve(caller)
            body = await read_body(caller.request)
            return await operation.serve(
                caller, await workers.call(lambda: parse_body(body, struct))
            )
        except Exception as error:
            return error_answer(*explain(error, log))

    pages = Pages(fleet, workers, settings, log)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        if request.headers.get("accept", "").startswith("text/html"):
            return pages.error_page(request, error.status_code, "there is no such page")
        return error_answer(error.status_code, "no such route: see /openapi.json", error.headers)

    app = Starlette(
        routes=[Route("/healthz", _health), *map(route, operations), *pages.routes()],
        exception_handlers={HTTPException: no_route},
    )
    app.router.redirect_slashes = False
    return _under(settings.path_prefix, app)


def _under(prefix: str, app: ASGIApp) -> ASGIApp:
    """The routes match whether the proxy has stripped the prefix or not."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        path = "/" if scope["path"] == prefix else scope["path"]
        await app({**scope, "root_path": prefix, "path": path}, receive, send)

    return serve


async def _health(request: Request) -> Response:
    return json_answer(wire.Health(ok=True))
