"""Which purges of one cache are still to be repeated, and when.

They are also kept in the state folder, a JSON line each, so that the next agent goes on with them.
Nothing is flushed: a machine that crashes ends the responses in flight, and then clears its caches.
"""

import hashlib
import heapq
import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
from msgspec import Struct

from distrib.fleet.model.scopes import EVERYTHING, Scope, merge

_SPARE_LINES = 1000


class _Purge(Struct):
    scope: Scope
    #: When it is due: by the monotonic clock in memory, and by the wall clock in the file.
    times: list[float]

    def __lt__(self, other: "_Purge") -> bool:
        return self.times[0] < other.times[0]

    def shifted(self, seconds: float) -> "_Purge":
        return _Purge(self.scope, [it + seconds for it in self.times])


#: A number says that the repeats up to that time are done.
_Line = _Purge | float
_decoder: msgspec.json.Decoder[_Line] = msgspec.json.Decoder(_Line)


class DueRepeats:
    """Use it under `changed`.

    A response that was in flight during one purge of a tag is either removed by the next purge of
    that tag, or in flight during that one too. So only the last purge of a tag or URL is repeated.
    """

    def __init__(self, path: Path, longest: float) -> None:
        self.changed = threading.Condition()
        self._path = path
        self._heap: list[_Purge] = []
        self._last_of_tag: dict[str, _Purge] = {}
        self._last_of_url: dict[str, _Purge] = {}
        self._lines = 0
        self._load(longest)

    @property
    def next_at(self) -> float:
        return self._heap[0].times[0] if self._heap else math.inf

    def add(self, scope: Scope, delays: Sequence[float]) -> None:
        purge = _Purge(scope, list(delays))
        self._append(purge.shifted(time.time()))
        self._remember(purge.shifted(time.monotonic()))
        self.changed.notify_all()

    def take(self, until: float) -> Scope | None:
        """All that is due by then, if anything is. Call `note_done` after purging it."""
        scopes = []
        while self.next_at <= until:
            purge = heapq.heappop(self._heap)
            del purge.times[0]
            tags = _not_purged_since(purge, purge.scope.tags, self._last_of_tag)
            urls = _not_purged_since(purge, purge.scope.urls, self._last_of_url)
            if tags or urls or purge.scope.is_everything:
                scopes.append(Scope(tags, urls))
                if purge.times:
                    heapq.heappush(self._heap, purge)
        return merge(scopes) if scopes else None

    def note_done(self, until: float) -> None:
        to_wall = time.time() - time.monotonic()
        with suppress(OSError):
            if not self._heap:
                self._lines = 0
                self._path.unlink()
            elif self._lines < 2 * len(self._heap) + _SPARE_LINES:
                self._append(until + to_wall)
            else:
                self._rewrite(to_wall)

    def _remember(self, purge: _Purge) -> None:
        if purge.scope == EVERYTHING:
            self._heap, self._last_of_tag, self._last_of_url = [], {}, {}
        self._last_of_tag |= dict.fromkeys(purge.scope.tags, purge)
        self._last_of_url |= dict.fromkeys(purge.scope.urls, purge)
        heapq.heappush(self._heap, purge)

    def _append(self, line: _Line) -> None:
        """On a full disk, the repeats last only as long as this agent."""
        self._lines += 1
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                # The line break comes first, since a crash may have torn the last line.
                file.write(b"\n" + msgspec.json.encode(line))

    def _rewrite(self, to_wall: float) -> None:
        oldest_first = sorted(self._heap, key=lambda it: it.times[-1])
        draft, self._lines = self._path.with_suffix(".new"), len(oldest_first)
        lines = [it.shifted(to_wall) for it in oldest_first]
        draft.write_bytes(msgspec.json.Encoder().encode_lines(lines))
        draft.replace(self._path)

    def _load(self, longest: float) -> None:
        """No repeat is further off than `longest`, even if the wall clock has been set back."""
        lines: list[_Line] = []
        with suppress(OSError):
            for text in self._path.read_bytes().splitlines():
                with suppress(msgspec.DecodeError, UnicodeError):
                    lines.append(_decoder.decode(text))
        self._lines, wall, now = len(lines), time.time(), time.monotonic()
        done, left = 0.0, []
        for line in reversed(lines):
            if not isinstance(line, _Purge):
                done = max(done, line)
            elif times := [now + min(it - wall, longest) for it in line.times if it > done]:
                left.append(_Purge(line.scope, times))
        for purge in reversed(left):
            self._remember(purge)


def _not_purged_since(
    purge: _Purge, names: Sequence[str], last: dict[str, _Purge]
) -> tuple[str, ...]:
    """After the purge's last repeat, it also forgets them."""
    own = tuple(it for it in names if last.get(it) is purge)
    for name in () if purge.times else own:
        last.pop(name, None)
    return own


_in_use = WeakValueDictionary[Path, DueRepeats]()
_opening = threading.Lock()


def due_repeats(state: Path, cache: str, longest: float) -> DueRepeats:
    """All handlers of one cache share them, and so do those from before and after a reload."""
    path = state / "repeats" / hashlib.sha256(cache.encode(errors="replace")).hexdigest()[:16]
    with _opening:
        if (repeats := _in_use.get(path)) is None:
            repeats = _in_use[path] = DueRepeats(path, longest)
        return repeats
