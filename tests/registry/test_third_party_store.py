"""A package adds a store through its entry point, and writes only the abstract methods."""

import pytest

from distrib import ConfigError, Registry

MODULE = """
import time
from msgspec.structs import replace
from distrib.registry.store import Backend, Message, Store

class Memory(Store):
    def __init__(self):
        self.messages = {}

    def now(self):
        return time.time_ns() // 1000

    def put(self, drafts):
        for it in drafts:
            for topic in it.topics:
                self.messages[topic, it.key] = Message(
                    topic, it.key, it.body, None, it.kill, it.ready_at, it.expires_at
                )

    def read(self, topic, *, key=None, after="", limit=100):
        return [
            it for _, it in sorted(self.messages.items())
            if it.topic == topic and it.key > after and key in (None, it.key)
            and it.ready_at <= self.now() < it.expires_at
        ][:limit]

    def remove(self, messages):
        same = [it for it in messages if self.messages.get((it.topic, it.key)) is it]
        return [self.messages.pop((it.topic, it.key)) for it in same]

    def claim(self, message, owner, hide_until):
        if self.remove([message]):
            claimed = replace(message, owner=owner, ready_at=hide_until)
            return self.messages.setdefault((message.topic, message.key), claimed)

    def release(self, message, ready_at):
        return bool(self.claim(message, None, ready_at))

    def prune(self, limit=1000, spare=None):
        return len(self.remove([it for it in self.messages.values() if it.expires_at < self.now()]))

class MemoryBackend(Backend):
    def __init__(self, url, folder):
        self.stores = {}

    def store(self, register):
        return self.stores.setdefault(register, Memory())
"""


def test_it_gets_all_the_semantics(tmp_path, monkeypatch):
    (tmp_path / "memory_store.py").write_text(MODULE)
    (info := tmp_path / "memory_store-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: memory-store\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[distrib.stores]\nmemory = memory_store:MemoryBackend")
    monkeypatch.syspath_prepend(tmp_path)

    with Registry("memory://") as registry:
        register, exchanges = registry.register("a"), registry.exchanges("a")
        register.subscribe("/t/")
        exchanges.bind("amq.topic", "/t/", "#")
        exchanges.publish("amq.topic", "a.b", "routed")
        register.send("/t/", "delayed", delay=0.05, kill=True)
        assert register.take().reject()
        assert register.read() == ["routed", "delayed"]
    with pytest.raises(ConfigError, match=r"known ones are .*memory"):
        Registry("memroy://")
