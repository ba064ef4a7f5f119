"""A cached value, and the moment at which its computation began."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from distrib.cache.layout import SEQUENCE
from distrib.cache.reader import View


class FillToken(NamedTuple):
    """From `Cache.token`. It tells which purges came before a computation."""

    #: None if there was no valid lease.
    view: View | None
    sequence: int
    #: How many local deletes and purges its cache had seen.
    removals: int
    taken_at: float

    def is_purged(self, slots: tuple[int, ...]) -> bool:
        view = self.view
        return not view or not all(0 < view.words[it] <= self.sequence for it in slots)


class CacheEntry:
    __slots__ = ("checked", "expires", "key_hash", "slots", "token", "value", "view", "was_read")

    def __init__(
        self,
        key: Hashable,
        value: Any,
        token: FillToken,
        view: View,
        slots: tuple[int, ...],
        expires: float,
    ) -> None:
        self.key_hash = hash(key)
        self.value, self.token, self.view, self.slots = value, token, view, slots
        self.expires = expires
        #: The file's sequence number when its slots were last compared.
        self.checked = token.sequence
        self.was_read = False

    def outlives_purges(self) -> bool:
        """A check without the lock, for when only other tags were purged. False if in doubt."""
        words, began = self.view.words, self.token.sequence
        # The end of a lease raises the sequence number too, so the lease must have been read since.
        if (sequence := words[SEQUENCE]) != self.view.leased_sequence:
            return False
        for slot in self.slots:
            if not 0 < words[slot] <= began:
                return False
        self.checked = sequence
        return True
