"""A queue that lasts as long as its consumer."""

import os
import secrets
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

from distrib.common.durations import DurationLike, micros, parse_duration
from distrib.errors import NotFoundError, RegisterError, UsageError
from distrib.registry.exchanges.bindings import Binding
from distrib.registry.messages.names import PRIVATE, PRIVATE_QUEUES, bindings_topic
from distrib.registry.messages.sending import make_drafts
from distrib.registry.register import Register
from distrib.registry.store import Store

MakeBinding = Callable[[str, str, str, Mapping[str, Any] | None], Binding]


class PrivateQueue(Register, AbstractContextManager["PrivateQueue"]):
    """Subscribed to its own `topic`. A thread renews its bindings, which expire after a crash."""

    def __init__(self, store: Store, make_binding: MakeBinding, lease: DurationLike) -> None:
        name = f"q{secrets.token_hex(12)}"
        self.topic = f"{PRIVATE}{name}/"
        super().__init__(store, self.topic)
        self.subscribe(self.topic)
        self._make_binding = make_binding
        self._lease = parse_duration(lease)
        if self._lease < 1:
            raise UsageError("a private queue's lease must be at least 1s")
        #: By topic and key: the body, and the time until which it is sure not to lapse.
        self._leased: dict[tuple[str, str], tuple[Any, int]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._lease_out(PRIVATE_QUEUES, name, True)
        store.tidy(1)  # prunes what dead consumers have left
        threading.Thread(target=self._keep, name="distrib-private-queue", daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def bind(self, exchange: str, key: str = "", headers: Mapping[str, Any] | None = None) -> None:
        binding = self._make_binding(exchange, self.topic, key, headers)
        self._lease_out(bindings_topic(exchange), binding.place, binding)

    def unbind(
        self, exchange: str, key: str = "", headers: Mapping[str, Any] | None = None
    ) -> bool:
        """Returns whether there was such a binding."""
        place = self._make_binding(exchange, self.topic, key, headers).place
        topic = bindings_topic(exchange)
        with self._lock:
            self.store.remove(self.store.read(topic, key=place))
            return self._leased.pop((topic, place), None) is not None

    def close(self) -> None:
        """Removes its bindings, and the messages that it has not read."""
        if os.getpid() != self._pid:  # a fork that leaves the `with` must not end its parent's
            return
        store = self.store
        self._closed.set()
        with self._lock:
            for topic, key in self._leased:
                store.remove(store.read(topic, key=key))
            self._leased.clear()
        while store.remove(store.read(self.topic, limit=500)):
            pass

    def _lease_out(self, topic: str, key: str, body: Any) -> None:
        with self._lock:
            if self._closed.is_set():
                raise UsageError("this private queue is closed")
            self._put(topic, key, body)

    def _put(self, topic: str, key: str, body: Any) -> None:
        now = self.store.now()
        self.store.put(make_drafts(self.store, [topic], {key: body}, now, ttl=self._lease))
        self._leased[topic, key] = body, now + micros(self._lease)

    def _keep(self) -> None:
        while not self._closed.wait(self._lease / 4):
            with self._lock, suppress(RegisterError):
                for (topic, key), (body, until) in list(self._leased.items()):
                    if isinstance(body, Binding) and self._was_deleted(body, until):
                        self.store.remove(self.store.read(topic, key=key))
                        del self._leased[topic, key]
                    else:
                        self._put(topic, key, body)

    def _was_deleted(self, binding: Binding, until: int) -> bool:
        """False for a binding that merely expired during an outage, which is to be renewed."""
        try:
            self._make_binding(binding.exchange, self.topic, binding.key, binding.headers)
        except NotFoundError:
            return True
        # The exchange may have been deleted and declared again, which removes its bindings.
        found = self.store.read(bindings_topic(binding.exchange), key=binding.place)
        return not found and self.store.now() < until
