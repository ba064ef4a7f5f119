"""The tables of nodes, of the history, of retained commands and of exchanges."""

import sys
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click

from distrib.cli.common import print_json
from distrib.common.durations import local_time
from distrib.common.text import call_text, list_names, natural_order, printable
from distrib.errors import RegisterError, SetupError

if TYPE_CHECKING:
    from distrib.fleet.watch.history import Entry
    from distrib.fleet.watch.nodes import Node
    from distrib.fleet.watch.retained import RetainedCommand


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [headings, *([printable(cell) for cell in row] for row in rows)]
    widths = [min(max(map(len, column)), 48) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def nodes_table(nodes: "list[Node]") -> str:
    if not nodes:
        return "No node is registered: start `distrib agent`."
    rows, notes = [], []
    for node in sorted(nodes, key=lambda it: natural_order(it.id)):
        running = ",".join(dict.fromkeys(it.command for it in node.running)) or "-"
        labels = ",".join(f"{key}={value}" for key, value in node.labels.items())
        facts = node.id, node.state, node.host, node.version, node.config
        rows.append([*facts, running, str(node.backlog), labels])
        if node.clone_of:
            notes.append(f"{node.id}: another machine has its id, {node.clone_of}")
        notes += [f"{node.id}: is behind on {name}: {why}" for name, why in node.behind.items()]
        if node.state == "live" and (node.serving is False or not node.ready):
            notes.append(
                f"{node.id}: is {'out of service' if node.serving is False else 'not ready'}"
            )
        notes += [f"{node.id}: {problem}" for problem in node.problems]
    headings = ["ID", "STATE", "HOST", "VERSION", "CONFIG", "RUNNING", "BACKLOG", "LABELS"]
    return "\n".join([_table(headings, rows), *map(printable, notes)])


def watched_table(states: Sequence[Any]) -> str:
    if not states:
        return "No table is watched: see `distrib watch --help`."
    rows = []
    for it in states:
        state = "watched, but out of date" if it.is_outdated else "watched"
        state = f"not cached: it {it.problem}" if it.problem else state
        again = "; watch it again" if it.is_outdated else ""
        rows.append([it.table, ", ".join(it.keys) or "-", state + again])
    return _table(["TABLE", "KEYS", "STATE"], rows)


def watch_nodes(read: "Callable[[], list[Node]]", as_json: bool) -> None:
    """Print the nodes whenever their table changes, and keep going through an outage."""
    shown = None
    while True:
        try:
            nodes = read()
            text = nodes_table(nodes)
        except SetupError:
            raise
        except RegisterError as error:
            nodes, text = None, printable(f"distrib: {error}")
        if text != shown:
            shown = text
            if sys.stdout.isatty() and not as_json:
                click.clear()
            if as_json and nodes is not None:
                print_json(nodes)
            else:
                click.echo(f"{text}\n", err=nodes is None)
        time.sleep(1)


def history_table(entries: "list[Entry]") -> str:
    now = datetime.now(UTC)
    rows = [
        [it.id, local_time(it.sent, now), _call(it), it.sender, it.key or "-", _end(it)]
        for it in entries
    ]
    heading, *lines = _table(["ID", "SENT", "COMMAND", "SENDER", "KEY", "RESULT"], rows).split("\n")
    return "\n".join(
        [heading, *(line + _trail(it, now) for line, it in zip(lines, entries, strict=True))]
    )


def _trail(entry: "Entry", now: datetime) -> str:
    """The lines under an entry: whom it was for, and what people have done to it."""
    notes = [
        entry.selector.as_options()[:300],
        entry.retry_of and f"a retry of {entry.retry_of}",
        entry.widened and f"it cleared everything: {entry.widened}",
        entry.schedule and f"on the schedule {entry.schedule}",
        *(f"{it.action} by {it.by} at {local_time(it.at, now)}" for it in entry.actions),
    ]
    return "".join(f"\n    {printable(it)}" for it in notes if it)


def retained_table(retained: "list[RetainedCommand]") -> str:
    now = datetime.now(UTC)
    rows = [
        [
            *(it.id, local_time(it.sent, now), _call(it), it.selector.as_options() or "all"),
            *(f"{it.nodes:,}", list_names(it.behind, fold=True) or "-"),
        ]
        for it in retained
    ]
    return _table(["ID", "SENT", "COMMAND", "FOR", "NODES", "BEHIND"], rows)


def _call(entry: "Entry | RetainedCommand") -> str:
    text = call_text(entry.command, entry.args)
    return text if len(text) <= 48 else f"{text[:47]}…"


def _end(entry: "Entry") -> str:
    if result := entry.result:
        outcome = f"{result.status} on {result.instance}"
        return f"{outcome}: {result.error[:80]}" if result.error else outcome
    return ", ".join(f"{count:,} {status}" for status, count in entry.statuses.items())


def exchanges_table(exchanges: list[dict[str, Any]]) -> str:
    """Takes what `exchange list --json` prints."""
    rows = []
    for exchange in exchanges:
        start = exchange["name"], exchange["type"]
        for it in exchange["bindings"]:
            headers = ",".join(k if v is None else f"{k}={v}" for k, v in it.headers.items())
            rows.append([*start, it.destination, it.key, headers])
        if not exchange["bindings"]:
            rows.append([*start, "-", "", ""])
    return _table(["EXCHANGE", "TYPE", "DESTINATION", "KEY", "HEADERS"], rows)
