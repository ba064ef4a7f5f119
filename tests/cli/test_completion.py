import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import environment

_PRESS_TAB = """
eval "$(distrib completion bash)"
read -r -a registered < <(complete -p distrib)
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
"${registered[-2]}" distrib
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        (["do"], ["doctor"]),
        (["broadcast", "deploy", "--ca"], ["--canary"]),
        (["completion", ""], ["bash", "zsh", "fish"]),
        (["nonsense", "--ca"], []),
    ],
)
def test_bash_completes(tmp_path, typed, offered):
    env = environment({"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"})
    argv = ["bash", "--norc", "-c", _PRESS_TAB, "bash", "distrib", *typed]
    done = subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (offered, "")


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_their_own_script(sqlite_cluster, shell):
    assert f"_DISTRIB_COMPLETE={shell}_complete" in sqlite_cluster.cli("completion", shell).stdout
