from typing import Any

import click

from distrib.cli.common import DURATION, config_option, json_option, open_fleet, parse_pairs
from distrib.errors import UsageError


@click.command("broadcast")
@click.argument("name")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--to", metavar="GLOB", multiple=True, help="Only these nodes.")
@click.option("--exclude", metavar="GLOB", multiple=True, help="Not these nodes.")
@click.option("--where", metavar="KEY=VALUE", multiple=True, help="Only nodes with this label.")
@click.option("--exclude-self", is_flag=True, help="Not this node.")
@click.option("--ttl", type=DURATION, help="How long a node may take to start it.  [1440s]")
@click.option("--retain", is_flag=True, help="Nodes that join later run it too.")
@click.option("--expect", type=int, metavar="N", help="Send nothing if fewer nodes match.")
@click.option("--wait", type=DURATION, help="Stop waiting after this long.")
@click.option("--no-wait", is_flag=True, help="Store it, and exit.")
@click.option("--ignore-late", is_flag=True, help="Late nodes do not affect the exit code.")
@click.option("--key", help="Send nothing if this idempotency key has been used.")
@json_option
@config_option
def command(
    name: str,
    pairs: tuple[str, ...],
    to: tuple[str, ...],
    wait: float | None,
    no_wait: bool,
    ignore_late: bool,
    as_json: bool,
    **options: Any,
) -> int:
    """Run a command on every node, and report each answer."""
    if no_wait and wait is not None:
        raise UsageError("give --wait or --no-wait, not both")
    args = parse_pairs(pairs)
    broadcast = open_fleet().broadcast(name, args, to=to or None, **options)
    from distrib.cli.watch import follow

    return follow(broadcast, wait, no_wait, ignore_late, as_json)
