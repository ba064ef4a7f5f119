"""The endpoints. Each checks the token's grants, calls the fleet or the register, and answers."""

import asyncio
import math
import re
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import Response

from distrib.common.durations import parse_duration
from distrib.connector.access import Access
from distrib.connector.api import metrics
from distrib.connector.api.verdicts import verdict, without_outputs
from distrib.connector.api.wire import (
    BroadcastRequest,
    NodesQuery,
    PurgeRequest,
    RetryRequest,
    Sending,
    Sent,
    StatusQuery,
)
from distrib.connector.connections import UnsentAnswers
from distrib.connector.protocol import RefusalError, answer, departure, json_answer
from distrib.connector.tokens import ForbiddenError, Token
from distrib.connector.workers import Workers
from distrib.errors import RegisterError, UsageError
from distrib.fleet.client import Fleet
from distrib.fleet.model.commands import CLEAR_CACHE
from distrib.fleet.model.reports import Report
from distrib.fleet.watch.broadcast import Broadcast
from distrib.registry.api import Registry
from distrib.registry.messages.names import sources_of
from distrib.registry.messages.reading import Reading, Received
from distrib.registry.processors import Read, Send

MOST_MESSAGES = 500
#: A read fetches this many messages at a time, and stops once it holds this many bytes.
_PAGE, _READ_BYTES = 10, 4 * 1024 * 1024


class Caller(NamedTuple):
    """A request, and the token that it was authenticated with."""

    request: Request
    access: Access

    @property
    def token(self) -> Token:
        return self.access.token

    @property
    def command_id(self) -> str:
        return str(self.request.path_params["id"])


