"""What every store does. Each call is atomic, and all times are microseconds on its clock."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

FOREVER = 2**62


class Draft(Struct):
    """A message to store, the same in each of `topics`."""

    topics: Sequence[str]
    key: str
    body: bytes
    ready_at: int = 0
    expires_at: int = FOREVER
    kill: bool = False
    #: An owned message outlives its expiry, unreadable, until somebody removes it.
    owner: str | None = None


class Message(Struct, gc=False):
    topic: str
    key: str
    #: JSON; None when it is larger than the read allowed, or is not in the store's format.
    body: bytes | None
    #: Changes with each put and claim, so that only one of those who read it can act on it.
    version: int | None = None
    kill: bool = False
    ready_at: int = 0
    expires_at: int = FOREVER
    touched_at: int = 0
    owner: str | None = None
    attempts: int = 0


class Listener(Protocol):
    """Wake-ups for some topics. They are hints: any of them may be lost."""

    def fileno(self) -> int: ...

    def drain(self) -> list[bytes]:
        """What has arrived, without waiting. Call it just before waiting on `fileno`."""

    def close(self) -> None: ...


class Store(ABC):
    """One register."""

    @abstractmethod
    def now(self) -> int: ...

    @abstractmethod
    def put(self, drafts: Sequence[Draft]) -> None:
        """Store the messages, replacing any of the same topic and key."""

    @abstractmethod
    def read(
        self, topic: str, *, key: str | None = None, after: str = "", limit: int = 100
    ) -> list[Message]:
        """The messages that are ready and not expired, in the byte order of their keys."""

    @abstractmethod
    def remove(self, messages: Sequence[Message]) -> list[Message]:
        """Delete those that are still as they were read, and return them."""

    @abstractmethod
    def claim(self, message: Message, owner: str, hide_until: int) -> Message | None:
        """Own and hide a message that is still as it was read. Its owner may claim it again."""

    @abstractmethod
    def release(self, message: Message, ready_at: int) -> bool:
        """Give a claimed message back."""

    @abstractmethod
    def prune(self, limit: int = 1000) -> int:
        """Delete up to `limit` expired messages, and return how many."""

    def next_ready(self, topic: str) -> int | None:
        """When the next delayed or claimed message becomes readable, if the store can tell."""
        return None

    def listen(self, topics: Sequence[str]) -> Listener | None:
        """Wake-ups for puts to the topics, or None where readers have to poll."""
        return None
