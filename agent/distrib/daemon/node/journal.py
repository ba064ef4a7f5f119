"""What this node has run, kept on its own disk: one JSON line per change, compacted as it grows."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from distrib.daemon.node.dropped import DroppedTasks
from distrib.errors import ConfigError
from distrib.fleet.model.instances import LastRun, ScheduledRun
from distrib.fleet.model.results import Result

FORMAT = 1
RUNS_PER_HANDLER = 5000
_SLACK_BYTES = 256 * 1024


class JournalEntry(Struct, tag="run", omit_defaults=True, gc=False):
    handler: str
    id: str
    #: When a signed or retained command became due. 0 for others, whose times can be forged.
    due: int = 0
    #: None while it runs.
    result: Result | None = None
    #: Whether it may run again if it has no result.
    repeatable: bool = False
    #: For a retry of a retained command: it counts as an attempt at that one, which was due then.
    first_due: int = 0


class Rerun(Struct, eq=False):
    """A handler to run again once `tasks`, and the commands up to the id `after`, have ended."""

    handler: str
    args: dict[str, Any]
    after: str
    tasks: list[str] = []


class Release(Struct):
    """Enough to run a command again. `id` is empty unless it was sent to be retained."""

    id: str
    due: int
    args: dict[str, Any]


class Undo(Struct):
    """The permission, from a signed command, to roll it back once before it expires."""

    id: str
    expires: int
    to: Release | None


class NodeState(Struct, tag="memory"):
    v: int = FORMAT
    #: When this journal was started, by the register's clock.
    born: int = 0
    #: By handler, the newest `due` among the runs that have been dropped to bound the journal.
    forgotten: dict[str, int] = {}
    #: By handler, the newest `due` that was attempted, and the newest that succeeded.
    applied: dict[str, tuple[int, int]] = {}
    #: The handlers that must run because the node has joined, or has missed a command.
    owed: list[str] = []
    reruns: list[Rerun] = []
    machine: str = ""
    #: The last agent's boot and incarnation, whether it stopped cleanly, and its id as a clone.
    boot: str = ""
    incarnation: str = ""
    stopped: bool = False
    alias: str | None = None
    #: The version of its registration when it stopped, and the incarnations before it. A register
    #: that shows an older version, or one of those, has gone back in time.
    version: int = 0
    replaced: list[str] = []
    #: By handler: its newest run, its newest that was ok, and how the newest may be rolled back.
    last: dict[str, LastRun] = {}
    good: dict[str, Release] = {}
    undo: dict[str, Undo] = {}
    #: By handler, its newest run that was ok and whose command was the retained one.
    kept: dict[str, Release] = {}
    #: By the key of each entry of the schedule.
    scheduled: dict[str, ScheduledRun] = {}


_Line = JournalEntry | NodeState | DroppedTasks
_decoder: msgspec.json.Decoder[_Line] = msgspec.json.Decoder(_Line)


class Journal:
    def __init__(self, folder: Path, machine: str) -> None:
        self.path = folder / "journal"
        self.state = NodeState()
        self._runs: dict[str, dict[str, JournalEntry]] = {}
        self._dropped: dict[str, DroppedTasks] = {}
        self._fd: int | None = None
        self._room = 0
        #: Why the last write failed, if it did.
        self.problem: str | None = None
        self._load()
        if self.state.machine != machine:  # it was copied with a disk image
            self.state, self._runs, self._dropped = NodeState(machine=machine), {}, {}

    def _load(self) -> None:
        try:
            lines = self.path.read_bytes().splitlines()
        except FileNotFoundError:
            return
        except OSError as error:
            raise ConfigError(f"cannot read {self.path}: {error.strerror}") from None
        for line in lines:
            with suppress(msgspec.DecodeError, UnicodeError):  # torn by a crash or a full disk
                entry = _decoder.decode(line)
                if isinstance(entry, JournalEntry):
                    self._remember(entry)
                elif isinstance(entry, DroppedTasks):
                    self._dropped[entry.handler] = entry
                else:
                    self.state = entry
        if self.state.v > FORMAT:
            raise ConfigError(f"{self.path} is from a newer distrib: upgrade this one")

    def find(self, handler: str, command_id: str) -> JournalEntry | None:
        return self._runs.get(handler, {}).get(command_id)

    def may_have_dropped(self, handler: str, command_id: str, due: int) -> bool:
        """Whether it may have run here, although `find` does not know it."""
        if due > self.state.forgotten.get(handler, 0):
            return False
        return handler not in self._dropped or self._dropped[handler].may_hold(command_id, due)

    def applied(self, handler: str) -> tuple[int, int]:
        return self.state.applied.get(handler, (0, 0))

    def note_applied(self, handler: str, attempted: int, succeeded: int) -> None:
        before = self.applied(handler)
        self.state.applied[handler] = max(before[0], attempted), max(before[1], succeeded)

    def owe(self, handlers: Iterable[str]) -> None:
        self.state.owed = sorted({*self.state.owed, *handlers})
        self.save()

    def runs(self) -> Iterator[JournalEntry]:
        return (run for runs in self._runs.values() for run in runs.values())

    def tasks(self) -> dict[str, list[str]]:
        """The ids of the tasks that have run, by queue."""
        found: dict[str, list[str]] = {}
        for name, runs in self._runs.items():
            if queue := name.partition(" ")[2]:
                found.setdefault(queue, []).extend(runs)
        return found

    def broadcast_results(self) -> dict[str, Result]:
        """By id, the results of the commands other than tasks that have run."""
        runs = (it for it in self.runs() if " " not in it.handler)
        return {it.id: it.result for it in runs if it.result and it.result.started}

    def record_durably(self, run: JournalEntry) -> bool:
        """False unless it is safely on the disk."""
        try:
            self._append(run, flush=True)
        except OSError:
            return False
        self._remember(run)
        return True

    def record(self, run: JournalEntry) -> None:
        """Not flushed. If it is lost, the run is reported as interrupted, or is repeated."""
        self._remember(run)
        with suppress(OSError):
            self._append(run, flush=False)

    def trim(self, run: JournalEntry) -> None:
        """Drops the output once the register has it. The status is enough for a redelivery."""
        if result := run.result:
            truncated = result.truncated or bool(result.output)
            error = result.error and result.error[:200]
            run.result = replace(result, output="", truncated=truncated, error=error)

    def save(self, flush: bool = True) -> bool:
        """Store `state`, if the disk allows."""
        with suppress(OSError):
            self._append(self.state, flush)
        return self.problem is None

    def flush(self) -> None:
        if self._fd is not None:
            with suppress(OSError):
                os.fsync(self._fd)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _remember(self, run: JournalEntry) -> None:
        runs = self._runs.setdefault(run.handler, {})
        runs[run.id] = run
        if run.due:
            succeeded = run.result and run.result.status == "ok"
            due = run.first_due or run.due
            self.note_applied(run.handler, due, due if succeeded else 0)
        if len(runs) > RUNS_PER_HANDLER:
            self._drop(runs.pop(next(iter(runs))))

    def _drop(self, run: JournalEntry) -> None:
        handler, before = run.handler, self.state.forgotten.get(run.handler, 0)
        self.state.forgotten[handler] = max(before, run.due)
        # Only tasks that are not repeatable are checked one by one. For all else, age decides.
        if run.repeatable or " " not in handler:
            self._dropped.pop(handler, None)
        elif run.due:
            if handler not in self._dropped:
                self._dropped[handler] = DroppedTasks(handler, before)
            self._dropped[handler].add(run.id, run.due)

    def _append(self, entry: JournalEntry | NodeState, flush: bool) -> None:
        try:
            # A journal that has been deleted under us would accept writes and keep nothing.
            if self._fd is None or self._room < 0 or not os.fstat(self._fd).st_nlink:
                self._compact()
            assert self._fd is not None
            line = msgspec.json.encode(entry) + b"\n"
            self._room -= len(line)
            if os.write(self._fd, line) < len(line):
                raise OSError(0, "No space left on device")
            if flush:
                os.fsync(self._fd)
        except OSError as error:
            self.close()
            self.problem = f"cannot write to {self.path}: {error.strerror}"
            raise
        self.problem = None

    def _compact(self) -> None:
        self.close()
        content = msgspec.json.Encoder().encode_lines(
            [self.state, *self._dropped.values(), *self.runs()]
        )
        folder, draft = self.path.parent, self.path.with_suffix(".new")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            draft.unlink(missing_ok=True)  # it would hold on to the disk's last free space
            raise
        draft.replace(self.path)
        folder_fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(folder_fd)
        finally:
            os.close(folder_fd)
        self._fd = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        self._room = len(content) // 2 + _SLACK_BYTES
