"""A command's output by node, while it runs and afterwards."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct

from distrib.common.text import did_you_mean
from distrib.errors import NotFoundError, RegisterError
from distrib.fleet.model.instances import moment
from distrib.fleet.model.records import Record
from distrib.fleet.model.reports import Report
from distrib.fleet.model.results import Result, Status
from distrib.fleet.store import FleetStore
from distrib.fleet.store.outputs import Tail

#: So many running nodes are followed at once. The others' output comes with their results.
MOST_FOLLOWED = 100
GAP = "[…]"
_LONGEST_LINE = 4096


class Log(Struct):
    instance: str
    status: Status
    started: datetime | None
    #: While it runs, the newest 32 KB.
    output: str
    #: How many bytes came before `output`.
    offset: int = 0


class Line(NamedTuple):
    instance: str
    text: str


def results_of(report: Report, node: str | None) -> list[Result]:
    if node and node not in report.results:
        if not report.queue:
            hint = did_you_mean(node, report.results)
            raise NotFoundError(f"{node!r:.130} is no target of {report.id}{hint}")
        if not any(it.pending for it in report.results.values()):
            names = ", ".join(report.results)
            raise NotFoundError(f"the task {report.id} was answered by {names}, not {node!r:.130}")
    return [it for it in report.results.values() if node in (None, it.instance)]


def _ask(store: FleetStore, record: Record, results: list[Result]) -> list[str]:
    """Returns the nodes that it follows."""
    running = [it.instance for it in results if it.status == "running"][:MOST_FOLLOWED]
    if running:
        with suppress(RegisterError):  # a login that may only read gets the output with the result
            store.outputs.ask(record, record.addressees if record.command.is_task else running)
    return running


def read_logs(store: FleetStore, record: Record, results: list[Result]) -> list[Log]:
    """As they are now. A running node's comes from its next read on, and stays fresh for 5 s."""
    tails = store.outputs.find(record.command.id, _ask(store, record, results))
    logs = [Log(it.instance, it.status, it.started, it.output) for it in results]
    for log in logs:
        if tail := tails.get(log.instance):
            log.output, log.offset = tail.data.decode(errors="replace"), tail.start
    return logs


class _Stream:
    """What has been shown of one run."""

    def __init__(self, started: int = 0) -> None:
        self.started, self.seen, self.is_complete = started, 0, False
        self.version: int | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.unfinished = ""

    def add(self, start: int, data: bytes, is_last: bool) -> list[str]:
        text = f"\n{GAP}\n" if start > self.seen else ""
        text += self._decoder.decode(data[max(self.seen - start, 0) :], is_last)
        self.seen, self.is_complete = max(self.seen, start + len(data)), is_last
        *lines, self.unfinished = (self.unfinished + text).split("\n")
        if self.unfinished and (is_last or len(self.unfinished) > _LONGEST_LINE):
            lines, self.unfinished = [*lines, self.unfinished], ""
        return lines[1:] if lines[:2] == ["", GAP] else lines


class LogReader:
    """Gives each line once. Call `read` with each new report, at least every two seconds."""

    def __init__(self, store: FleetStore, record: Record, node: str | None = None) -> None:
        self._store, self._record, self._node = store, record, node
        self._streams: dict[str, _Stream] = {}
        self._ended: set[str] = set()

    def read(self, report: Report) -> Iterator[Line]:
        results = results_of(report, self._node)
        for name in _ask(self._store, self._record, results):
            self._streams.setdefault(name, _Stream())
        outputs, command_id = self._store.outputs, self._record.command.id
        versions = outputs.versions(command_id, list(self._streams))
        changed = [it for it in versions if versions[it] != self._streams[it].version]
        for name, tail in outputs.find(command_id, changed).items():
            yield from self._add(name, tail)
            self._streams[name].version = versions[name]
        for result in results:
            if not result.pending and result.instance not in self._ended:
                self._ended.add(result.instance)
                yield from (Line(result.instance, it) for it in self._finish(result))

    def rest(self) -> Iterator[Line]:
        """For a reader that stops early: the lines that running nodes have not ended yet."""
        for name, stream in self._streams.items():
            if text := stream.unfinished:
                stream.unfinished = ""
                yield Line(name, text)

    def _add(self, name: str, tail: Tail) -> Iterator[Line]:
        if self._streams[name].started != tail.started:  # another attempt
            self._streams[name] = _Stream(tail.started)
        for text in self._streams[name].add(tail.start, tail.data, tail.is_last):
            yield Line(name, text)

    def _finish(self, result: Result) -> list[str]:
        """What its result holds beyond that."""
        stream, output = self._streams.pop(result.instance, None) or _Stream(), result.output
        if result.started and stream.started and moment(stream.started) != result.started:
            stream = _Stream()
        if stream.is_complete:
            return []
        if result.truncated and stream.seen:  # where its end lies in the whole is not known
            return stream.add(stream.seen + 1, output.rpartition(f"\n{GAP}\n")[2].encode(), True)
        return stream.add(0, output.encode(), True)
