"""`apcu`: empties PHP-FPM's APCu over FastCGI. Its script verifies that it did."""

from pathlib import Path

from distrib.handlers import Action, Context, Job, Outcome
from distrib.handlers.kinds.caches.fpm import FpmError, FpmScript, ScriptReport

SCRIPT = Path(__file__).with_suffix(".php")


class Apcu(Action, dict=True):
    apcu: str
    script: Path = SCRIPT

    def __post_init__(self) -> None:
        self._php = FpmScript("apcu", self.apcu, self.script)

    def run(self, job: Job) -> Outcome:
        if problems := self._problems("clear", job):
            return Outcome("failed", error=problems[0])
        return Outcome(output="emptied APCu")

    def check(self, context: Context) -> list[str]:
        return self._problems("status", Job.for_check(context))

    def _problems(self, verb: str, job: Job) -> list[str]:
        try:
            self._php.ask(verb, job, ScriptReport)
        except FpmError as failure:
            return [str(failure)]
        return []
