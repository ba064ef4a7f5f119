"""The helper's verbs that ask whether its user, in its sandbox, could do a step's work."""

import os
import shutil

from distrib.handlers.folders.protocol import HelperReply, Session
from distrib.handlers.runtime import units


def check_program(
    session: Session, program: str | None, cwd: str, path: str, in_unit: bool
) -> HelperReply:
    """`program` is None if an argument chooses it."""
    if in_unit and (why := units.refusal_of_programs()):
        return HelperReply([why])
    if not os.path.isdir(cwd):
        return HelperReply([f"{cwd} is no folder: create it, or correct cwd"])
    if program and "/" in program:
        if not shutil.which(os.path.join(cwd, program)):
            return HelperReply(
                [f"{program} is missing or not executable: install it, or chmod +x it"]
            )
    elif program and not shutil.which(program, path=path):
        return HelperReply([f"{program} is not in {path}: install it, or give its full path"])
    return HelperReply([])


def check_writes(session: Session, folders: list[str], fix: str) -> HelperReply:
    closed = [it for it in folders if not os.access(it, os.W_OK | os.X_OK, effective_ids=True)]
    return HelperReply([f"cannot write to {it}: {fix}" for it in closed])
