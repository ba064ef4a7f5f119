from dataclasses import replace
from typing import Any

import click

from distrib.cli.common import (
    WaitOptions,
    common_options,
    ignore_late_option,
    open_fleet,
    waiting_options,
)


@click.command("resume")
@click.argument("command_id", metavar="ID")
@waiting_options
@ignore_late_option
@common_options
def command(command_id: str, **options: Any) -> int:
    """Let a paused rollout go on, and follow it."""
    waiting, broadcast = WaitOptions(**options), open_fleet().find(command_id)
    from distrib.cli.interrupts import interrupt_on_signals
    from distrib.cli.output.progress import follow, pause

    interrupt_on_signals()
    try:
        broadcast.resume()
        # Even with --no-wait it reports how the rollout stands.
        code = follow(
            broadcast, replace(waiting, wait=0, no_wait=False) if waiting.no_wait else waiting
        )
    except KeyboardInterrupt:
        pause(broadcast)
        raise
    return 0 if waiting.no_wait else code
