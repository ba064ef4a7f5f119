from typing import Any

import click

from distrib.cli.common import DURATION, common_options, open_fleet, print_json
from distrib.cli.output.tables import history_table


@click.command("history")
@click.option("--node", metavar="ID", help="Only what went to this node, with its result.")
@click.option("--command", "name", metavar="NAME", help="Only commands of this name.")
@click.option("--sender", help="Only what this sender sent, as the table names it.")
@click.option("--since", type=DURATION, help="Only what is at most this old.")
@click.option("--failed", is_flag=True, help="Only what has ended badly on a node.")
@click.option("--limit", "-n", type=int, default=20, show_default=True, help="How many to show.")
@common_options
def command(name: str | None, as_json: bool, **filters: Any) -> None:
    """List what was sent and run, newest first."""
    entries = open_fleet().history(command=name, **filters)
    if as_json:
        print_json([entry.as_dict() for entry in entries])
    elif not entries:
        click.echo("Nothing of the kind is in the history.", err=True)
    else:
        click.echo(history_table(entries))
