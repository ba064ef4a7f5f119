import click

from distrib.cli.common import DURATION, config_option, json_option, open_fleet, waiting_time


@click.command("resume")
@click.argument("command_id", metavar="ID")
@click.option("--wait", type=DURATION, help="Stop waiting after this long.")
@click.option("--no-wait", is_flag=True, help="Let it go on, and exit.")
@click.option("--ignore-late", is_flag=True, help="Late nodes do not affect the exit code.")
@json_option
@config_option
def command(
    command_id: str, wait: float | None, no_wait: bool, ignore_late: bool, as_json: bool
) -> int:
    """Let a paused rollout go on, and follow it."""
    timeout = waiting_time(wait, no_wait)
    broadcast = open_fleet().resume(command_id)
    from distrib.cli.watch import follow

    code = follow(broadcast, 0 if no_wait else timeout, False, ignore_late, as_json)
    return 0 if no_wait else code
