"""Prints a command's output as it comes, each line under its node's name."""

from collections.abc import Iterable

import click
from msgspec.structs import replace

from distrib.cli.common import print_json
from distrib.common.durations import local_time
from distrib.common.text import grouped, list_names, printable
from distrib.fleet.model.reports import Report
from distrib.fleet.watch.broadcast import Broadcast
from distrib.fleet.watch.logs import Line


class LinePrinter:
    def __init__(
        self,
        broadcast: Broadcast,
        node: str | None = None,
        as_json: bool = False,
        err: bool = False,
    ) -> None:
        self._reader = broadcast.log_reader(node)
        self._node, self._as_json, self._err = node, as_json, err
        self._width = min(max(map(len, [node] if node else broadcast.targets), default=0), 32)
        self._announced: set[str] = set()

    def show(self, report: Report) -> None:
        self._announce_running(report)
        self._print(self._reader.read(report))

    def show_rest(self) -> None:
        self._print(self._reader.rest())

    def _print(self, lines: Iterable[Line]) -> None:
        for instance, text in lines:
            if self._as_json:
                print_json({"instance": instance, "text": text})
            else:
                name = click.style(f"{printable(instance):{self._width}} |", dim=True)
                click.echo(f"{name} {printable(text.rstrip(chr(13)).expandtabs())}", err=self._err)

    def _announce_running(self, report: Report) -> None:
        starts = grouped(
            (local_time(it.started, report.as_of), it.instance)
            for it in report.results.values()
            if it.pending and it.started and it.instance not in self._announced
            if self._node in (None, it.instance)
        )
        for since, names in starts.items():
            self._announced.update(names)
            click.echo(f"Running since {since} on {list_names(names, fold=True)}", err=True)


def without_ok_outputs(report: Report) -> Report:
    """For the report after the lines. A failure's output is worth repeating in one piece."""
    results = report.results.items()
    return replace(
        report,
        results={name: replace(it, output="") if it.status == "ok" else it for name, it in results},
    )
