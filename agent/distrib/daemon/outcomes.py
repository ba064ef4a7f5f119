"""Keeps how this node's newest run of each handler has ended, and what a rollback would run."""

from itertools import islice
from typing import Any

import msgspec

from distrib.daemon.loop.part import Part
from distrib.daemon.node.journal import Release, Undo
from distrib.daemon.node.readiness import FOR_GOOD
from distrib.daemon.pipeline.delivery import Runnable
from distrib.daemon.pipeline.lanes import Execution
from distrib.daemon.pipeline.pipeline import Pipeline
from distrib.fleet.model.instances import LastRun
from distrib.fleet.model.releases import digest_of
from distrib.fleet.model.results import Result

#: They go into the registration, which must stay small.
_MOST_HANDLERS, _ARGUMENT_BYTES = 256, 500


class Outcomes(Part):
    def __init__(self, pipeline: Pipeline) -> None:
        self._me, self._journal = pipeline.me, pipeline.journal
        self._state = state = pipeline.journal.state
        #: By handler, the status and the arguments of the run before the newest.
        self._before: dict[str, tuple[str, str]] = {}
        state.last = {name: it.after_a_crash() for name, it in state.last.items()}
        pipeline.lanes.on_start.append(self._note_start)
        pipeline.lanes.on_end.append(self._note_end)

    def on_config(self) -> None:
        for name in self._state.last.keys() - self._me.config.handlers.keys():
            self._forget(name)

    def _forget(self, name: str) -> None:
        state = self._state
        for by_handler in state.last, state.good, state.kept, state.undo:
            by_handler.pop(name, None)
        self._me.problems.set(f"last {name}", None)

    def _decides_readiness(self, name: str) -> bool:
        """Whether the node should serve only while its newest run of this handler is ok."""
        handler, last = self._me.config.handlers.get(name), self._state.last[name]
        if not handler or handler.takes_purges:
            return False
        return bool(handler.block_traffic or last.release or name in self._me.retained)

    def _note_start(self, execution: Execution) -> None:
        runnable, state = execution.runnables[-1], self._state
        name, command = runnable.handler.name, runnable.delivery.command
        if name not in self._me.config.handlers:  # an alert
            return
        release = _release_of(runnable, execution.started)
        if before := state.last.pop(name, None):
            self._before[name] = before.status, before.digest
        shown, digest = _shown(release.args), digest_of(release.args)
        state.last[name] = LastRun(
            runnable.delivery.id,
            "running",
            execution.started,
            shown,
            digest,
            release.due,
            release.id,
        )
        if len(state.last) > _MOST_HANDLERS:
            self._forget(min(state.last, key=self._decides_readiness))
        state.undo.pop(name, None)
        good, retained = state.good.get(name), self._me.releases.get(name)
        if good and retained and good.id == retained.id:
            state.kept[name] = good
        if command and command.rollback and runnable.is_signed:
            state.undo[name] = Undo(command.id, command.expires, self._previous(name))
        if not self._decides_readiness(name):
            if not (runnable.handler.repeatable or runnable.delivery.queue):
                self._journal.save(flush=False)
        elif not self._journal.save():  # after a crash, nothing would show a half-done release
            execution.invocation.refusal = f"not started: {self._journal.problem}"
            del state.last[name]
            state.last |= {name: before} if before else {}

    def _previous(self, name: str) -> Release | None:
        """Its newest ok run, unless that was of a rollout which never finished."""
        good, retained = self._state.good.get(name), self._me.releases.get(name)
        kept = self._state.kept.get(name)
        if good and retained and kept and kept.id == retained.id:
            return kept if good.id and good.due > retained.due else good
        return good or retained

    def _note_end(self, execution: Execution, result: Result) -> None:
        runnable, state = execution.runnables[-1], self._state
        name = runnable.handler.name
        # Another may have begun since: a queue can run one handler several times at once.
        if not ((last := state.last.get(name)) and last.id == runnable.delivery.id):
            return
        state.last[name] = last.ended(result.status, result.error, result.output)
        decides = self._decides_readiness(name)
        if result.status == "ok" and (decides or name in state.good):
            state.good[name] = _release_of(runnable, execution.started)
            if runnable.undo:
                self._journal.note_applied(name, 0, last.due)
        # A stream of tasks must not become a stream of heartbeats.
        is_news = self._before.get(name) != (result.status, last.digest)
        if decides or (is_news and not (runnable.delivery.queue or runnable.is_join)):
            self._me.heartbeat_due = True
        if decides or not (
            runnable.delivery.queue or (runnable.handler.repeatable and not is_news)
        ):
            self._journal.save(flush=decides)

    def before_heartbeat(self) -> None:
        for name in self._state.last:
            self._me.problems.set(f"last {name}", self._failure(name))

    def _failure(self, name: str) -> str | None:
        """None also while the node is catching up on the handler: `RetainedSource` reports that."""
        last, wanted = self._state.last[name], self._me.releases.get(name)
        if last.status in ("ok", "running") or not self._decides_readiness(name):
            return None
        if wanted and self._journal.applied(name)[1] < wanted.due:
            return None
        return f"{last.id} ended {last.status}: {last.error}. Send {name} again. {FOR_GOOD}"

    def waiting_for(self) -> list[str]:
        waiting = []
        for name, last in self._state.last.items():
            if last.status == "running" and self._decides_readiness(name):
                waiting.append(f"{name} is running")
            elif last.status != "ok" and (failure := self._failure(name)):
                waiting.append(f"last {name}: {failure}")
        return waiting


def _release_of(runnable: Runnable, started: int) -> Release:
    command = runnable.delivery.command
    if runnable.release or not command:
        return runnable.release or Release("", started, {})
    return Release(command.first_id if command.retain else "", command.due, command.args)


def _shown(args: dict[str, Any]) -> dict[str, Any]:
    if not args or len(msgspec.json.encode(args)) <= _ARGUMENT_BYTES:
        return args
    return {name[:40]: f"{value!s:.60}…" for name, value in islice(args.items(), 4)}
