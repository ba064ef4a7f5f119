"""Waits for a broadcast's answers and prints them."""

import sys
import time
from typing import TYPE_CHECKING

import click

from distrib.cli.common import WaitOptions, print_json
from distrib.cli.output.logs import LinePrinter, without_ok_outputs
from distrib.cli.output.report import headline, result_lines, rollout_line, summary, wave_line
from distrib.cli.output.streams import OutputError, or_on_stderr, reader_has_gone
from distrib.errors import RegisterError
from distrib.fleet.model.reports import Report
from distrib.fleet.watch.broadcast import Broadcast

if TYPE_CHECKING:
    from rich.live import Live


def watch(broadcast: Broadcast, waiting: WaitOptions, steering: bool = False) -> Report:
    """Ctrl-C ends the wait. With `steering`, Ctrl-C or a closed pipe also pauses a rollout."""
    timeout, ignore_late = waiting.wait, waiting.ignore_late
    lines = LinePrinter(broadcast, err=waiting.as_json) if waiting.with_output else None
    progress = _Progress(has_bar=sys.stderr.isatty() and not lines)
    is_shown = lines or (timeout != 0 and (progress.has_bar or broadcast.record.plan))

    def show(report: Report) -> None:
        if lines:
            try:
                lines.show(report)
            except OutputError:
                raise KeyboardInterrupt from None
        progress.show(report)
        if steering and broadcast.record.plan and not report.done and reader_has_gone():
            raise KeyboardInterrupt

    try:
        return broadcast.wait(timeout, ignore_late=ignore_late, progress=show if is_shown else None)
    except KeyboardInterrupt:
        if steering:
            pause(broadcast)
        return broadcast.report(ignore_late)
    finally:
        progress.close()


def pause(broadcast: Broadcast) -> None:
    """Pause it if it is a rollout."""
    try:
        if broadcast.record.plan:
            broadcast.pause()
    except RegisterError as error:
        advice = f"The rollout may go on: stop it with `distrib cancel {broadcast.id}`"
        raise RegisterError(f"{error}. {advice}") from None


def follow(broadcast: Broadcast, waiting: WaitOptions) -> int:
    """Announce a command that has just been sent, wait, and report. Returns the exit code."""
    began, as_json = time.monotonic(), waiting.as_json
    announce(broadcast, as_json)
    if waiting.no_wait:
        if as_json:
            with or_on_stderr("It was sent."):
                print_json(broadcast.as_sent().as_dict())
        return 0
    report = watch(broadcast, waiting, steering=True)
    is_printed = waiting.with_output and not as_json
    return conclude(without_ok_outputs(report) if is_printed else report, as_json, began)


def announce(broadcast: Broadcast, as_json: bool) -> None:
    line = headline(broadcast)
    with or_on_stderr(f"It was sent: {line}"):
        click.echo(line, err=as_json)


def conclude(report: Report, as_json: bool, began: float) -> int:
    """Returns the command's exit code even if stdout fails, so that no script sends it again."""
    with or_on_stderr(rollout_line(report) or f"For the report: distrib status {report.id}"):
        print_report(report, as_json, time.monotonic() - began)
    return report.exit_code


def print_report(report: Report, as_json: bool, elapsed: float | None = None) -> int:
    if as_json:
        print_json(report.as_dict())
    else:
        lines = *result_lines(report, elapsed is None), summary(report, elapsed)
        click.echo("\n".join(filter(None, [*lines, rollout_line(report)])))
    return report.exit_code


class _Progress:
    """On stderr: a line for each wave that is over, and on a terminal the answers so far."""

    def __init__(self, has_bar: bool) -> None:
        self.has_bar = has_bar
        self._live: Live | None = None
        self._waves_shown = 0

    def show(self, report: Report) -> None:
        for line in self._new_waves(report):
            if self._live:
                self._live.console.out(line, highlight=False)
            else:
                click.echo(line, err=True)
        # Draw nothing once it is done: importing rich takes longer than a quick broadcast.
        if self.has_bar and not report.done:
            self._draw(report)

    def _new_waves(self, report: Report) -> list[str]:
        lines = []
        for wave in report.rollout.waves[self._waves_shown :] if report.rollout else ():
            results = [report.results[target] for target in wave]
            if any(it.awaited for it in results) or all(
                it.status in ("skipped", "cancelled") for it in results
            ):
                break
            self._waves_shown += 1
            lines.append(wave_line(report, self._waves_shown))
        return lines

    def _draw(self, report: Report) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        if self._live is None:
            self._live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)
            self._live.start()
        total = len(report.results)
        answered = sum(not result.pending for result in report.results.values())
        tally = f"  {answered:,} of {total:,} answered. {rollout_line(report) or ''}"
        lines = "\n".join([tally, *result_lines(report)])
        text = Text.from_ansi(lines, no_wrap=True, overflow="ellipsis")
        self._live.update(Group(ProgressBar(total, answered, width=40), text), refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
