"""The endpoints that show what has happened, and that steer what has been sent."""

from collections.abc import Callable

from starlette.responses import Response

from distrib.common.durations import parse_duration
from distrib.connector.api.endpoints import Caller
from distrib.connector.api.wire import CancelRequest, Done, HistoryQuery, LogsQuery
from distrib.connector.connections import UnsentAnswers
from distrib.connector.protocol import json_answer
from distrib.connector.workers import Workers
from distrib.errors import UsageError
from distrib.fleet.watch.history import Filters

_MOST_ENTRIES = 200
#: A search of the history answers with what it has found after this many seconds.
_PATIENCE = 2


class Operating:
    def __init__(self, workers: Workers, unsent: UnsentAnswers) -> None:
        self._workers, self._unsent = workers, unsent

    async def _answer(self, read: Callable[[], object]) -> Response:
        self._unsent.check_room()
        return await self._workers.call(lambda: json_answer(read()))

    async def logs(self, caller: Caller, query: LogsQuery) -> Response:
        """Each target's output so far. Ask each second to follow it."""
        return await self._answer(lambda: caller.access.find(caller.command_id).logs(query.node))

    async def history(self, caller: Caller, query: HistoryQuery) -> Response:
        """What was sent and run, newest first."""
        if query.limit > _MOST_ENTRIES:
            raise UsageError(f"limit is at most {_MOST_ENTRIES}: go on with before")
        since = None if query.since is None else parse_duration(query.since)
        filters = Filters(
            query.node, query.command, query.sender, since, query.failed, query.before
        )

        def read() -> object:
            entries, older = caller.access.history(filters, query.limit, _PATIENCE)
            return {"entries": [it.as_dict() for it in entries], "older": older}

        return await self._answer(read)

    async def retained(self, caller: Caller) -> Response:
        """What a new node would run, and which nodes are behind."""
        return await self._answer(caller.access.retained)

    async def pause(self, caller: Caller) -> Response:
        """Release no further wave of a rollout."""
        return await self._answer(lambda: Done(caller.access.pause(caller.command_id).id))

    async def resume(self, caller: Caller) -> Response:
        """Let a paused rollout go on."""
        return await self._answer(lambda: Done(caller.access.resume(caller.command_id).id))

    async def cancel(self, caller: Caller, body: CancelRequest) -> Response:
        """Take it back wherever it has not started."""
        return await self._answer(
            lambda: Done(caller.access.cancel(caller.command_id, body.kill).id)
        )
