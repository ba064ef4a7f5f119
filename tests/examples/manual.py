"""Runs a page of the manual. Blocks marked `sh` run; those marked `bash` do not."""

import os
import re
import signal
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, STDOUT

from support.processes import Child, environment

DOCS = Path(__file__).parents[2] / "docs"
_END = "--- the end of a block"


def configs_in(page):
    """Its TOML blocks, but for those of a pyproject.toml."""
    blocks = re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)
    return [it for it in blocks if not it.startswith("[project")]


class ManualPage:
    def __init__(self, name):
        #: Each is a script, and the lines that the page shows as its output.
        self.blocks = []
        for kind, text in re.findall(r"```(\w+)\n(.*?)```", (DOCS / name).read_text(), re.DOTALL):
            if kind == "sh":
                self.blocks.append((textwrap.dedent(text), []))
            elif kind == "text":
                self.blocks[-1][1].extend(text.strip().splitlines())

    @property
    def script(self):
        return "".join(f"{script}echo '{_END}'\n" for script, _ in self.blocks)

    def check(self, output):
        """Each block has printed its lines in order, maybe among others. `…` is any text."""
        for (_, lines), printed in zip(self.blocks, output.split(_END)[:-1], strict=True):
            rest = (" ".join(it.split()) for it in printed.splitlines())
            for line in lines:
                pattern = ".*".join(map(re.escape, " ".join(line.split()).split("…")))
                assert any(re.fullmatch(pattern, it) for it in rest), f"no {line!r} in:\n{printed}"

    def run(self, folder, env=None, replaced=None):
        """In one shell, as a reader would. `replaced` maps words, such as ports, to others."""
        script = self.script
        for theirs, ours in (replaced or {}).items():
            script = re.sub(rf"\b{theirs}\b", str(ours), script)
        path = f"{Path(sys.executable).parent}:{environment()['PATH']}"
        env = environment({"HOME": folder, "XDG_STATE_HOME": None, "PATH": path, **(env or {})})
        shell = Child(
            ["bash", "-ec", script], cwd=folder, env=env, stdout=PIPE, stderr=STDOUT, text=True
        )
        try:
            # Its background jobs would keep the pipe open.
            code = shell.wait(120)
        finally:
            os.set_blocking(shell.stdout.fileno(), False)
            output = (shell.stdout.buffer.read() or b"").decode()
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.destroy()
            print(output)
        assert code == 0
        self.check(output)
        return output
