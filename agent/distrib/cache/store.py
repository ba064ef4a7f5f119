"""A cache's entries. Only a quick hit reads them without the process's lock."""

import math
from collections import OrderedDict
from collections.abc import Collection, Hashable
from contextlib import suppress
from typing import Any

from distrib.cache.basis import NEVER, Basis
from distrib.cache.entries import CacheEntry, Trust, still_names
from distrib.cache.frames import Frame
from distrib.cache.freshness import servable_until
from distrib.cache.layout import EVERYTHING, RECHECK, Slots, entry_slots, now
from distrib.cache.process import process
from distrib.cache.reader import Reader, View
from distrib.cache.trails import Trail

#: A `delete` also ends the values that were made from this share of a cache's keys.
_KEY_GROUPS = 256
#: One key may be read with ever new tags. Past this many, it is computed again.
_MOST_TAGS_ADDED = 100
#: How many entries and tags that turn out to be fresh one sweep looks at.
_SWEPT_AT_ONCE = 2000


class EntryTable:
    def __init__(self, reader: Reader, max_entries: int, ttl: float, lag: float) -> None:
        self._reader, self.max_entries, self.ttl, self.lag = reader, max_entries, ttl, lag
        #: For the sum of the sizes that are given to `keep`.
        self.max_bytes = math.inf
        self._bytes = 0
        #: Those that the entries no longer count.
        self._hits = 0
        #: The next to be evicted comes first.
        self.entries: OrderedDict[Hashable, CacheEntry] = OrderedDict()
        self._view: View | None = None
        self._trust: Trust | None = None
        self._unswept: list[CacheEntry] = []
        #: While these stay the same, a sweep would find nothing.
        self._swept: tuple[Trust | None, int] = None, 0
        self._first_expiry = math.inf
        process.enrol(self)

    def read_lease(self) -> Trust | None:
        """None if there is no valid lease."""
        if process.stand_ins:
            view: View | None = process.stand_ins[-1]
            sequence, until = 1, now() + RECHECK
        else:
            sequence, until = self._reader.read()
            view = self._reader.view
        if view is not self._view:
            self._view = view
            self.end_trust()
            self._drop_all()
        if not (view and sequence):
            self.end_trust()
            return None
        trust = self._trust = self._trust or Trust(view)
        trust.leased_sequence, trust.until = sequence, until
        return trust

    def end_trust(self) -> None:
        if self._trust:
            self._trust.until, self._trust = NEVER, None

    def newest_purge(self) -> tuple[int, float]:
        """Of any tag: its sequence number and its time. Without a lease, one may be under way."""
        if not (trust := self.read_lease()):
            return 0, math.inf
        sequence = trust.leased_sequence
        return sequence, max(trust.view.time_of(sequence), process.purged_at)

    def begin(self, trail: Trail, tags: Collection[str] = ()) -> Frame:
        if trust := self.read_lease():
            return Frame(trust.view, trust.leased_sequence, trail, tags)
        return Frame(None, 0, trail, tags)

    def find(self, key: Hashable, tags: Collection[str] = ()) -> CacheEntry | None:
        """With the checks that a quick hit leaves out. The entry then has `tags` too."""
        if key not in self.entries or not (trust := self.read_lease()):
            return None
        if not (entry := self.entries.get(key)):
            return None
        if not (self._is_fresh(entry, trust) and self._add_tags(entry, tags)):
            self._drop(entry)
            return None
        return entry

    def _is_fresh(self, entry: CacheEntry, trust: Trust) -> bool:
        slots, at = (EVERYTHING, *entry.slots), now()
        if at >= entry.expires:
            return False
        if entry.checked != trust.leased_sequence and trust.view.last_purge(slots) > entry.checked:
            return False
        if entry.trust is not trust and process.last_purge(slots, entry.marks) >= entry.checked_at:
            return False
        entry.checked, entry.checked_at, entry.trust = trust.leased_sequence, at, trust
        return True

    def _add_tags(self, entry: CacheEntry, tags: Collection[str]) -> bool:
        if (old := entry.basis).tags.issuperset(tags):
            return True
        new = frozenset(tags) - old.tags
        slots, view = entry_slots(new), entry.trust.view
        until = servable_until(Basis(date=entry.date), slots, (), view, entry.sequence, self.lag)
        if now() >= until or entry.tags_added > _MOST_TAGS_ADDED:
            return False
        entry.slots += tuple(slots)
        entry.tags_added += len(new)
        entry.latest = min(entry.latest, until)
        self._describe(entry, old.tags | new, old.marks, entry.expires, is_from_primary=False)
        return True

    def judge(self, key_hash: int, frame: Frame, basis: Basis, slots: Collection[Slots]) -> float:
        """Until when a value with this basis may be served, leaving its own ttl aside."""
        if not ((trust := self.read_lease()) and trust.view is frame.view):
            return NEVER
        names = *basis.marks, id(self), self._mark(key_hash)
        return servable_until(basis, slots, names, trust.view, frame.sequence, self.lag)

    def keep(
        self, key: Hashable, value: Any, frame: Frame, basis: Basis, expires: float, size: int = 0
    ) -> CacheEntry | None:
        """The only way in. None if the value may not be served."""
        entry = CacheEntry(key, value, size)
        entry.slots, entry.marks = tuple(entry_slots(basis.tags)), basis.marks | {id(self)}
        entry.latest = self.judge(entry.key_hash, frame, basis, entry.slots)
        if (at := now()) >= min(entry.latest, expires) or size > self.max_bytes or not self._trust:
            return None
        entry.date, entry.sequence = basis.date, frame.sequence
        entry.trust, entry.checked, entry.checked_at = self._trust, frame.sequence, at
        marks = entry.marks | {self._group(entry.key_hash)}
        self._describe(entry, basis.tags, marks, expires, basis.is_from_primary)
        if replaced := self.entries.get(key):
            self._drop(replaced)
        self._make_room(size)
        self.entries[key] = entry
        self._bytes += size
        return entry

    def add_to_index(
        self, key: Hashable, index: dict[Hashable, CacheEntry], name: Hashable
    ) -> None:
        """The key's entry is in `index` too, until it is dropped."""
        if entry := self.entries.get(key):
            index[name], entry.index = entry, (index, name)

    def set_expiry(self, entry: CacheEntry, expires: float) -> None:
        old = entry.basis
        self._describe(entry, old.tags, old.marks, expires, old.is_from_primary)

    def _describe(
        self,
        entry: CacheEntry,
        tags: frozenset[str],
        marks: frozenset[int],
        expires: float,
        is_from_primary: bool,
    ) -> None:
        entry.expires = min(entry.latest, expires)
        entry.basis = Basis(
            tags,
            marks,
            expires=entry.expires,
            file_id=entry.trust.view.file_id,
            is_from_primary=is_from_primary,
        )
        self._first_expiry = min(self._first_expiry, entry.expires)

    def _mark(self, key_hash: int) -> int:
        return hash((key_hash, id(self)))

    def _group(self, key_hash: int) -> int:
        return hash((id(self), key_hash % _KEY_GROUPS))

    def _make_room(self, size: int) -> None:
        """Second chance: close to least recently used, and a hit need not reorder anything."""
        entries, chances = self.entries, len(self.entries)
        while entries and (len(entries) >= self.max_entries or self._bytes + size > self.max_bytes):
            key, entry = entries.popitem(last=False)
            if entry.hits and still_names(key, entry.key_hash) and (chances := chances - 1) >= 0:
                self._hits, entry.hits, entries[key] = self._hits + entry.hits, 0, entry
            else:
                self._release(entry)

    def delete(self, key: Hashable) -> bool:
        process.purge([self._mark(hash(key)), self._group(hash(key))])
        was_fresh = self.find(key) is not None
        if entry := self.entries.get(key):
            self._drop(entry)
        return was_fresh

    def clear(self) -> None:
        process.purge([id(self)])
        self._drop_all()

    def _drop(self, entry: CacheEntry) -> None:
        """An entry whose key has changed cannot be looked up. It stays, empty, until evicted."""
        with suppress(Exception):
            if self.entries.get(entry.key) is entry:
                del self.entries[entry.key]
        self._release(entry)

    def _release(self, entry: CacheEntry) -> None:
        self._bytes, entry.size = self._bytes - entry.size, 0
        self._hits, entry.hits = self._hits + entry.hits, 0
        entry.release()

    def _drop_all(self) -> None:
        self._unswept = []
        while self.entries:
            self._release(self.entries.popitem()[1])

    def count_hits(self) -> int:
        return self._hits + sum(it.hits for it in list(dict.values(self.entries)))

    def sweep(self, most: float = _SWEPT_AT_ONCE) -> None:
        """Frees entries that have expired or been purged. It goes on where it last stopped."""
        if not self.entries:
            return
        trust = self.read_lease()
        state = trust, trust.leased_sequence if trust else 0
        is_due = state != self._swept or now() >= self._first_expiry
        if is_due and (not self._unswept or most == math.inf):
            # As a plain dict: an OrderedDict would hash its keys, and they may have changed.
            self._unswept = list(dict.values(self.entries))
            self._swept, self._first_expiry = state, math.inf
        while self._unswept and most > 0:
            entry = self._unswept.pop()
            if self._is_fresh(entry, trust) if trust else now() < entry.expires:
                self._first_expiry = min(self._first_expiry, entry.expires)
                most -= 1 + len(entry.slots)
            else:
                self._drop(entry)
