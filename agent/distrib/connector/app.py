"""The routes, and what they all share: the token, the body, the errors and the log."""

from collections.abc import Mapping
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from distrib.common.logs import Logger
from distrib.connector.api import openapi, wire
from distrib.connector.api.endpoints import Caller, Endpoints
from distrib.connector.api.openapi import Operation
from distrib.connector.protocol import (
    STATUSES,
    RefusalError,
    error_answer,
    json_answer,
    parse_body,
    parse_query,
    read_body,
)
from distrib.connector.tokens import Token, hash_of
from distrib.connector.workers import Workers
from distrib.errors import RegisterError, UsageError
from distrib.fleet.watch.nodes import Node


def _operations(endpoints: Endpoints) -> list[Operation]:
    async def describe(caller: Caller) -> Response:
        """This document."""
        return json_answer(document)

    report = wire.BroadcastAnswer
    operations = [
        Operation("POST", "/v1/broadcasts", endpoints.broadcast, report, header="Idempotency-Key"),
        Operation("POST", "/v1/purges", endpoints.purge, report, header="Idempotency-Key"),
        Operation("GET", "/v1/broadcasts/{id}", endpoints.status, report),
        Operation("GET", "/v1/nodes", endpoints.nodes, list[Node]),
        Operation("POST", "/v1/send", endpoints.send, wire.Sent),
        Operation("POST", "/v1/read", endpoints.read, list[Any] | dict[str, Any], "text/html"),
        Operation("GET", "/metrics", endpoints.metrics, text="text/plain"),
        Operation("GET", "/openapi.json", describe, dict[str, Any]),
    ]
    document = openapi.document(operations)
    return operations


def make_app(
    endpoints: Endpoints, workers: Workers, tokens: Mapping[str, Token], log: Logger
) -> Starlette:
    names = {token.hash: name for name, token in tokens.items()}

    def route(operation: Operation) -> Route:
        async def serve(request: Request) -> Response:
            scheme, _, secret = request.headers.get("authorization", "").partition(" ")
            name = names.get(hash_of(secret.strip())) if scheme.lower() == "bearer" else None
            if name is None:
                message = "send a valid token as Authorization: Bearer TOKEN"
                response = error_answer(401, message, {"WWW-Authenticate": "Bearer"})
            else:
                response = await attempt(operation, Caller(request, name, tokens[name]))
            log.info("request", route=operation.path, token=name, status=response.status_code)
            return response

        return Route(operation.path, serve, methods=[operation.method])

    async def attempt(operation: Operation, caller: Caller) -> Response:
        try:
            if operation.query:
                return await operation.serve(caller, parse_query(caller.request, operation.query))
            if not (struct := operation.body):
                return await operation.serve(caller)
            for name in caller.request.query_params:
                raise UsageError(f"this route takes no query: put {name!r:.60} in the body")
            body = await read_body(caller.request)
            return await operation.serve(
                caller, await workers.call(lambda: parse_body(body, struct))
            )
        except Exception as error:
            return _explain(error, log)

    app = Starlette(
        routes=[Route("/healthz", _health), *map(route, _operations(endpoints))],
        exception_handlers={HTTPException: _no_route},
    )
    app.router.redirect_slashes = False
    return app


async def _health(request: Request) -> Response:
    return json_answer(wire.Health(ok=True))


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return error_answer(error.status_code, "no such route: see /openapi.json", error.headers)


def _explain(error: Exception, log: Logger) -> Response:
    """The answer for an error. Text that may name the database or a file is only logged."""
    for kind, status in STATUSES.items():
        if isinstance(error, kind):
            return error_answer(status, str(error))
    if is_outage := isinstance(error, RegisterError) or isinstance(error.__cause__, RegisterError):
        log.warning("register_unavailable", error=str(error.__cause__ or error))
    if isinstance(error, RefusalError):
        return error_answer(error.status, str(error))
    if is_outage:
        return error_answer(503, "the register cannot be used just now")
    if isinstance(error, ClientDisconnect):
        return error_answer(400, "the body was cut short")
    log.error("request_failed", exc_info=error)
    return error_answer(500, "the connector has failed: see its log")
