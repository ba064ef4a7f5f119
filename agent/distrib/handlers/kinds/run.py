"""`run`: a program with its arguments, never a shell line."""

import os
import re
import time
from collections.abc import Iterable, Mapping

from msgspec import field

from distrib.config.settings import Text
from distrib.errors import UsageError
from distrib.handlers import Action, Context, Job, Outcome, templates
from distrib.handlers.kinds.shell_syntax import code_positions, refuse_shell_syntax
from distrib.handlers.runtime.guard import anonymous_file
from distrib.handlers.runtime.helper import check_as
from distrib.handlers.runtime.job import PATH

_PLAIN_WORD = re.compile(r"(?!-)[\w@%+=:,./-]*")


class Run(Action):
    argv: list[Text] = field(name="run")
    literal: bool = False

    stops_itself = True

    def __post_init__(self) -> None:
        if not self.argv or not self.argv[0] or any("\0" in word for word in self.argv):
            raise ValueError('run must name a program and hold no NUL: run = ["program", "word"]')
        program = self.argv[0]
        if len(self.argv) == 1 and " " in program and not os.path.isfile(program):
            raise ValueError(
                'run is a list of words, not a shell line: write ["program", "word"], '
                'or ["sh", "-c", "line"]'
            )
        if not self.literal:
            refuse_shell_syntax(self.argv)

    def templates(self) -> Iterable[str]:
        return self.argv

    def vet(self, texts: Mapping[str, str], free: frozenset[str]) -> None:
        code = code_positions(self.argv)
        for position, word in enumerate(self.argv):
            for name in free.intersection(templates.names(word)):
                if position == 0:
                    problem = "would choose the program"
                elif position in code and not _PLAIN_WORD.fullmatch(texts[name]):
                    problem = f"would be read as {code[position]} code"
                elif texts[name][:1] == templates.fill(word, texts)[:1] == "-" != word[0]:
                    problem = "starts with - and would be read as an option"
                else:
                    continue
                raise UsageError(f"argument {name} {problem}; a pattern or choices can allow that")

    def run(self, job: Job) -> Outcome:
        argv = [job.fill(word) for word in self.argv]
        try:
            if job.notice is None:
                return job.spawn(argv, output=job.output)
            with anonymous_file(job.notice.json) as stdin:
                return job.spawn(argv, stdin, output=job.output)
        finally:
            job.context.host.program_ended_at = time.monotonic()

    def check(self, context: Context) -> list[str]:
        return check_program(self.argv[0], context)


def check_program(program: str, context: Context) -> list[str]:
    request = {
        "verb": "check_program",
        "program": None if templates.names(program) else program,
        "cwd": str(context.cwd),
        "path": context.env.get("PATH", PATH),
        "in_unit": bool(context.account and context.account.unit),
    }
    return check_as(context.account, request, Job.for_check(context).deadline.has_passed)
