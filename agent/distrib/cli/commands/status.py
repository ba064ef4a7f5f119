import click

from distrib.cli.common import (
    DURATION,
    WaitOptions,
    common_options,
    ignore_late_option,
    open_fleet,
)


@click.command("status")
@click.argument("command_id", metavar="ID")
@click.option("--wait", type=DURATION, default=0, help="Wait this long for the live nodes.")
@ignore_late_option
@common_options
def command(command_id: str, wait: float, ignore_late: bool, as_json: bool) -> int:
    """Show each node's result for a command."""
    broadcast = open_fleet().find(command_id)
    from distrib.cli.output.progress import print_report, watch
    from distrib.cli.output.report import headline, retry_lines

    if not as_json:
        click.echo("\n".join([headline(broadcast), *retry_lines(broadcast)]))
    return print_report(watch(broadcast, WaitOptions(wait, ignore_late=ignore_late)), as_json)
