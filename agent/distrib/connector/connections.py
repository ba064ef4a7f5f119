"""Limits on what one client's connection may hold: time, and memory for its answer."""

import asyncio
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from distrib.connector.protocol import BODY_SECONDS, RefusalError

#: How long a request's header may take to arrive, and how long a client may stop reading.
_HEADER_SECONDS, _STALL_SECONDS = 5, 30
_UNSENT_BYTES = 32 * 1024 * 1024


class UnsentAnswers:
    """The connections whose answers are buffered here because their clients read slowly."""

    def __init__(self) -> None:
        self.transports: set[asyncio.Transport] = set()

    @property
    def is_full(self) -> bool:
        transports = self.transports.copy()  # worker threads call this too
        return sum(it.get_write_buffer_size() for it in transports) > _UNSENT_BYTES

    def check_room(self) -> None:
        if self.is_full:
            raise RefusalError(503, "other clients have yet to take large answers: try again")


class ClientConnection(H11Protocol):
    """Drops clients that stall. uvicorn itself only times out idle keep-alive connections."""

    _timer: asyncio.TimerHandle | None = None

    def __init__(self, unsent: UnsentAnswers, **options: Any) -> None:
        super().__init__(**options)
        self._unsent = unsent

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._watch()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unsent.transports.add(self.transport)
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unsent.transports.discard(self.transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unsent.transports.discard(self.transport)
        if self._timer:
            self._timer.cancel()

    def _watch(self) -> None:
        if self._timer:
            self._timer.cancel()
        unsent = self.transport.get_write_buffer_size()
        seconds = _STALL_SECONDS if unsent else _HEADER_SECONDS
        self._timer = self.loop.call_later(seconds, self._check, unsent)

    def _check(self, unsent_before: int) -> None:
        if not unsent_before:
            if not self.cycle or self.cycle.response_complete:  # a running request times itself
                self.transport.abort()
        elif self.transport.get_write_buffer_size() < unsent_before:
            self._watch()
        else:
            self.transport.abort()


def discarding_unread_bodies(app: ASGIApp) -> ASGIApp:
    """Closing with a body unread resets the connection, and the client loses its answer.

    So an early answer, such as a 401, is sent at once but finished only after the body is read.
    """

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        has_more = True

        async def receive_noting_end() -> Message:
            nonlocal has_more
            message = await receive()
            has_more = message.get("more_body", False)
            return message

        async def send_then_discard(message: Message) -> None:
            if has_more and message["type"] == "http.response.body":
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
                with suppress(TimeoutError):
                    async with asyncio.timeout(BODY_SECONDS):
                        while has_more:
                            async with asyncio.timeout(_HEADER_SECONDS):
                                await receive_noting_end()
            await send(message)

        await app(scope, receive_noting_end, send_then_discard)

    return serve
