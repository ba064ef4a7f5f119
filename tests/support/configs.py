"""Config files from dicts, and handlers whose runs a test can count and hold."""

import json
import os
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "config/examples"
#: Settings under which only a wake-up makes an agent look.
ASLEEP = {"heartbeat": 3600, "ttl": 36000, "poll": 3600}


def merge(base, changes):
    """Tables merge key by key, other values replace, and None removes a key."""
    merged = dict(base)
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            old = merged.get(key)
            merged[key] = merge(old if isinstance(old, dict) else {}, value)
        else:
            merged[key] = value
    return merged


def write_toml(path, sections):
    draft = path.with_suffix(".draft")
    draft.write_text("".join(f"{pair}\n" for pair in _pairs(sections)), encoding="utf-8")
    draft.replace(path)


def _pairs(table):
    return (f"{_value(key)} = {_value(value)}" for key, value in table.items())


def _value(value):
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    return json.dumps(value, ensure_ascii=False, default=os.fspath)


def appends(line="ran", file="runs", **options):
    """A handler that adds `line`, which may hold an {argument}, to `node.lines(file)`."""
    return {"run": ["sh", "-c", 'printf "%s\\n" "$1" >> "$2"', "sh", line, file], **options}


def gated(gate="gate", **options):
    """A handler that blocks until `node.open_gate(gate)`.

    Each run adds its pid to `node.lines(gate)` as it starts: see `node.wait_at_gate`.
    """
    # It also ends when the folder is removed, so that no orphan waits for ever.
    script = 'echo $$ >> "$1"; while [ -e "$1" ] && [ ! -e "$1.open" ]; do sleep 0.02; done'
    return {"run": ["sh", "-c", script, "sh", gate], **options}


def fill_cache(cache, files=6, folders=2):
    """Spread `files` small files over `folders` subfolders of `cache`."""
    for number in range(folders):
        (cache / f"part-{number}").mkdir(parents=True, exist_ok=True)
    for number in range(files):
        (cache / f"part-{number % folders}" / f"page-{number}.html").write_bytes(b"cached page\n")
