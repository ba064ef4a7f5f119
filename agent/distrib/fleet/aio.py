"""`AsyncFleet`: `Fleet` for asyncio. Each use of the register runs in the loop's thread pool."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, overload

from distrib.cache.process import purge_with_transaction
from distrib.common.durations import DurationLike
from distrib.config import Config
from distrib.fleet.client import Fleet
from distrib.fleet.model.reports import Report
from distrib.fleet.model.requests import BroadcastOptions, TaskOptions
from distrib.fleet.model.scopes import Names, make_scope
from distrib.fleet.send.async_transactions import send_within
from distrib.fleet.watch.broadcast import Broadcast
from distrib.fleet.watch.logs import Log

P = ParamSpec("P")
T = TypeVar("T")


class AsyncHandle:
    """What a purge returns. It has no `id`: a purge gets one only when it is followed.

    Until then, reading any attribute of its `Broadcast` uses the register, so threads do that too.
    """

    def __init__(self, broadcast: Broadcast) -> None:
        self._broadcast = broadcast

    async def wait(
        self,
        timeout: DurationLike | None = None,
        *,
        ignore_late: bool = False,
        progress: Callable[[Report], None] | None = None,
    ) -> Report:
        """As `Broadcast.wait`. It holds no thread while it pauses, and may be cancelled."""
        reports: list[Report] = []
        collect = reports.append if progress else None
        watch = await asyncio.to_thread(
            lambda: self._broadcast.watch(timeout, ignore_late, collect)
        )
        while True:
            pause = await asyncio.to_thread(watch.step)
            while progress and reports:  # called here, so that it runs on the loop
                progress(reports.pop(0))
            if pause is None:
                return watch.report
            await asyncio.sleep(pause)

    async def report(self, ignore_late: bool = False) -> Report:
        return await asyncio.to_thread(lambda: self._broadcast.report(ignore_late))

    async def logs(self, node: str | None = None) -> list[Log]:
        return await asyncio.to_thread(lambda: self._broadcast.logs(node))

    async def pause(self) -> None:
        await asyncio.to_thread(lambda: self._broadcast.pause())

    async def resume(self) -> None:
        await asyncio.to_thread(lambda: self._broadcast.resume())


class AsyncBroadcast(AsyncHandle):
    """A command that has been stored."""

    def __init__(self, broadcast: Broadcast) -> None:
        super().__init__(broadcast)
        self.id, self.command, self.targets = broadcast.id, broadcast.command, broadcast.targets


def _in_thread(
    method: Callable[Concatenate[Fleet, P], T],
) -> Callable[Concatenate["AsyncFleet", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: "AsyncFleet", /, *args: P.args, **kwargs: P.kwargs) -> T:
        # Looked up by name, because a subclass of Fleet may override it.
        bound: Callable[P, T] = getattr(self.sync, method.__name__)
        return await asyncio.to_thread(bound, *args, **kwargs)

    return call


class AsyncFleet:
    """Takes a config, or a `Fleet` to share, such as a `FakeFleet`. It is tied to no loop."""

    def __init__(self, source: Config | Fleet) -> None:
        self.sync = source if isinstance(source, Fleet) else Fleet(source)

    @classmethod
    def from_config(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Without a path, the config is found as the CLI finds it."""
        return cls(Config(path))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    close = _in_thread(Fleet.close)
    preview = _in_thread(Fleet.preview)
    served_queues = _in_thread(Fleet.served_queues)
    cancel = _in_thread(Fleet.cancel)
    status = _in_thread(Fleet.status)
    nodes = _in_thread(Fleet.nodes)
    history = _in_thread(Fleet.history)
    retained = _in_thread(Fleet.retained)
    forget = _in_thread(Fleet.forget)

    async def broadcast(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        sender: str | None = None,
        **options: Unpack[BroadcastOptions],
    ) -> AsyncBroadcast:
        send = partial(self.sync.broadcast, name, args, key=key, sender=sender, **options)
        return AsyncBroadcast(await asyncio.to_thread(send))

    @overload
    async def purge(
        self,
        tags: Names = None,
        urls: Names = None,
        *,
        key: str | None = None,
        sender: str | None = None,
        **options: Unpack[BroadcastOptions],
    ) -> AsyncHandle: ...

    @overload
    async def purge(
        self, tags: Names = None, urls: Names = None, *, within: object
    ) -> AsyncHandle: ...

    async def purge(
        self, tags: Names = None, urls: Names = None, *, within: object = None, **options: Any
    ) -> AsyncHandle:
        """`within` is a SQLAlchemy AsyncSession or AsyncConnection."""
        scope = make_scope(tags, urls)  # they may be iterators, which can be read only once
        sent = await _send(partial(self.sync.purge, scope.tags, scope.urls, **options), within)
        if within is not None:
            purge_with_transaction(scope.tags, scope.urls)  # only now has the transaction written
        return AsyncHandle(sent)

    async def submit(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        queue: str,
        within: object = None,
        **options: Unpack[TaskOptions],
    ) -> AsyncBroadcast:
        """`within` is a SQLAlchemy AsyncSession or AsyncConnection. Commit before you `wait`."""
        send = partial(self.sync.submit, name, args, queue=queue, **options)
        return AsyncBroadcast(await _send(send, within))

    async def submit_many(
        self,
        name: str,
        args: Iterable[Mapping[str, Any]],
        *,
        queue: str,
        within: object = None,
        **options: Unpack[TaskOptions],
    ) -> list[AsyncBroadcast]:
        send = partial(self.sync.submit_many, name, list(args), queue=queue, **options)
        return [AsyncBroadcast(it) for it in await _send(send, within)]

    async def find(self, command_id: str) -> AsyncBroadcast:
        return AsyncBroadcast(await asyncio.to_thread(self.sync.find, command_id))

    async def retry(
        self,
        command_id: str,
        *,
        interrupted: bool = False,
        once: bool = False,
        sender: str | None = None,
    ) -> AsyncBroadcast:
        retry = partial(
            self.sync.retry, command_id, interrupted=interrupted, once=once, sender=sender
        )
        return AsyncBroadcast(await asyncio.to_thread(retry))

    async def resume(self, command_id: str) -> AsyncBroadcast:
        return AsyncBroadcast(await asyncio.to_thread(self.sync.resume, command_id))


async def _send(send: Callable[..., T], within: object) -> T:
    return await (asyncio.to_thread(send) if within is None else send_within(send, within))
