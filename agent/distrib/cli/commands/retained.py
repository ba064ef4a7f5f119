import click

from distrib.cli.common import common_options, open_fleet, print_json
from distrib.cli.output.tables import retained_table


@click.command("retained")
@common_options
def command(as_json: bool) -> None:
    """List what a new node would run, and which nodes are behind."""
    retained = open_fleet().retained()
    if as_json:
        print_json(retained)
    elif not retained:
        click.echo("Nothing is retained: see `distrib broadcast --retain`.", err=True)
    else:
        click.echo(retained_table(retained))
