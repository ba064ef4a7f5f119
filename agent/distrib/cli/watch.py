"""Waits for a broadcast's answers and prints them."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from distrib.cli.common import print_json
from distrib.cli.report import headline, result_lines, summary

if TYPE_CHECKING:
    from distrib.fleet.reports import Report
    from distrib.fleet.watching import Broadcast


def watch(broadcast: "Broadcast", timeout: float | None, ignore_late: bool) -> "Report":
    try:
        with _progress() as show:
            return broadcast.wait(timeout, ignore_late=ignore_late, progress=show)
    except KeyboardInterrupt:
        return broadcast.report(ignore_late)


def follow(
    broadcast: "Broadcast", timeout: float | None, no_wait: bool, ignore_late: bool, as_json: bool
) -> int:
    """For a command that has just been sent. Returns the exit code."""
    began = time.monotonic()
    click.echo(headline(broadcast.command, len(broadcast.targets), broadcast.id), err=as_json)
    if no_wait:
        if as_json:
            print_json(broadcast.as_sent().as_dict())
        return 0
    report = watch(broadcast, timeout, ignore_late)
    return print_report(report, as_json, time.monotonic() - began)


def print_report(report: "Report", as_json: bool, elapsed: float | None = None) -> int:
    if as_json:
        print_json(report.as_dict())
    else:
        click.echo("\n".join([*result_lines(report, elapsed is None), summary(report, elapsed)]))
    return report.exit_code


@contextmanager
def _progress() -> Iterator["Callable[[Report], None] | None"]:
    if not sys.stderr.isatty():
        yield None
        return
    live = None

    def show(report: "Report") -> None:
        nonlocal live
        if report.done:  # a quick broadcast is over before rich could be imported
            return
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        if live is None:
            live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)
            live.start()
        total = len(report.results)
        answered = sum(not result.pending for result in report.results.values())
        lines = "\n".join([f"  {answered:,} of {total:,} answered", *result_lines(report)])
        text = Text.from_ansi(lines, no_wrap=True, overflow="ellipsis")
        live.update(Group(ProgressBar(total, answered, width=40), text), refresh=True)

    try:
        yield show
    finally:
        if live:
            live.stop()
