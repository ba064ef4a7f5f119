import click

from distrib.cli.common import (
    DURATION,
    WaitOptions,
    common_options,
    ignore_late_option,
    open_fleet,
)
from distrib.common.text import printable


@click.command("status")
@click.argument("command_id", metavar="ID")
@click.option("--wait", type=DURATION, default=0, help="Wait this long for the live nodes.")
@ignore_late_option
@common_options
def command(command_id: str, wait: float, ignore_late: bool, as_json: bool) -> int:
    """Show each node's result for a command."""
    fleet = open_fleet()
    broadcast = fleet.find(command_id)
    from distrib.cli.output.progress import print_report, watch
    from distrib.cli.output.report import headline

    if not as_json:
        click.echo(headline(broadcast))
        for act in fleet.store.audit.acts(broadcast.id):
            if act.retry:
                click.echo(
                    printable(f"It has been retried since. For that: distrib status {act.retry}")
                )
    return print_report(watch(broadcast, WaitOptions(wait, ignore_late=ignore_late)), as_json)
