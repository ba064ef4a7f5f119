"""What the `call` handlers run. It writes the same lines as the other handlers' script."""

import time


def job(token: str, nap: float):
    _note(f"+{token}")
    time.sleep(nap)
    _note(f"-{token}")


def _note(line):
    with open("runs", "a") as runs:
        runs.write(f"{line}\n")
