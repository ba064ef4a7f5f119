import click

from distrib.cli.reaper import agent_behind


@click.command("reload")
@click.option("--pid", type=click.IntRange(1, 2**22), required=True, help="The agent's process.")
def command(pid: int) -> None:
    """Have an agent read its config again, and fail if it refuses."""
    from distrib.daemon.loop.reloading import ask_for_reload

    ask_for_reload(agent_behind(pid))
    click.echo("Reloaded.")