class Endpoints:
    """A route's docstring and its `body` or `query` type go into the OpenAPI document."""

    def __init__(
        self, fleet: Fleet, registry: Registry, workers: Workers, unsent: UnsentAnswers
    ) -> None:
        self._fleet = fleet
        self._registry = registry
        self._workers = workers
        self._unsent = unsent
        self._scraping = asyncio.Lock()

    async def broadcast(self, caller: Caller, body: BroadcastRequest) -> Response:
        """Broadcast a command, and wait."""
        caller.token.check_handler(body.command)
        send = partial(self._fleet.broadcast, body.command, body.args)
        return await self._send_and_follow(caller, body, send)

    async def purge(self, caller: Caller, body: PurgeRequest) -> Response:
        """Purge tags and URLs, and wait."""
        caller.token.check_handler(CLEAR_CACHE)
        send = partial(self._fleet.purge, body.tags, body.urls)
        return await self._send_and_follow(caller, body, send)

    async def _send_and_follow(
        self, caller: Caller, body: Sending, send: Callable[..., Broadcast]
    ) -> Response:
        seconds = parse_duration(body.wait)
        key = caller.request.headers.get("idempotency-key", secrets.token_hex(12))
        if not re.fullmatch("[ -~]{1,100}", key):
            raise UsageError("an Idempotency-Key is 1 to 100 printable ASCII characters")
        access = caller.access
        try:
            sent = await self._workers.call(
                lambda: send(key=access.own_key(key), sender=access.sender, **body.options())
            )
        except RegisterError as error:
            advice = f"it may have been sent, so retry with Idempotency-Key: {key}"
            raise RefusalError(503, f"the register cannot be used just now: {advice}") from error
        return await self._follow_sent(caller, sent, seconds, body.ignore_late)

    async def _follow_sent(
        self, caller: Caller, sent: Broadcast, seconds: float, ignore_late: bool
    ) -> Response:
        try:
            return await self._follow(caller, sent, seconds, ignore_late)
        except RegisterError:  # it is stored, and an error would make the client send it again
            return verdict(sent.as_sent(), seconds > 0, caller.request)

    async def status(self, caller: Caller, query: StatusQuery) -> Response:
        """How a broadcast stands."""
        seconds = parse_duration(query.wait)
        found = await self._workers.call(lambda: caller.access.find(caller.command_id))
        return await self._follow(caller, found, seconds, query.ignore_late)

    async def retry(self, caller: Caller, body: RetryRequest) -> Response:
        """Send it again to the targets that have not ended ok, and wait."""
        seconds, retry = parse_duration(body.wait), caller.access.retry
        sent = await self._workers.call(lambda: retry(caller.command_id, body.interrupted))
        return await self._follow_sent(caller, sent, seconds, body.ignore_late)

    async def _follow(
        self, caller: Caller, broadcast: Broadcast, seconds: float, ignore_late: bool
    ) -> Response:
        latest: Report | None = None

        def remember(report: Report) -> None:
            nonlocal latest
            latest = without_outputs(report)  # thousands of waiting clients may each hold one

        allowed = self._workers.allowed_wait(seconds)
        watch = broadcast.watch(allowed, ignore_late, remember)
        with departure(caller.request) as gone:
            if await self._workers.wait(watch.step, allowed, gone):
                report = watch.report
            else:
                report = latest or await self._workers.call(lambda: broadcast.report(ignore_late))
        return verdict(
            without_outputs(report) if self._unsent.is_full else report,
            seconds > 0,
            caller.request,
        )

    async def nodes(self, caller: Caller, query: NodesQuery) -> Response:
        """The nodes."""
        caller.token.check_fleet()
        nodes = await self._workers.call(lambda: self._fleet.nodes(query.all))
        self._unsent.check_room()
        return json_answer(caller.access.visible(nodes))

    async def send(self, caller: Caller, body: Send) -> Response:
        """Send to a topic."""
        self._check_place(caller.token, body)
        for topic in body.topics:
            caller.token.check_write(topic)
        return json_answer(Sent(await self._workers.call(lambda: body.run(self._registry))))

    async def read(self, caller: Caller, body: Read) -> Response:
        """Read from a topic."""
        self._check_place(caller.token, body)
        for topic in body.topics:
            caller.token.check_read(topic)
            if body.removes:
                caller.token.check_write(
                    topic, ", and removing is writing: set remove_read to false"
                )
        if not 0 <= body.message_limit <= MOST_MESSAGES or body.poll_limit < 0:
            raise UsageError(f"message_limit is 0 to {MOST_MESSAGES}, and poll_limit at least 0")
        interval, polls = parse_duration(body.poll_interval), min(body.poll_limit, 2**63)
        polling = (polls - 1) * interval if polls else math.inf
        seconds = min(parse_duration(body.time_limit) or math.inf, polling)
        received: list[Received] = []

        def step() -> float | None:
            received.extend([] if gone.is_set() else self._receive(body))
            age = time.monotonic() - began
            # Answer at the first message: one that we held would be lost if the client left.
            return None if received or age >= allowed else min(age / 4, 0.1)

        with departure(caller.request) as gone:
            await asyncio.sleep(0)  # lets `departure` notice a client that has already left
            began, allowed = time.monotonic(), self._workers.allowed_wait(seconds)
            await self._workers.wait(step, allowed, gone)
        if body.format == "html_log":
            return answer(body.as_html(received), "text/html")
        return json_answer(body.as_data(received))

    def _receive(self, read: Read) -> list[Received]:
        self._unsent.check_room()
        register = read.subscribed(self._registry)
        store, limit = register.store, read.message_limit or MOST_MESSAGES
        sources = [source for name in register.subscriptions for source in sources_of(name)]
        acquire = store.remove if read.removes else None
        reading = Reading(store, sources, limit, acquire, read.include_keys, _PAGE)
        received: list[Received] = []
        try:
            for batch in reading.batches(seconds=0, interval=0):
                received += batch
                if sum(len(it.message.body or b"") for it in received) >= _READ_BYTES:
                    break
        except RegisterError:
            if not received:  # otherwise answer: they may be deleted, and this the only copy
                raise
        return received

    def _check_place(self, token: Token, asked: Send | Read) -> None:
        token.check_place(asked.register, asked.register_class, self._fleet.config.register.name)

    async def metrics(self, caller: Caller) -> Response:
        """For Prometheus."""
        if not caller.token.monitor:
            raise ForbiddenError("this token is not a monitor's")
        async with self._scraping:  # scrapers never take more than one thread
            collector = metrics.FleetMetrics(self._fleet, self._workers.waiting)
            text = await self._workers.call(lambda: generate_latest(collector))
        return answer(text, metrics.CONTENT_TYPE)
