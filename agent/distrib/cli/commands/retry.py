from typing import Any

import click

from distrib.cli.common import (
    WaitOptions,
    common_options,
    ignore_late_option,
    open_fleet,
    waiting_options,
)


@click.command("retry")
@click.argument("command_id", metavar="ID")
@click.option("--interrupted", is_flag=True, help="Also where its outcome is unknown.")
@waiting_options
@ignore_late_option
@common_options
def command(command_id: str, interrupted: bool, **options: Any) -> int:
    """Send a command again to the nodes on which it did not end ok."""
    waiting, fleet = WaitOptions(**options), open_fleet()
    from distrib.cli.interrupts import interrupt_on_signals
    from distrib.cli.output.progress import follow, pause

    sent = fleet.retry(command_id, interrupted=interrupted)
    interrupt_on_signals()
    try:
        return follow(sent, waiting)
    except KeyboardInterrupt:
        pause(sent)
        raise
