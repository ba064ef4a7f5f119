"""Moves a rollout on. Each move is a compare-and-set, so several processes may drive it at once."""

from collections.abc import Callable

from msgspec.structs import replace

from distrib.common.durations import micros
from distrib.common.text import natural_order
from distrib.errors import UsageError
from distrib.fleet.control import releases
from distrib.fleet.control.facts import gather_some
from distrib.fleet.control.outages import Doubt
from distrib.fleet.model.plans import Plan, Progress, go_on, judge_wave, with_stand_ins
from distrib.fleet.model.records import Record
from distrib.fleet.model.reports import result_of
from distrib.fleet.model.results import Result
from distrib.fleet.store import FleetStore
from distrib.registry.store import Message

_CHUNK = 256


class Rollout:
    def __init__(self, store: FleetStore, record: Record) -> None:
        if not record.plan:
            raise UsageError(
                f"{record.command.id} is no rollout: it went to all its targets at once"
            )
        self._store = store
        self._record = record
        #: The version of the progress row when the record was read. The record changes only
        #: together with that row, so it need not be read again while the version is the same.
        self._read_at: int | None = None
        self._final: dict[str, Result] = {}
        self._doubt = Doubt(store)
        self._rollback: Rollout | None = None

    @property
    def _plan(self) -> Plan:
        assert self._record.plan
        return self._record.plan

    def advance(self) -> Progress | None:
        """Moves the rollout, then its rollback, as far as they can go. None once both are over."""
        if not self._rollback and (progress := self._change(self._next)):
            return progress
        # An agent of 0.1.0 may have ended the rollout, and that version starts no rollback.
        command = self._record.command
        if command.rollback and not self._rollback and self._store.rollouts.stopped(command.id):
            self._roll_back()
        return self._rollback.advance() if self._rollback else None

    def pause(self) -> bool:
        """False if it was paused already, or if there is no further wave to hold back."""
        is_due = False

        def decide(progress: Progress) -> Progress:
            nonlocal is_due
            is_due = not progress.paused and progress.released < len(self._plan.ends)
            return replace(progress, paused=True) if is_due else progress

        return self._change(decide) is not None and is_due

    def resume_from(self, version: int) -> bool:
        """Lifts only the pause that this version of its progress holds, and never a later one.

        False if the progress has changed since. After True, `advance` releases the next wave.
        """
        if not (found := self._store.rollouts.get(self._record.command.id)):
            return False
        row, old = found
        new = replace(old, paused=False, resume_at=0)
        is_due = row.version == version and new != old and not old.ending
        return is_due and self._move(row, old, new, is_revised=False)

    def resume(self) -> Progress | None:
        # Judge a wave that has just ended first, or judging it would pause the rollout again.
        self.advance()
        return self._change(lambda it: replace(it, paused=False, resume_at=0)) and self.advance()

    def cancel(self, reason: str) -> None:
        self._change(lambda it: replace(it, ending="cancelled", reason=reason))

    def _change(self, decide: Callable[[Progress], Progress]) -> Progress | None:
        """Stores the progress that `decide` returns, and tries again if another driver was faster.

        `decide` may also replace `self._record`, which is then stored with the progress.
        """
        while True:
            if not (found := self._store.rollouts.get(self._record.command.id)):
                return None
            row, old = found
            if row.version != self._read_at:
                stored = self._store.broadcasts.find(self._record.command.id)
                self._record = stored if stored and stored.plan else self._record
            if old.ending or not 0 < old.released <= len(self._plan.ends):
                if self._conclude(row, old):
                    return None
                continue
            record, self._read_at = self._record, None
            if (new := decide(old)) == old:
                self._read_at = row.version
                return new
            if self._move(row, old, new, self._record is not record) and not new.ending:
                return new

    def _next(self, progress: Progress) -> Progress:
        # No wave is judged before the command is due, as an absent node may be back by then.
        if self._store.now() < self._record.command.not_before:
            return progress
        if progress.judged < progress.released:
            results = self._wave_results(self._wave(progress.released - 1) + progress.absent)
            if results is None:
                return progress
            progress = self._judge(progress, results)
        now = self._store.now()
        if progress.resume_at > now + micros(self._plan.pause + 1):  # the clock was set back
            progress = replace(progress, resume_at=now + micros(self._plan.pause))
        return go_on(progress, now, self._record.command.expires)

    def _judge(self, progress: Progress, results: list[Result]) -> Progress:
        """Judges a wave. If the rollout goes on, adds waves for new nodes and stand-ins."""
        record = self._record
        # A node that rejects a rollback has not run the old command, so that is no failure of it.
        if record.command.undoes:
            results = [it for it in results if it.status != "rejected"]
        if record.command.retain and progress.released == len(self._plan.ends):
            live = [it.id for it in releases.newcomers(self._store, record) if it.state == "live"]
            if live:
                record = record.with_wave(sorted(live, key=natural_order)[: self._plan.wave_size])
        assert record.plan
        plan = with_stand_ins(record.plan, progress, results)
        if plan is not self._plan and not self._may_revise():
            record, plan = self._record, self._plan
        coming = plan.wave(record.targets, progress.released)
        is_live = bool(plan.pause or plan.manual) and self._any_live(coming)
        judged = judge_wave(plan, progress, results, is_live, self._store.now())
        if judged.ending == "finished" and record.command.rollback and not judged.successes:
            return replace(judged, ending="skipped", reason="it succeeded on no node")
        if not judged.ending and plan is not self._plan:
            self._record = replace(record, plan=plan)
        return judged

    def _may_revise(self) -> bool:
        """Whether the waves may be changed.

        Not if a sender or agent of 0.1.0 may drive this rollout too: it would keep the old waves.
        """
        fleet = self._store.instances.all()
        return bool(self._plan.batch) and not any(it.is_old for it in fleet if it.state == "live")

    def _wave(self, number: int) -> list[str]:
        return self._plan.wave(self._record.targets, number)

    def _any_live(self, targets: list[str]) -> bool:
        return any(
            instance.state == "live"
            for start in range(0, len(targets), _CHUNK)
            for instance in self._store.instances.find(targets[start : start + _CHUNK]).values()
        )

    def _wave_results(self, wave: list[str]) -> list[Result] | None:
        """The results of the wave's targets, or None while any target is still awaited."""
        results = {target: self._final[target] for target in wave if target in self._final}
        unknown = [target for target in wave if target not in results]
        for start in range(0, len(unknown), _CHUNK):
            chunk = unknown[start : start + _CHUNK]
            facts = gather_some(self._store, self._record, chunk)
            self._final |= {it: replace(r, output="") for it, r in facts.results.items()}
            results |= {target: result_of(target, facts) for target in chunk}
            if any(results[target].awaited for target in chunk):
                return None
        if self._doubt.holds([name for name, it in results.items() if it.pending]):
            return None
        self._final = {}
        return [results[target] for target in wave]

    def _move(self, row: Message, old: Progress, new: Progress, is_revised: bool) -> bool:
        release, results = [], []
        if new.released > old.released:
            wave = self._wave(old.released)
            # A target that has been forgotten would never answer, so its result is written here.
            gone = set(wave) - self._store.instances.find(wave).keys()
            release = [it for it in wave if it not in gone]
            gone -= self._store.results.find(self._record.command.id, list(gone)).keys()
            results = [
                Result(it, "expired", error="the node was forgotten", node="left") for it in gone
            ]
        elif new.ending in ("skipped", "cancelled"):
            rest = self._record.targets[self._plan.start_of(new.released) :]
            # After a rewind, a node of a later wave may have run it and stored its result again.
            answered = self._store.results.answered(self._record.command.id)
            results = [
                Result(it, new.ending, error=new.reason) for it in rest if it not in answered
            ]
        revision = self._store.broadcasts.revision(self._record) if is_revised else ()
        return self._store.rollouts.move(row, self._record.command, new, release, results, revision)

    def _conclude(self, row: Message, progress: Progress) -> bool:
        """Ends the rollout. False if its progress has changed, and the caller must read it again.

        The progress row is removed last, so that another driver repeats all this after a crash.
        """
        store, command = self._store, self._record.command
        if progress.ending in ("skipped", "cancelled"):
            store.messages.withdraw(self._record, progress.ending, progress.reason)
            if command.rollback:
                self._roll_back()
            # The stop is recorded apart from the results: a silent node may yet answer ok, and
            # the results alone would then show no failure.
            store.rollouts.mark_stopped(command, progress)
        elif progress.successes and command.retain and not self._retain(row, progress):
            return False
        store.rollouts.remove(command.id)
        return True

    def _retain(self, row: Message, progress: Progress) -> bool:
        """Retains the command, so that a node that registers from now on runs it.

        A node that registered just before may have found the previous release. Such nodes get one
        last wave, for which the report waits. False if that wave could not be stored.
        """
        store, command = self._store, self._record.command
        if not releases.retain(store, command):
            return True
        if not (names := [it.id for it in releases.newcomers(store, self._record)]):
            return True
        self._record, self._read_at = self._record.with_wave(names), None
        last = replace(progress, released=len(self._plan.ends), judged=len(self._plan.ends))
        revision = store.broadcasts.revision(self._record)
        return store.rollouts.move(row, command, last, names, (), revision)

    def _roll_back(self) -> None:
        undo = releases.roll_back(self._store, self._record)
        # Any writer to the database could have stored this record, so its shape is checked.
        if undo and undo.plan and not undo.command.rollback:
            self._rollback = Rollout(self._store, undo)


class Rollouts:
    """All of a register's rollouts, for the agent that drives them when their senders have gone."""

    def __init__(self, store: FleetStore) -> None:
        self._store = store
        self._known: dict[str, Rollout] = {}

    def advance(self) -> bool:
        """Returns whether any rollout may still move without being resumed."""
        known, self._known, moving = self._known, {}, False
        for command_id in self._store.rollouts.unfinished():
            if not (rollout := known.get(command_id)):
                if not ((record := self._store.broadcasts.find(command_id)) and record.plan):
                    self._store.rollouts.remove(command_id)
                    continue
                rollout = Rollout(self._store, record)
            if progress := rollout.advance():
                self._known[command_id] = rollout
                moving |= not progress.is_held
        return moving
