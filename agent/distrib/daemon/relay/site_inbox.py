"""The relay's work in a MODX site's register: its registration, and taking what the site sends.

MODX looks a message up and then updates it, or writes nothing if it is the same. So a send can
vanish into a message that is about to be removed, and only a broadcast made *after* the removal
is sure to follow it. Claiming the message would not do. To outlive a crash between the two, the
relay first leaves a reminder beside it: the same command, under a key that the site never uses
and that says from when any relay may take it as a send.
"""

import time

import msgspec
from msgspec import Struct

from distrib.common.durations import micros
from distrib.common.logs import Logger
from distrib.daemon.node.modx_site import INSTANCES, ModxSite
from distrib.handlers.defaults import built_in
from distrib.registry.messages.keys import first_key_at, key_at
from distrib.registry.store import Draft, Message, Store

_REMINDER = "relay-"
_BATCH = 500
_LONGEST_RENEWAL = 60


class TakenSend(Struct):
    """A command that has been taken from the site's register, and must still be broadcast."""

    command: str
    #: The key of its reminder.
    key: str


class SiteInbox:
    def __init__(self, site: ModxSite, store: Store, log: Logger) -> None:
        self._site = site
        self._store = store
        self._log = log
        self._renew_at = 0.0
        self._refused: list[Message] = []
        self._unreadable_since: dict[tuple[str, int | None], float] = {}

    def renew(self) -> None:
        """A site sends nothing to an unregistered instance, so after a gap the fleet must clear."""
        if time.monotonic() < self._renew_at:
            return
        site, store = self._site, self._store
        body = msgspec.json.encode(site.name)
        found = store.read(INSTANCES, key=site.name)
        now = store.now()
        drafts = [Draft([INSTANCES], site.name, body, expires_at=now + micros(site.ttl))]
        # A registration that is about to expire may do so before the renewal arrives.
        safe_until = now + micros(min(site.patience, site.ttl / 3))
        holds = any(it.body == body and it.expires_at > safe_until for it in found)
        if not holds:
            missed = [it for it in site.commands if built_in(it).options.get("on_join")]
            drafts[:0] = [self._reminder(name, 0) for name in missed]
        store.put(drafts)
        self._renew_at = time.monotonic() + min(site.ttl / 4, _LONGEST_RENEWAL)

    def waiting(self) -> dict[str, list[Message]]:
        """The sends by command. What the site may not ask for is left for `drop_refused`."""
        not_due = _REMINDER + first_key_at(self._store.now())
        sends: dict[str, list[Message]] = {}
        refused, unreadable = [], []
        for message in self._store.read(self._site.inbox, limit=_BATCH):
            if message.key.startswith(_REMINDER) and message.key > not_due:
                continue
            if message.body is None:
                unreadable.append(message)
            elif (command := _text(message.body)) in self._site.commands:
                sends.setdefault(command, []).append(message)
            else:
                refused.append(message)
        self._refused = refused + self._given_up(unreadable)
        return sends

    def drop_refused(self) -> None:
        """A separate step, so that a message that cannot be removed holds up no other."""
        refused, self._refused = self._refused, []
        if refused and (dropped := self._store.remove(refused)):
            first = (dropped[0].body or b"not a PHP literal")[:100].decode(errors="replace")
            self._log.warning("not in modx.commands", dropped=len(dropped), first=first)

    def take(self, command: str, sends: list[Message]) -> TakenSend | None:
        """None if another relay was quicker, or the site has written them anew."""
        reminder = self._reminder(command, self._store.now() + micros(self._site.patience))
        self._store.put([reminder])
        taken = TakenSend(command, reminder.key)
        if self._store.remove(sends):
            return taken
        self.settle(taken)
        return None

    def settle(self, taken: TakenSend) -> None:
        if reminders := self._store.read(self._site.inbox, key=taken.key):
            self._store.remove(reminders)

    def _reminder(self, command: str, due: int) -> Draft:
        return Draft([self._site.inbox], _REMINDER + key_at(due), msgspec.json.encode(command))

    def _given_up(self, unreadable: list[Message]) -> list[Message]:
        """MODX writes a file in place, so one that is unreadable now may be half written."""
        now, before = time.monotonic(), self._unreadable_since
        since = {(it.key, it.version): before.get((it.key, it.version), now) for it in unreadable}
        self._unreadable_since = since
        return [it for it in unreadable if now - since[it.key, it.version] > self._site.patience]


def _text(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=str)
    except (ValueError, RecursionError):
        return ""
