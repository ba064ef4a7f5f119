"""Who has a message, and its end as a result. Each change is a compare-and-set on its row."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from distrib.registry.messages.keys import LAST_TIME
from distrib.registry.sql.base import CLOCK_STEP, BaseSqlStore, new_version
from distrib.registry.sql.connections.failures import DuplicateKeyError
from distrib.registry.sql.connections.link import Link, Params, Reply, Step
from distrib.registry.store import FOREVER, Draft, Message

#: Messages, each with the result that replaces it.
Answers = Sequence[tuple[Message, Draft]]


class Fence(NamedTuple):
    """Lets a write through only while the message at this topic and key has this owner."""

    fence_topic: str
    fence_key: str
    fence_owner: str


class ClaimingStore(BaseSqlStore):
    def claim(
        self,
        message: Message,
        owner: str,
        hide_until: int,
        deadline: int = FOREVER,
        fence: Fence | None = None,
    ) -> Message | None:
        claimed = _claimed(message, owner, hide_until)
        return next(iter(self._change([(message, claimed)], owner, deadline, fence)), None)

    def release(self, message: Message, ready_at: int, hint: bytes = b"") -> bool:
        if released := self.hand_over([message], message.owner, None, ready_at):
            self.wake([message.topic], hint)
        return bool(released)

    def hand_over(
        self,
        messages: Sequence[Message],
        holder: str | None,
        owner: str | None,
        ready_at: int,
        fence: Fence | None = None,
    ) -> list[Message]:
        """Gives `owner` those that are unchanged or are `holder`'s, and returns them."""
        changes = [
            (it, replace(it, owner=owner, ready_at=ready_at, version=new_version()))
            for it in messages
        ]
        return self._change(changes, holder, FOREVER, fence)

    def _change(
        self,
        changes: Sequence[tuple[Message, Message]],
        holder: str | None,
        deadline: int,
        fence: Fence | None,
    ) -> list[Message]:
        """Takes each message as it was read and as it shall be. Returns those that it changed."""
        guard = _guard(fence)
        rows = [self._at(old, holder) | self._state(new, deadline) | guard for old, new in changes]
        replies = self._each("claim", (fence is not None,), rows)
        return [new for (_, new), reply in zip(changes, replies, strict=True) if reply.changed]

    def _state(self, message: Message, deadline: int) -> Params:
        return {
            "new_owner": message.owner,
            "new_version": message.version,
            "new_attempts": message.attempts,
            "new_ready_at": message.ready_at,
            # The server caps the time for which it is hidden, in case its clock has been set back
            # since we read it. The slack leaves `ready_at` exact otherwise.
            "longest": min(max(message.ready_at - self.assumed_now(), 0), LAST_TIME) + CLOCK_STEP,
            "deadline": deadline,
        }

    def change_versions(self, messages: Sequence[Message]) -> None:
        """Of those that are unchanged, or still have the same owner."""
        rows = [self._at(it, it.owner) | {"new_version": new_version()} for it in messages]
        self._each("lock", (), rows, durable=False)

    def mark_kill(self, messages: Sequence[Message]) -> None:
        self._each("mark_kill", (), [self._at(it, None) for it in messages])

    def settle(
        self, answers: Answers, fence: Fence | None = None, durable: bool = True
    ) -> list[bool]:
        """Replace each unchanged message with its result. An existing result is kept."""
        rows = self._settling(answers, fence)
        try:
            replies = self._each("settle", (fence is not None,), rows, durable)
        except DuplicateKeyError:
            if len(answers) == 1:
                return [bool(self.remove([answers[0][0]]))]
            return [self.settle([answer], fence, durable)[0] for answer in answers]
        return [bool(reply.changed) for reply in replies]

    def settle_and_claim(
        self, answers: Answers, message: Message, hide_until: int, deadline: int, fence: Fence
    ) -> tuple[list[bool], Message | None]:
        """Both in one commit. The claim is for the fence's owner, and only it is fenced."""
        owner = fence.fence_owner
        claimed = _claimed(message, owner, hide_until)
        claiming = self._at(message, owner) | self._state(claimed, deadline) | _guard(fence)

        def run(link: Link) -> list[Reply]:
            settle = link.statement("settle", False)
            steps = [Step(settle, row) for row in self._settling(answers, None)]
            return link.run([*steps, Step(link.statement("claim", True), claiming)])

        try:
            *settled, is_ours = (bool(it.changed) for it in self.database.use(run))
        except DuplicateKeyError:
            return self.settle(answers), self.claim(message, owner, hide_until, deadline, fence)
        return settled, claimed if is_ours else None

    def _settling(self, answers: Answers, fence: Fence | None) -> list[Params]:
        guard = _guard(fence)
        return [
            {
                **self._at(message, message.owner),
                **guard,
                "new_topic": result.topics[0],
                "new_key": result.key,
                "new_body": result.body,
                "new_expiry": result.expires_at,
            }
            for message, result in answers
        ]


def _claimed(message: Message, owner: str, hide_until: int) -> Message:
    attempts = max(message.attempts + (message.owner != owner), 1)
    return replace(
        message, owner=owner, ready_at=hide_until, attempts=attempts, version=new_version()
    )


def _guard(fence: Fence | None) -> Params:
    return fence._asdict() if fence else {}
