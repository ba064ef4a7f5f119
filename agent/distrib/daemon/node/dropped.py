"""Which tasks have run here, of those that are too old for the journal's full entries.

A task may be stored long after later ones have run, as by a slow transaction. Its age alone then
does not show that it is a replay.
"""

from hashlib import blake2b

from msgspec import Struct

_DIGEST_BYTES = 8
#: A million tasks, in 8 MB.
PAGE_TASKS, PAGES = 5000, 200


class DigestPage(Struct, array_like=True):
    newest_due: int
    digests: bytearray


class DroppedTasks(Struct, tag="dropped"):
    """A line of the journal. An agent that does not know it goes by the tasks' ages."""

    handler: str
    #: Of the tasks that were due by then, nothing is known.
    floor: int
    pages: list[DigestPage] = []

    def add(self, task_id: str, due: int) -> None:
        if not self.pages or len(self.pages[-1].digests) >= PAGE_TASKS * _DIGEST_BYTES:
            self.pages.append(DigestPage(0, bytearray()))
            if len(self.pages) > PAGES:
                self.floor = max(self.floor, self.pages.pop(0).newest_due)
        page = self.pages[-1]
        page.newest_due = max(page.newest_due, due)
        page.digests += _digest(task_id)

    def may_hold(self, task_id: str, due: int) -> bool:
        digest = _digest(task_id)
        pages = (it for it in self.pages if it.newest_due >= due)
        return due <= self.floor or any(digest in it.digests for it in pages)


def _digest(task_id: str) -> bytes:
    return blake2b(task_id.encode(), digest_size=_DIGEST_BYTES).digest()
