from contextlib import suppress

import click

from distrib.cli.common import common_options, open_fleet

#: How long a running node gets to store its output, without --follow.
_PATIENCE = 1.5


@click.command("logs")
@click.argument("command_id", metavar="ID")
@click.option("--node", metavar="ID", help="Only this node's.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the live nodes have answered.")
@common_options
def command(command_id: str, node: str | None, follow: bool, as_json: bool) -> None:
    """Print a command's output, also while it runs."""
    broadcast = open_fleet().find(command_id)
    from distrib.cli.output.logs import LinePrinter

    printer = LinePrinter(broadcast, node, as_json)
    with suppress(KeyboardInterrupt):
        broadcast.wait(None if follow else _PATIENCE, progress=printer.show)
    printer.show_rest()
