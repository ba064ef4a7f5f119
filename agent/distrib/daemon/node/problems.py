"""This node's lasting problems. They go into its registration, where `nodes` finds them."""

from distrib.common.logs import Logger
from distrib.common.text import printable

_MOST_SHOWN = 20


class Problems:
    def __init__(self, log: Logger) -> None:
        self._log = log
        self._by_subject: dict[str, str] = {}

    def set(self, subject: str, problem: str | None) -> None:
        if problem is None and not self._by_subject:
            return
        subject = printable(subject)
        if problem is None:
            self._by_subject.pop(subject, None)
        elif self._by_subject.get(subject) != (problem := printable(problem)[:500]):
            self._by_subject[subject] = problem
            self._log.warning("problem", subject=subject, problem=problem)

    def get(self, subject: str) -> str | None:
        return self._by_subject.get(subject)

    def explain(self, subject: str) -> str:
        return f"{subject}: {self._by_subject.get(subject, 'not done yet')}"

    def listed(self) -> list[str]:
        return [self.explain(subject) for subject in self._by_subject][:_MOST_SHOWN]
