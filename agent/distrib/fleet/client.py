"""`Fleet`: what a program, the CLI and the connector can do to a fleet."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any, Unpack, cast, overload

from distrib.common import limits
from distrib.common.durations import DurationLike, parse_duration
from distrib.common.users import this_user
from distrib.config import Config
from distrib.errors import RegisterError, UsageError
from distrib.fleet.model import requests
from distrib.fleet.model.instances import served_queues
from distrib.fleet.model.reports import Report
from distrib.fleet.model.requests import (
    BroadcastOptions,
    Preview,
    Request,
    TaskOptions,
    make_request,
    purge_request,
    task_requests,
)
from distrib.fleet.model.scopes import Names, make_scope
from distrib.fleet.model.signing import Signer, TrustedKeys
from distrib.fleet.send import cancelling
from distrib.fleet.send.broadcaster import Broadcaster
from distrib.fleet.send.cancelling import Cancellation
from distrib.fleet.send.purging import Purger
from distrib.fleet.send.release_checks import check_release
from distrib.fleet.send.retrying import plan_retry
from distrib.fleet.store import FleetStore
from distrib.fleet.watch.broadcast import Broadcast
from distrib.fleet.watch.history import Entry, Filters, read_history
from distrib.fleet.watch.nodes import Node, read_nodes
from distrib.fleet.watch.retained import RetainedCommand, read_retained
from distrib.registry.client import BaseClient


class Fleet(BaseClient):
    """Safe to share across threads and to keep across a fork."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.store = FleetStore.from_config(config)

    def close(self) -> None:
        if "purger" in vars(self):
            self.purger.close()
        self.store.close()

    @cached_property
    def signer(self) -> Signer | None:
        key = self.config.security.private_key
        return Signer(key) if key else None

    @cached_property
    def broadcaster(self) -> Broadcaster:
        return Broadcaster(self.store, self.signer, self.config.register.retention)

    def broadcast(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        sender: str | None = None,
        **options: Unpack[BroadcastOptions],
    ) -> Broadcast:
        """Store a command for every node that matches. `wait` on what it returns for answers."""
        return self.broadcaster.send(self._request(name, args, options), key, sender)

    def preview(
        self, name: str, args: Mapping[str, Any] | None = None, **options: Unpack[BroadcastOptions]
    ) -> Preview:
        """The targets and waves that `broadcast` would have. Nothing is sent."""
        request = self._request(name, args, options)
        audience = requests.pick_audience(request, self.store.instances.all())
        check_release(self.store, request, audience.targets)
        return requests.preview(request, audience)

    def _request(
        self, name: str, args: Mapping[str, Any] | None, options: BroadcastOptions
    ) -> Request:
        return self._excluding_self(make_request(name, args, options), options)

    def _excluding_self(self, request: Request, options: BroadcastOptions) -> Request:
        if options.get("exclude_self"):
            request.exclude_self(self.config.instance_id)
        return request

    @cached_property
    def purger(self) -> Purger:
        return Purger(self.store, self.broadcaster, self.config.register.retention)

    @overload
    def purge(
        self,
        tags: Names = None,
        urls: Names = None,
        *,
        key: str | None = None,
        sender: str | None = None,
        **options: Unpack[BroadcastOptions],
    ) -> Broadcast: ...

    @overload
    def purge(self, tags: Names = None, urls: Names = None, *, within: object) -> Broadcast: ...

    def purge(
        self, tags: Names = None, urls: Names = None, *, within: object = None, **options: Any
    ) -> Broadcast:
        """Make what is cached under these tags and URLs stale on every node that matches.

        With `within`, a connection to the register's database, it is sent to all nodes if and only
        if that connection's transaction commits. Commit before you `wait`.
        """
        scope = make_scope(tags, urls)
        if within is not None:
            if options:
                raise UsageError(
                    f"a purge within a transaction takes no option, such as {min(options)}"
                )
            from distrib.cache.process import purge_with_transaction

            sent = self.purger.add(scope, within)
            purge_with_transaction(scope.tags, scope.urls)
            return sent
        if not options:
            return self.purger.send(scope)
        key, sender = options.pop("key", None), options.pop("sender", None)
        given = cast(BroadcastOptions, options)
        return self.broadcaster.send(
            self._excluding_self(purge_request(scope, given), given), key, sender
        )

    def submit(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        queue: str,
        within: object = None,
        **options: Unpack[TaskOptions],
    ) -> Broadcast:
        """Store a task for exactly one of the nodes that serve the queue.

        With `within`, it is stored in that connection's transaction. Commit before you `wait`.
        """
        (task,) = task_requests(name, [args], queue, options)
        return self.broadcaster.send(task, options.get("key"), options.get("sender"), within)

    def submit_many(
        self,
        name: str,
        args: Iterable[Mapping[str, Any]],
        *,
        queue: str,
        within: object = None,
        **options: Unpack[TaskOptions],
    ) -> list[Broadcast]:
        """Store one task for each of `args`, all in one write."""
        listed = list(islice(args, limits.TASKS_AT_ONCE + 1))
        if len(listed) > limits.TASKS_AT_ONCE:
            raise UsageError(f"one call takes at most {limits.TASKS_AT_ONCE:,} tasks")
        if not all(isinstance(it, Mapping) for it in listed):
            raise UsageError("submit_many takes a list with one mapping of arguments for each task")
        tasks = task_requests(name, listed, queue, options)
        return self.broadcaster.send_many(tasks, options.get("key"), options.get("sender"), within)

    def served_queues(self) -> set[str]:
        """The work queues that a live node serves."""
        try:
            return served_queues(self.store.instances.all())
        except RegisterError as error:
            raise type(error)(f"{error}. Nothing was sent") from None

    def retry(
        self,
        command_id: str,
        *,
        interrupted: bool = False,
        once: bool = False,
        sender: str | None = None,
    ) -> Broadcast:
        """Send it again to the targets that have not ended ok. A stopped rollout goes on.

        Targets whose outcome is unknown are left out, unless `interrupted` is true. With `once`,
        it is an error if this attempt has been retried already.
        """
        keys = partial(TrustedKeys, self.config.security.trusted_keys, self.signer)
        order = plan_retry(self.store, command_id, interrupted, keys, once)
        unsigned = Broadcaster(self.store, None, self.config.register.retention)
        broadcaster = self.broadcaster if order.is_signed else unsigned
        sent = broadcaster.send(order.request, order.key, sender)
        if sent.was_sent_before:
            return sent
        with suppress(RegisterError):  # it is sent, and its own record names the first
            self.store.audit.note(order.last, "retried", sender or this_user(), sent.id)
        return sent

    def resume(self, command_id: str) -> Broadcast:
        """Let a paused rollout go on, at once."""
        broadcast = self.find(command_id)
        broadcast.resume()
        return broadcast

    def cancel(
        self, command_id: str, *, kill: bool = False, sender: str | None = None
    ) -> Cancellation:
        """Settle what has not started. With `kill`, end the rest too, and wait for that."""
        return cancelling.cancel(self.store, command_id, kill, sender or this_user())

    def find(self, command_id: str) -> Broadcast:
        """A broadcast that was sent earlier, by anyone."""
        return Broadcast(self.store, self.store.broadcasts.get(command_id))

    def status(self, command_id: str) -> Report:
        return self.find(command_id).report()

    def nodes(self, all: bool = False) -> list[Node]:
        """The nodes that a broadcast would go to; with `all`, those that are gone too."""
        return read_nodes(self.store, all)

    def history(
        self,
        *,
        node: str | None = None,
        command: str | None = None,
        sender: str | None = None,
        since: DurationLike | None = None,
        failed: bool = False,
        limit: int = 20,
    ) -> list[Entry]:
        """What has been sent, and what nodes ran on their own, newest first."""
        seconds = None if since is None else parse_duration(since)
        filters = Filters(node, command, sender, seconds, failed)
        return read_history(self.store, filters, limit).entries

    def retained(self) -> list[RetainedCommand]:
        """What a new node would run, and which nodes are behind."""
        return read_retained(self.store)

    def forget(self, instance: str) -> list[str]:
        """Stop expecting the nodes that this id or glob matches. Returns their ids."""
        return cancelling.forget(self.store, instance, self.config.register.retention)
