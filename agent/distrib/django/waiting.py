"""Holds a response back until the live nodes have applied its request's purges.

So the visitor's next request sees the change on any node. Django has no hook between the last
middleware and the response, so the handler's two methods are wrapped.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from django.core.handlers.base import BaseHandler

from distrib.cache.layout import now
from distrib.cache.snapshots.django_requests import request_began
from distrib.django.apart import in_thread, is_on_a_loop
from distrib.errors import NoTargetsError
from distrib.fleet.watch.broadcast import Broadcast

#: Gives a purge that has been committed, or None if there is no fleet to ask.
Follow = Callable[[], Broadcast | None]

_PATIENCE = 1.0
_LOADED_AT = now()
#: What is left of the patience of the requests that were under way then.
_early_patience = _PATIENCE


class _Purges:
    def __init__(self) -> None:
        self.committed: list[Follow] = []
        self.is_answered = False


_of_request: ContextVar[_Purges | None] = ContextVar("distrib_purges", default=None)


def note(follow: Follow) -> None:
    global _early_patience
    if (purges := _of_request.get()) and not purges.is_answered:
        if follow in purges.committed[-8:]:  # one that stands for many writes need run only once
            purges.committed.remove(follow)
        purges.committed.append(follow)
        return
    # A request that began before this module was loaded is not wrapped, so it waits right here.
    is_early = not (purges or is_on_a_loop()) and (request_began() or math.inf) < _LOADED_AT
    began, seconds = time.monotonic(), max(_early_patience, 0) if is_early else 0
    with suppress(RuntimeError):  # the interpreter is exiting, and an agent's poll will do
        wait([_start([follow], seconds)], seconds)
    _early_patience -= time.monotonic() - began if is_early else 0


def _start(purges: list[Follow], seconds: float) -> Future[None]:
    """In a thread, so that a database that hangs cannot hold the response for longer."""
    return in_thread(partial(_follow, purges, time.monotonic() + seconds))


def _follow(purges: list[Follow], until: float) -> None:
    try:
        # A node applies purges in order, so the last stands for all.
        last = [it() for it in purges][-1]
        if last and (left := until - time.monotonic()) > 0:
            last.wait(left)
    except NoTargetsError:
        pass
    except Exception as error:
        _warn(str(error))


@cache
def _warn(cause: str) -> None:
    logging.getLogger("distrib.django").warning("cannot wait for a request's purges: %s", cause)


@contextmanager
def _collecting() -> Iterator[list[Follow]]:
    token = _of_request.set(purges := _Purges())
    try:
        yield purges.committed
    finally:
        purges.is_answered = True
        _of_request.reset(token)


_respond, _respond_async = BaseHandler.get_response, BaseHandler.get_response_async


@wraps(_respond)
def _respond_after_purges(handler: Any, request: Any) -> Any:
    with _collecting() as purges:
        response = _respond(handler, request)
    if purges:
        wait([_start(purges, _PATIENCE)], _PATIENCE)
    return response


@wraps(_respond_async)
async def _respond_async_after_purges(handler: Any, request: Any) -> Any:
    with _collecting() as purges:
        response = await _respond_async(handler, request)
    if purges:
        await asyncio.wait([asyncio.wrap_future(_start(purges, _PATIENCE))], timeout=_PATIENCE)
    return response


BaseHandler.get_response = _respond_after_purges
BaseHandler.get_response_async = _respond_async_after_purges
