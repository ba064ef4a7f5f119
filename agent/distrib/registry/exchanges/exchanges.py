"""Exchanges: a message is published once, and lands in each topic that a binding leads to."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Struct

from distrib.common import limits
from distrib.common.durations import DAY, DurationLike, micros
from distrib.common.text import did_you_mean
from distrib.errors import NotFoundError, UnroutableError, UsageError
from distrib.registry.exchanges.bindings import FORMAT, Binding, ExchangeType, place_prefix
from distrib.registry.exchanges.private import PrivateQueue
from distrib.registry.messages.bodies import UNREADABLE, decode_body, encode_body
from distrib.registry.messages.names import (
    EXCHANGES,
    PRIVATE,
    PRIVATE_QUEUES,
    bindings_topic,
    full_topic,
)
from distrib.registry.messages.sending import make_drafts
from distrib.registry.store import Draft, Message, Store

T = TypeVar("T")

_BUILT_IN: dict[str, ExchangeType] = {f"amq.{it}": it for it in get_args(ExchangeType)}
_BUILT_IN["amq.match"] = "headers"
_PAGE = 200


class _Declaration(Struct):
    type: ExchangeType
    v: int = FORMAT


class Exchanges:
    """The exchanges of one register. They and their bindings are stored in it as messages."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def declare(self, name: str, type: str = "direct") -> None:
        """Create the exchange, unless it exists with the same type."""
        if type not in (types := get_args(ExchangeType)):
            raise UsageError(f"an exchange's type is one of {', '.join(types)}")
        if (existing := self._type(name)) is None:
            self._put(EXCHANGES, name, {"type": type, "v": FORMAT})
        elif existing != type:
            raise UsageError(f"{name} is a {existing} exchange: delete it to change its type")

    def delete(self, name: str) -> None:
        """Delete the exchange, its bindings, and the bindings that lead to it."""
        self._existing_type(name)
        if name in _BUILT_IN:
            raise UsageError(f"{name} is built in, and cannot be deleted")
        for source in self.declared():
            found = self._walk(bindings_topic(source), Binding)
            self._store.remove([it for it, b in found if name in (source, b.destination)])
        self._store.remove(self._store.read(EXCHANGES, key=name))

    def declared(self) -> dict[str, ExchangeType]:
        return _BUILT_IN | {it.key: found.type for it, found in self._walk(EXCHANGES, _Declaration)}

    def bind(
        self,
        exchange: str,
        destination: str,
        key: str = "",
        headers: Mapping[str, Any] | None = None,
        *,
        ttl: DurationLike | None = None,
    ) -> None:
        """To a `/topic/` or another exchange. With `ttl` it lapses unless it is bound again."""
        binding = self._binding(exchange, destination, key, headers)
        if binding.destination.startswith(PRIVATE):
            raise UsageError(f"{destination} is private to its consumer, who alone can bind it")
        self._put(bindings_topic(exchange), binding.place, binding, ttl)

    def unbind(
        self,
        exchange: str,
        destination: str,
        key: str = "",
        headers: Mapping[str, Any] | None = None,
    ) -> bool:
        """Returns whether there was such a binding."""
        place = self._binding(exchange, destination, key, headers).place
        return bool(self._store.remove(self._store.read(bindings_topic(exchange), key=place)))

    def bindings(self, exchange: str) -> list[Binding]:
        self._existing_type(exchange)
        return [binding for _, binding in self._walk(bindings_topic(exchange), Binding)]

    def private_queue(self, lease: DurationLike = 30) -> PrivateQueue:
        """A topic that only its holder reads, and that goes when it closes or its process dies."""
        return PrivateQueue(self._store, self._binding, lease)

    def publish(
        self,
        exchange: str,
        routing_key: str,
        message: Any,
        *,
        headers: Mapping[str, Any] | None = None,
        mandatory: bool = False,
        delay: DurationLike = 0,
        ttl: DurationLike | None = None,
    ) -> list[str]:
        """One message, whatever its type. Returns the topics that have got it."""
        store = self._store
        topics = self.route(exchange, routing_key, headers)
        now = store.now()
        shared = [topic for topic in topics if not topic.startswith(PRIVATE)]
        drafts = make_drafts(store, shared, [message], now, delay, ttl)
        if private := [topic for topic in topics if topic.startswith(PRIVATE)]:
            # Expire within a day: if the queue's consumer dies, nobody else removes it.
            first = drafts[0]
            expires_at = min(first.expires_at, max(now, first.ready_at) + micros(DAY))
            drafts.append(Draft(private, first.key, first.body, first.ready_at, expires_at))
        if topics:
            store.put([draft for draft in drafts if draft.topics])
        elif mandatory:
            raise UnroutableError(exchange, routing_key, message)
        if ttl or private:
            store.tidy(len(topics))
        return topics

    def route(
        self, exchange: str, routing_key: str, headers: Mapping[str, Any] | None = None
    ) -> list[str]:
        """The topics that a message would go to. Each exchange is visited once."""
        if exchange == "":
            return self._route_by_default(routing_key)
        _check_key(routing_key)
        headers = _as_stored(headers)
        reached, waiting = {exchange}, [(exchange, self._existing_type(exchange))]
        while waiting:
            name, type_ = waiting.pop()
            prefix = place_prefix(routing_key) if type_ == "direct" else ""
            for _, binding in self._walk(bindings_topic(name), Binding, prefix):
                to = binding.destination
                if to not in reached and binding.passes(type_, routing_key, headers):
                    reached.add(to)
                    if not to.startswith("/") and (found := self._type(to)):
                        waiting.append((to, found))
        return sorted(full_topic(it) for it in reached if it.startswith("/"))

    def _route_by_default(self, routing_key: str) -> list[str]:
        """The default exchange takes the routing key for a topic."""
        topic = None if routing_key == "" else full_topic(routing_key)
        if topic and topic.startswith(PRIVATE):
            name = topic.removeprefix(PRIVATE).rstrip("/")
            return [topic] if name and self._store.read(PRIVATE_QUEUES, key=name) else []
        return [topic] if topic else []

    def _binding(
        self, exchange: str, destination: str, key: str, headers: Mapping[str, Any] | None
    ) -> Binding:
        self._existing_type(exchange)
        _check_key(key)
        if limits.check_name("destination", destination, limits.TOPIC_BYTES).startswith("/"):
            destination = full_topic(destination)
        elif not limits.is_id(destination) or not self._type(destination):
            raise NotFoundError(f"no exchange is named {destination!r:.60}; a topic starts with /")
        return Binding(exchange, destination, key, _as_stored(headers))

    def _type(self, name: str) -> ExchangeType | None:
        if name == "":
            raise UsageError("the default exchange cannot be declared, bound or deleted")
        bindings_topic(name)
        if name in _BUILT_IN:
            return _BUILT_IN[name]
        found = _decoded(self._store.read(EXCHANGES, key=name), _Declaration)
        return next((declaration.type for _, declaration in found), None)

    def _existing_type(self, name: str) -> ExchangeType:
        if type_ := self._type(name):
            return type_
        hint = did_you_mean(name, self.declared()) or ": declare it first"
        raise NotFoundError(f"no exchange is named {name}{hint}")

    def _walk(self, topic: str, type_: type[T], prefix: str = "") -> Iterator[tuple[Message, T]]:
        after, size = prefix, 8 if prefix else _PAGE
        while page := self._store.read(topic, after=after, limit=size):
            wanted = [message for message in page if message.key.startswith(prefix)]
            yield from _decoded(wanted, type_)
            if len(wanted) < size:
                return
            after, size = page[-1].key, _PAGE

    def _put(self, topic: str, key: str, body: Any, ttl: DurationLike | None = None) -> None:
        store = self._store
        store.put(make_drafts(store, [topic], {key: body}, store.now(), ttl=ttl))
        if ttl:
            store.tidy(1)


def _check_key(key: str) -> None:
    if key != "":
        limits.check_name("routing key", key, limits.KEY_BYTES)


def _as_stored(headers: Mapping[str, Any] | None) -> dict[str, Any]:
    """A binding's headers have been through JSON, so a message's must be too to equal them."""
    if headers is None:
        return {}
    if not isinstance(headers, Mapping) or not all(isinstance(name, str) for name in headers):
        raise UsageError("headers must be a mapping whose keys are text")
    return dict(decode_body(encode_body(dict(headers), "the headers")))


def _decoded(messages: list[Message], type_: type[T]) -> Iterator[tuple[Message, T]]:
    for message in messages:
        with suppress(*UNREADABLE, UsageError):
            yield message, msgspec.json.decode(message.body or b"", type=type_)
