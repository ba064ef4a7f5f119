"""`opcache`: resets PHP-FPM's OPcache over FastCGI, and verifies that it did."""

from pathlib import Path
from typing import Literal

from distrib.handlers import Action, Context, Job, Outcome
from distrib.handlers.kinds.caches.fpm import FpmError, FpmScript, ScriptReport

SCRIPT = Path(__file__).with_suffix(".php")

_Keeper = Literal["preload", "file_cache"]
_FIXES: dict[_Keeper, str] = {
    "preload": "reload FPM in place of this step",
    "file_cache": f"let this pool's user empty its folder, and have FPM run the current {SCRIPT}",
}


class _State(ScriptReport):
    started: int
    restarts: int
    #: The reset waits for older requests to end. New ones bypass the cache meanwhile.
    pending: bool
    preloads: bool
    #: The file cache has scripts that were not, or could not be, removed.
    keeps_files: bool
    # A copy of the script from an earlier release does not report these.
    files_only: bool = False
    removed_files: int = 0
    kills_after: int = 0

    def keepers(self) -> list[_Keeper]:
        """The settings that keep old code through a reset."""
        found: dict[_Keeper, bool] = {"preload": self.preloads, "file_cache": self.keeps_files}
        return [name for name, keeps in found.items() if keeps]


class Opcache(Action, dict=True):
    opcache: str
    script: Path = SCRIPT
    may_keep: tuple[_Keeper, ...] = ()

    skips_purges = True

    def __post_init__(self) -> None:
        self._php = FpmScript("opcache", self.opcache, self.script)

    def run(self, job: Job) -> Outcome:
        try:
            before, after = (self._php.ask(verb, job, _State) for verb in ("reset", "status"))
        except FpmError as failure:
            return Outcome("failed", error=str(failure))
        has_restarted = (before.started, before.restarts) != (after.started, after.restarts)
        if not (has_restarted or after.pending or after.files_only):
            return Outcome("failed", error=f"PHP at {self.opcache} did not reset its OPcache")
        notes = ["reset OPcache"]
        if before.removed_files:
            notes.append("emptied opcache.file_cache")
        if after.pending:
            notes.append("PHP bypasses it until older requests have ended")
        if after.pending and after.kills_after:
            notes.append(
                f"it kills those that still run {after.kills_after} s after the reset "
                "(opcache.force_restart_timeout)"
            )
        notes += [f"the scripts of opcache.{it} stay" for it in before.keepers()]
        error = "; ".join(self._problems(before)) or None
        return Outcome("failed" if error else "ok", output="; ".join(notes), error=error)

    def check(self, context: Context) -> list[str]:
        try:
            return self._problems(self._php.ask("status", Job.for_check(context), _State))
        except FpmError as failure:
            return [str(failure)]

    def _problems(self, state: _State) -> list[str]:
        return [
            f"PHP at {self.opcache} keeps the old code of opcache.{it}: {_FIXES[it]}. "
            f'To accept that a reset leaves it, set may_keep = ["{it}"]'
            for it in state.keepers()
            if it not in self.may_keep
        ]
