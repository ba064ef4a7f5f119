import sys
from pathlib import Path

import click

from distrib.cli.common import DURATION, parse_pairs
from distrib.common.text import printable


@click.command("join")
@click.option("--url", help="The database. With -, it is read from standard input.")
@click.option("--trust", metavar="FILE|KEY", help="The sender's signing.pub, or its line.")
@click.option(
    "--handlers", multiple=True, type=Path, metavar="FILE", help="A config to add to conf.d."
)
@click.option("--id", "name", help="This node's name.  [the cloud's instance id, or the host name]")
@click.option("--label", "labels", multiple=True, metavar="KEY=VALUE", help="For --where.")
@click.option("--ephemeral", is_flag=True, help="This node ends when its agent does.")
@click.option("--wait", type=DURATION, default="5m", help="How long it may take to be ready.  [5m]")
def command(
    url: str | None,
    trust: str | None,
    handlers: tuple[Path, ...],
    name: str | None,
    labels: tuple[str, ...],
    ephemeral: bool,
    wait: float,
) -> int:
    """Set the packaged service up, start it, and wait until this node is ready.

    Run it again, with no option, after a change to the handlers.
    """
    from distrib.cli.joining.steps import Joining, configure, start
    from distrib.cli.output.findings import print_findings
    from distrib.config import SYSTEM_FILE, Config
    from distrib.daemon.node.readiness import wait_until_ready

    if url == "-":
        url = click.prompt("URL", hide_input=True) if sys.stdin.isatty() else sys.stdin.readline()
    changed = configure(Joining(url, trust, list(handlers), name, parse_pairs(labels), ephemeral))
    for path in changed:
        click.echo(printable(f"{'Wrote' if path.exists() else 'Removed'} {path}"))
    config = Config(SYSTEM_FILE)
    if problems := start(config, changed):
        return print_findings(problems, as_json=False)
    if waiting := wait_until_ready(config, wait, gives_up=True):
        click.echo(printable(f"Not ready: {'; '.join(waiting)}. See `journalctl -u distrib`."))
        return 1
    click.echo(f"{config.instance_id} is ready.")
    return 0
