"""Stored results. `MessageStore.settle` is what stores them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from distrib.common import limits
from distrib.fleet.model.records import Record
from distrib.fleet.model.results import Result
from distrib.fleet.store import topics
from distrib.fleet.store.section import Section, decode
from distrib.registry.messages.bodies import UNREADABLE
from distrib.registry.sql.store import SMALL_BYTES
from distrib.registry.store import FOREVER, Draft, Message

#: No output can hold this, since JSON escapes the quotes in a string.
_OK = b'"status":"ok"'
_WITHDRAWN = ("cancelled", "skipped", "expired")
_SUMMARISED = 100


class _LoggedResult(Result):
    #: The digest of the entry that it answers. Another one shows that the wake-up was forged.
    entry: str = ""


_decoder = msgspec.json.Decoder(Result)


class Tally(NamedTuple):
    answered: int = 0
    ok: int = 0
    #: When the last result was stored.
    last_at: int = 0


def result_draft(command_id: str, result: Result, keep_until: int) -> Draft:
    body = msgspec.json.encode(result)
    return Draft([topics.results(command_id)], result.instance, body, expires_at=keep_until)


def answer_draft(record: Record, result: Result) -> Draft:
    """For a purge that the node has from the log."""
    assert record.entry
    answer = _LoggedResult(**asdict(result), entry=record.entry.digest)
    return result_draft(record.command.id, answer, record.command.keep_until)


class ResultStore(Section):
    def of_entry(self, record: Record) -> dict[str, Result]:
        """All that answer a logged purge."""
        assert record.entry
        own = "", record.entry.digest
        rows = self._sql.scan_gently(topics.results(record.command.id))
        return {it.key: _decode(it) for it in rows if _entry_of(it) in own}

    def all(self, command_id: str) -> dict[str, Result]:
        return {it.key: _decode(it) for it in self._sql.scan_gently(topics.results(command_id))}

    def never_started(self, command_id: str) -> dict[str, Result]:
        rows = self._sql.scan_unmarked(topics.results(command_id), _OK, b'"started":null')
        return {it.key: _decode(it) for it in rows}

    def newest_of(self, name: str, before: str | None, limit: int) -> list[str]:
        """The ids of the commands that a node has answered, newest first."""
        found = self._sql.topics_with_key(topics.RESULTS, name, before, limit)
        return list(map(topics.last_part, found))

    def find(self, command_id: str, names: Sequence[str]) -> dict[str, Result]:
        found = self._sql.get_all([topics.results(command_id)], names, limits.BODY_BYTES)
        return {it.key: _decode(it) for it in found}

    def count(self, command_id: str) -> int:
        return self._sql.count(topics.results(command_id))

    def tallies(self, command_ids: Sequence[str]) -> dict[str, Tally]:
        """By command id, for those that have a result. No output is transferred."""
        counts = self._sql.count_starting([topics.results(it) for it in command_ids], _OK)
        return {topics.last_part(topic): Tally(*numbers) for topic, numbers in counts.items()}

    def answered_by(self, name: str, command_ids: Sequence[str]) -> set[str]:
        found = self._sql.get_all([topics.results(it) for it in command_ids], [name], most_bytes=0)
        return {topics.last_part(it.topic) for it in found}

    def having_any(self, command_ids: Sequence[str]) -> set[str]:
        """The commands that have a result."""
        in_use = self._sql.topics_in_use([topics.results(it) for it in command_ids])
        return set(map(topics.last_part, in_use))

    def answered(self, command_id: str) -> set[str]:
        return {it.key for it in self._sql.scan(topics.results(command_id), most_bytes=0)}

    def has(self, command_id: str, name: str) -> bool:
        return self._sql.get(topics.results(command_id), name, most_bytes=0) is not None

    def succeeded(self, command_id: str, limit: int = FOREVER) -> list[str]:
        """The nodes whose result is ok. No output is transferred."""
        return self._sql.keys_containing(topics.results(command_id), _OK, limit=limit)

    def correct(self, command_id: str, result: Result) -> None:
        """Replaces a result which says that the command never started, when it did."""
        stored = self._sql.get(topics.results(command_id), result.instance)
        if stored and (found := _decode(stored)).status in _WITHDRAWN and not found.started:
            self._replace(stored, result_draft(command_id, result, stored.expires_at))

    def restore(self, name: str, results: Mapping[str, Result]) -> None:
        """Stores a node's results again, by command id, where the register has lost them."""
        records = self._sql.get_all([topics.BROADCASTS], list(results), most_bytes=0)
        places = [topics.results(it.key) for it in records]
        stored = {it.topic: it for it in self._sql.get_all(places, [name], SMALL_BYTES)}
        for record, place in zip(records, places, strict=True):
            result = replace(results[record.key], instance=name)
            draft = result_draft(record.key, result, record.expires_at)
            if not (found := stored.get(place)):
                self._sql.put_new([draft])
            elif found.body is not None and not _decode(found).started:
                self._replace(found, draft)

    def _replace(self, stored: Message, draft: Draft) -> None:
        summary = Message(topics.SUMMARIES, topics.last_part(stored.topic), None)
        self._sql.put_if_unchanged(stored, [draft], removed=[summary])

    def summarise(self, command_id: str, statuses: Mapping[str, int]) -> None:
        """Spares the history from reading the results of a large fleet."""
        if sum(statuses.values()) >= _SUMMARISED:
            for record in self._sql.get_all([topics.BROADCASTS, topics.PURGES], [command_id], 0):
                body = msgspec.json.encode(statuses)
                self._sql.put_new(
                    [Draft([topics.SUMMARIES], command_id, body, 0, record.expires_at)]
                )

    def summary(self, command_id: str) -> dict[str, int] | None:
        return decode(self._sql.get(topics.SUMMARIES, command_id), dict[str, int])

    def newest_excess(self) -> str:
        """The id up to which commands must go to keep the results within their limit, or ""."""
        return topics.last_part(self._sql.topic_from_end(topics.RESULTS, limits.RESULTS) or "")


def _entry_of(message: Message) -> str:
    return found.entry if (found := decode(message, _LoggedResult)) else ""


def _decode(message: Message) -> Result:
    try:
        result = _decoder.decode(message.body or b"")
    except UNREADABLE as error:
        return Result(message.key, "interrupted", error=f"its result is unreadable: {error!s:.200}")
    result.instance = message.key
    return result
