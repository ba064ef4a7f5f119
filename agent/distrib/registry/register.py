"""A register as programs use it. Its semantics are written here, once, above the stores."""

import math
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, Literal, overload

from distrib.common import limits
from distrib.common.durations import DurationLike, micros, parse_duration
from distrib.errors import RegisterError, UsageError
from distrib.registry.messages.names import (
    PRIVATE,
    ReadTarget,
    full_topic,
    names_a_message,
    sources_of,
)
from distrib.registry.messages.reading import Reading, Received
from distrib.registry.messages.sending import make_drafts
from distrib.registry.messages.taking import Taken
from distrib.registry.store import Message, Store


class Register:
    """Holds subscriptions, so each thread that reads takes its own from `Registry.register`."""

    def __init__(self, store: Store, private: str | None = None) -> None:
        self.store = store
        self._private = private
        self._subscribed: dict[str, list[ReadTarget]] = {}
        #: Topic names without a leading slash are relative to this one.
        self.current_topic = "/"

    @property
    def subscriptions(self) -> list[str]:
        return list(self._subscribed)

    def connect(self) -> bool:
        """Optional: raises now if the store cannot be used, not at the first send or read."""
        self.store.read("/", limit=1)
        return True

    def subscribe(self, topic: str, key: str | None = None) -> None:
        """To `/topic/`, which becomes the current one, or to one message as `/topic/key`.

        Give a key that comes from outside as `key`: then it cannot name a topic.
        """
        if key is None:
            sources = sources_of(name := self._resolve(topic))
        else:
            topic = full_topic(topic, self.current_topic)
            sources = [ReadTarget(topic, limits.check_name("key", key, limits.KEY_BYTES))]
            name = topic + key
        if any(it.topic.startswith(PRIVATE) and it.topic != self._private for it in sources):
            raise UsageError(f"{name} is private to another consumer")
        self._subscribed[name] = sources
        if key is None and not names_a_message(name):
            self.current_topic = name

    def unsubscribe(self, topic: str, key: str | None = None) -> bool:
        """Returns whether it was subscribed."""
        if key is not None:
            return bool(self._subscribed.pop(f"{full_topic(topic, self.current_topic)}{key}", None))
        names = [self._resolve(topic)]
        # Subscribing to `sub` has made it current, so `sub` now resolves to `sub/sub`.
        if not topic.startswith("/") and self.current_topic.endswith(full_topic(topic)):
            names.append(self.current_topic)
        return any(self._subscribed.pop(name, None) for name in names)

    def _resolve(self, name: str) -> str:
        is_message = isinstance(name, str) and names_a_message(name)
        return name if is_message else full_topic(name, self.current_topic)

    def send(
        self,
        topic: str,
        message: Any,
        *,
        delay: DurationLike = 0,
        ttl: DurationLike | None = None,
        kill: bool = False,
    ) -> list[str]:
        """A list is several messages and a mapping is named ones. Returns their keys."""
        topics = [full_topic(topic, self.current_topic) if topic else self.current_topic]
        drafts = make_drafts(self.store, topics, message, self.store.now(), delay, ttl, kill)
        if drafts:
            self.store.put(drafts)
        if ttl:
            self.store.tidy(len(drafts))
        return [draft.key for draft in drafts]

    @overload
    def read(self, *, include_keys: Literal[True], **options: Any) -> dict[str, Any]: ...
    @overload
    def read(self, *, include_keys: Literal[False] = False, **options: Any) -> list[Any]: ...
    def read(self, *, include_keys: bool = False, **options: Any) -> list[Any] | dict[str, Any]:
        """The bodies, or with `include_keys` a mapping. It takes the options of `receive`."""
        received: list[Received] = []
        try:
            received.extend(self.receive(distinct_keys=include_keys, **options))
        except RegisterError:
            if not received:  # else return what was removed; the next read will raise
                raise
        if include_keys:
            return {it.message.key: it.body for it in received}
        return [it.body for it in received]

    def receive(
        self,
        *,
        msg_limit: int = 5,
        poll_limit: int = 0,
        poll_interval: DurationLike = 0,
        time_limit: DurationLike = 30,
        remove_read: bool = True,
        distinct_keys: bool = False,
    ) -> Iterator[Received]:
        """Yields messages until a limit or a `kill`. A limit of 0 is none.

        They are removed a page at a time, so a caller who may stop early uses `follow`.
        """
        for name, number in ("msg_limit", msg_limit), ("poll_limit", poll_limit):
            if type(number) is not int or not 0 <= number < 2**63:
                raise UsageError(f"{name} must be a whole number from 0 up")
        interval = parse_duration(poll_interval)
        # Wake-ups do not count as polls, so the poll limit is turned into a time limit.
        polling = (poll_limit - 1) * interval if poll_limit else math.inf
        seconds = min(parse_duration(time_limit) or math.inf, polling)
        acquire = self.store.remove if remove_read else None
        limit = msg_limit or math.inf
        reading = Reading(self.store, self._sources(), limit, acquire, distinct_keys)
        for batch in reading.batches(seconds, interval):
            yield from batch

    def follow(self, *, remove_read: bool = True) -> Iterator[Received]:
        """Yields messages as they come, until a `kill`. None is removed before it is asked for."""
        acquire = self.store.remove if remove_read else None
        reading = Reading(
            self.store, self._sources(), math.inf, acquire, page=1 if acquire else 500
        )
        for batch in reading.batches(math.inf, 0):
            yield from batch

    def take(self, *, lease: DurationLike = 60, wait: DurationLike = 0) -> Taken | None:
        """The next message, hidden from others for `lease` unless it is acknowledged first."""
        store, owner, hidden = self.store, secrets.token_hex(8), micros(parse_duration(lease))
        if not hidden:
            raise UsageError("a lease of 0 would hide the message from nobody")

        def claim(messages: Sequence[Message]) -> list[Message]:
            claimed = store.claim(messages[0], owner, store.now() + hidden)
            return [claimed] if claimed else []

        batches = Reading(store, self._sources(), 1, claim).batches(parse_duration(wait), 0)
        taken = [Taken(store, *received) for batch in batches for received in batch]
        return taken[0] if taken else None

    def _sources(self) -> list[ReadTarget]:
        if not self._subscribed:
            raise UsageError("there is nothing to read from: subscribe to a topic first")
        return list(dict.fromkeys(it for sources in self._subscribed.values() for it in sources))
