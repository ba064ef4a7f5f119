"""The commands that wait in inboxes and work queues, from their first read to their result."""

from collections.abc import Iterable, Sequence

from distrib.errors import UsageError
from distrib.fleet.model import commands
from distrib.fleet.model.commands import Envelope, Opened
from distrib.fleet.model.records import Record
from distrib.fleet.model.results import Result, Status
from distrib.fleet.store import topics
from distrib.fleet.store.instances import fence
from distrib.fleet.store.results import ResultStore, result_draft
from distrib.fleet.store.section import Section
from distrib.registry.sql.base import LAST
from distrib.registry.sql.store import Waiting, checksum_term
from distrib.registry.store import FOREVER, Draft, Message

__all__ = ["MessageStore", "Waiting", "checksum_term"]

#: An agent's id and its incarnation. A write that names one fails once it has lost that id.
Holder = tuple[str, str]
#: Messages, each with its result and the time until which that is kept.
Answers = Iterable[tuple[Message, Result, int]]


class MessageStore(Section):
    """A message comes without its body if that is large, or if `bodies` is false."""

    def inbox(self, name: str, limit: int = FOREVER, bodies: bool = True) -> list[Message]:
        return self._sql.scan(topics.inbox(name), limit=limit, most_bytes=_size(bodies))

    def in_inbox(self, name: str, ids: Sequence[str], bodies: bool = True) -> list[Message]:
        return self._sql.get_all([topics.inbox(name)], ids, _size(bodies))

    def written_since(self, name: str, since: int) -> list[Message]:
        return self._sql.scan_touched(topics.inbox(name), since)

    def inbox_checksum(self, name: str, before: int) -> int:
        """The sum of `checksum_term` over the messages that were last written before then."""
        return self._sql.checksum(topics.inbox(name), before)

    def inbox_owners(self, after: str, limit: int) -> list[str]:
        """Whose inbox each of the next messages is in, from the node after `after` on."""
        start = after and topics.inbox(after)
        return [
            topics.last_part(it) for it in self._sql.topics_below(topics.COMMANDS, start, limit)
        ]

    def announced(self, name: str, command_id: str) -> Message:
        """Stands for an inbox message that a wake-up has told of, and that was not read."""
        return Message(topics.inbox(name), command_id, None)

    def ready_tasks(self, queue: str, after: str, limit: int) -> list[Message]:
        return self._sql.ready(topics.queue(queue), after, limit, commands.INLINE_BYTES)

    def tasks(self, queue: str, after: str, limit: int) -> list[Message]:
        """Also those that are delayed or claimed."""
        return self._sql.scan(topics.queue(queue), after=after, limit=limit, most_bytes=256)

    def in_queue(self, queue: str, ids: Sequence[str]) -> list[Message]:
        return self._sql.get_all([topics.queue(queue)], ids, most_bytes=0)

    def next_task_at(self, queue: str, since: int) -> int | None:
        """When the next delay or lease ends."""
        return self._sql.next_ready(topics.queue(queue), since)

    def of(self, record: Record, addressees: Sequence[str]) -> dict[str, Message]:
        """The command's messages that are not settled, without bodies."""
        queue = record.command.queue
        by_topic = {topics.queue(queue) if queue else topics.inbox(it): it for it in addressees}
        found = self._sql.get_all(list(by_topic), [record.command.id], most_bytes=0)
        return {by_topic[message.topic]: message for message in found}

    def counts(self, tasks: bool) -> dict[str, int]:
        """By queue, or by node: how many messages it has."""
        counts = self._sql.count_below(_parent(tasks))
        return {topics.last_part(topic): count for topic, count in counts.items()}

    def waiting(self, tasks: bool, before: str = LAST) -> dict[str, Waiting]:
        """By queue, or by node: the messages that are due and unclaimed, up to an id."""
        found = self._sql.waiting_below(_parent(tasks), before)
        return {topics.last_part(topic): waiting for topic, waiting in found.items()}

    def claimed(self, tasks: bool) -> list[tuple[str, Message]]:
        """Each claimed message, with its queue or its node."""
        found = self._sql.claimed_below(_parent(tasks), commands.INLINE_BYTES)
        return [(topics.last_part(it.topic), it) for it in found]

    def reread(self, message: Message) -> Message | None:
        found = self._sql.get(message.topic, message.key, most_bytes=0)
        if found:
            found.body = message.body
        return found

    def open(self, message: Message) -> Opened:
        """Raises UsageError if it is no command. Nothing is verified."""
        body = message.body
        if body is None and (whole := self._sql.get(message.topic, message.key)):
            body = whole.body
        content = commands.unseal(body)
        if isinstance(content, str):
            return Opened(content[:200])
        if content.is_reference:
            payload = self._sql.get(topics.PAYLOADS, message.key, commands.ENVELOPE_BYTES)
            if not (payload and isinstance(content := commands.unseal(payload.body), Envelope)):
                raise UsageError("the message is not a command, and refers to none")
        command = commands.read_command(content)
        name = (
            command.handler.removesuffix(commands.ROLLBACK) if command.undoes else command.handler
        )
        return Opened(name[:200], command, content)

    def claim(
        self, message: Message, holder: Holder, hide_until: int, deadline: int, fenced: bool = True
    ) -> Message | None:
        """None if it has changed, or if it is past `deadline`. Its holder may claim it again."""
        guard = fence(*holder) if fenced else None
        return self._sql.claim(message, holder[1], hide_until, deadline, guard)

    def reserve(
        self, tasks: Sequence[Message], holder: Holder, hide_until: int, claims: bool
    ) -> dict[str, Message]:
        """Hides the unchanged ones, and returns them by id. It counts no attempt."""
        owner = holder[1] if claims else None
        won = self._sql.hand_over(tasks, None, owner, hide_until, fence(*holder))
        return {it.key: it for it in won}

    def give_back(self, tasks: Sequence[Message], incarnation: str) -> None:
        if returned := self._sql.hand_over(tasks, incarnation, None, self._sql.now()):
            self._sql.wake([it.topic for it in returned], commands.TASK_HINT)

    def reread_all(self, messages: Sequence[Message]) -> dict[str, Message]:
        """By id, and without bodies."""
        places, ids = list({it.topic for it in messages}), [it.key for it in messages]
        return {it.key: it for it in self._sql.get_all(places, ids, most_bytes=0)}

    def release(self, task: Message, ready_at: int) -> bool:
        return self._sql.release(task, ready_at, commands.TASK_HINT)

    def remove(self, message: Message) -> bool:
        return bool(self._sql.remove([message]))

    def kill(self, messages: Sequence[Message]) -> None:
        """Tells the nodes that have claimed them to end their runs."""
        self._sql.mark_kill(messages)
        self._sql.wake([message.topic for message in messages], commands.KILL_HINT)

    def settle(
        self,
        answers: Answers,
        holder: Holder | None = None,
        durable: bool = True,
    ) -> list[bool]:
        """Replaces each unchanged message with its result."""
        return self._sql.settle(_drafts(answers), holder and fence(*holder), durable)

    def settle_and_claim(
        self, answers: Answers, task: Message, holder: Holder, hide_until: int, deadline: int
    ) -> tuple[list[bool], Message | None]:
        """In one commit. The answers are for messages that `holder` has claimed."""
        guard = fence(*holder)
        return self._sql.settle_and_claim(_drafts(answers), task, hide_until, deadline, guard)

    def withdraw(self, record: Record, status: Status, reason: str) -> list[Message]:
        """Settles the command wherever it is unclaimed. Returns the claimed messages."""
        command = record.command
        answered = ResultStore(self._sql).answered(command.id)
        addressees = [it for it in record.addressees if it not in answered]
        while True:
            messages = self.of(record, addressees)
            if all(
                self.settle(
                    (message, Result(name, status, error=reason), command.keep_until)
                    for name, message in messages.items()
                    if not message.owner
                )
            ):
                return [message for message in messages.values() if message.owner]
            addressees = list(messages)


def _drafts(answers: Answers) -> list[tuple[Message, Draft]]:
    return [(it, result_draft(it.key, result, until)) for it, result, until in answers]


def _size(bodies: bool) -> int:
    return commands.INLINE_BYTES if bodies else 0


def _parent(tasks: bool) -> str:
    return topics.QUEUES if tasks else topics.COMMANDS
