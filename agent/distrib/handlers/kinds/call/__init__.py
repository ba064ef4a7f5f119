"""`call`: a Python function, run in a worker process by any interpreter."""

import sys
from pathlib import Path

from distrib.handlers import Action, Context, Job, Outcome, templates
from distrib.handlers.kinds.call.pool import Pool
from distrib.handlers.kinds.call.worker import Mode, Worker
from distrib.handlers.kinds.run import check_program
from distrib.handlers.runtime.process import CannotStart


class Call(Action, dict=True):
    call: str
    python: Path | None = None
    fresh: bool = False

    stops_itself = True
    judges_arguments = True

    def __post_init__(self) -> None:
        module, _, function = self.call.partition(":")
        if not all(part.isidentifier() for part in f"{module}.{function}".split(".")):
            raise ValueError('call must name a function: call = "package.module:function"')
        self._pool: Pool | None = None

    def start(self, context: Context) -> None:
        if not self.fresh and sys.platform == "linux":
            self._pool = Pool(context.host)

    def stop(self, context: Context) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def run(self, job: Job) -> Outcome:
        args = {**job.args, **job.notice.arguments} if job.notice else job.args
        # Arguments that are meant for other steps or for `env` need not be in the signature.
        spare = list(args) if job.is_step or job.notice else []
        for value in job.context.env.values():
            spare += templates.names(value)
        pool = self._pool
        try:
            worker = pool and pool.take(job.environment())
            worker = worker or self._worker(job, "warm" if pool else "once")
        except CannotStart as error:
            return Outcome("failed", error=str(error))
        try:
            outcome = worker.run(job, args, spare)
        except BaseException:
            worker.stop()
            raise
        if pool:
            (pool.give_back if outcome else pool.retire)(worker)
        # It ends with a new worker at the latest, which always gives an outcome.
        return outcome or (job.deadline.verdict() if job.stopped else self.run(job))

    def check(self, context: Context) -> list[str]:
        """Imports the module, and calls nothing."""
        if problems := check_program(self._interpreter(), context):
            return problems
        job = Job.for_check(context)
        try:
            outcome = self._worker(job, "check").run(job, None, [])
        except CannotStart as error:
            outcome = Outcome("failed", error=str(error))
        assert outcome
        if outcome.status == "ok":
            return []
        return [f"cannot load {self.call} ({outcome.error}): correct call, cwd or python"]

    def _interpreter(self) -> str:
        return str(self.python or sys.executable)

    def _worker(self, job: Job, mode: Mode) -> Worker:
        return Worker(self._interpreter(), self.call, mode, job.context, job.environment())
