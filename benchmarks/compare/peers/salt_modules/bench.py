"""The execution module that each Salt minion loads."""

import shutil
from pathlib import Path


def clear_cache():
    for folder in Path(__opts__["root_dir"], "cache").iterdir():  # noqa: F821 - Salt provides it
        shutil.rmtree(folder)
    return True
