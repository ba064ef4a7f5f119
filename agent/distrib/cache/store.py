"""A cache's entries and computations, and all that happens to them under its lock."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from distrib.cache import layout
from distrib.cache.entries import CacheEntry, FillToken
from distrib.cache.flights import MISSING, Flight
from distrib.cache.reader import Reader, View

_KEY_SLOTS = 4096


class EntryTable:
    def __init__(self, reader: Reader, max_entries: int, ttl: float) -> None:
        self._reader, self.max_entries, self.ttl = reader, max_entries, ttl
        #: Hits read it without the lock. The next to be evicted comes first.
        self.entries: OrderedDict[Hashable, CacheEntry] = OrderedDict()
        #: Used in place of the memory file, in tests.
        self.stand_in: View | None = None
        self._view: View | None = None
        self._removals = 0
        #: By slot, the count of removals when it was last removed in this process.
        self._removed: dict[int, int] = {}
        #: By slot, whether an entry may have it. Most purges then need not look at any entry.
        self._in_use = bytearray(layout.WORDS)
        self.start_in_process()

    def start_in_process(self) -> None:
        """After a fork, the threads that held the lock or were computing are gone."""
        # Reentrant, since a value's finalizer or a log handler may use the cache.
        self._lock = threading.RLock()
        self._flights: dict[Hashable, Flight] = {}

    def token(self) -> FillToken:
        with self._lock:
            view, sequence = (self.stand_in, 1) if self.stand_in else self._reader.read()
            if (mapped := self.stand_in or self._reader.view) is not self._view:
                self._view = mapped
                self.entries.clear()
            return FillToken(view, sequence, self._removals, layout.now())

    def find(self, key: Hashable) -> Any:
        """The value or MISSING, after the checks that a quick hit leaves out."""
        if key not in self.entries:
            return MISSING
        with self._lock:
            present = self.token()
            if not present.view or (entry := self.entries.get(key)) is None:
                return MISSING
            if present.taken_at >= entry.expires or entry.token.is_purged(entry.slots):
                self.entries.pop(key, None)
                return MISSING
            entry.checked, entry.was_read = present.sequence, True
            return entry.value

    def keep(
        self, key: Hashable, value: Any, token: FillToken, slots: tuple[int, ...], ttl: float
    ) -> bool:
        with self._lock:
            if not (token.view and self._is_current(key, token, slots, ttl)):
                return False
            if key not in self.entries:
                self._make_room()
            self.entries[key] = CacheEntry(
                key, value, token, token.view, slots, token.taken_at + ttl
            )
            for slot in slots:
                self._in_use[slot] = True
            return True

    def _is_current(
        self, key: Hashable, token: FillToken, slots: tuple[int, ...], ttl: float
    ) -> bool:
        """Whether a value whose computation began at `token` may be served now."""
        present, removed = self.token(), self._removed
        return (
            present.view is token.view
            and present.taken_at < token.taken_at + ttl
            and not token.is_purged(slots)
            and all(removed.get(it, 0) <= token.removals for it in (*slots, _key_slot(key)))
        )

    def _make_room(self) -> None:
        """Second chance: close to least recently used, and a hit need not reorder anything."""
        chances = len(self.entries)
        while len(self.entries) >= self.max_entries:
            key, entry = self.entries.popitem(last=False)
            if entry.was_read and _still_names(key, entry) and (chances := chances - 1) >= 0:
                entry.was_read, self.entries[key] = False, entry

    def join(self, key: Hashable, slots: tuple[int, ...], task: object) -> tuple[Flight, bool]:
        """A computation of the key, and whether the caller must do it, within `computing`."""
        with self._lock:
            flight = self._flights.get(key)
            if (
                flight
                and not flight.would_deadlock(task)
                and self._is_current(key, flight.token, flight.slots + slots, self.ttl)
            ):
                return flight, False
            flight = Flight(self.token(), slots, task)
            flight.value = self.find(key)  # another caller may have stored it since the miss
            if flight.value is not MISSING:
                flight.ended.set_result(None)
                return flight, False
            self._flights[key] = flight
            return flight, True

    @contextmanager
    def computing(self, key: Hashable, flight: Flight) -> Iterator[None]:
        """The block sets `flight.value`. However it ends, the waiters are woken."""
        try:
            yield
            self.keep(key, flight.value, flight.token, flight.slots, self.ttl)
        except Exception as error:
            flight.error = error
            raise
        finally:
            with self._lock:
                if self._flights.get(key) is flight:
                    del self._flights[key]
            flight.ended.set_result(None)

    def delete(self, key: Hashable) -> bool:
        with self._lock:
            was_fresh = self.find(key) is not MISSING
            self._note_removal([_key_slot(key)])
            self.entries.pop(key, None)
            return was_fresh

    def purge(self, slots: set[int]) -> None:
        with self._lock:
            self._note_removal(slots)
            if layout.EVERYTHING in slots:
                self.entries.clear()
            elif any(self._in_use[it] for it in slots):
                # As a plain dict: an OrderedDict would hash its keys, and they may have changed.
                for entry in list(dict.values(self.entries)):
                    if not slots.isdisjoint(entry.slots):
                        entry.expires, entry.was_read = 0, False
                for slot in slots:
                    self._in_use[slot] = False

    def _note_removal(self, slots: Iterable[int]) -> None:
        self._removals += 1
        self._removed.update(dict.fromkeys(slots, self._removals))


def _still_names(key: Hashable, entry: CacheEntry) -> bool:
    """False for a key such as a Django model that has since been deleted, or saved as a copy."""
    try:
        return hash(key) == entry.key_hash
    except TypeError:
        return False


def _key_slot(key: Hashable) -> int:
    """Negative, so that it is no tag's."""
    return ~(hash(key) % _KEY_SLOTS)
