"""What `broadcast` and `purge` share: their options, the dry run, and following the answers."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from distrib.cli.common import (
    DURATION,
    WaitOptions,
    combined,
    ignore_late_option,
    open_fleet,
    print_outcome,
    sending_options,
)

if TYPE_CHECKING:
    from distrib.fleet.watch.broadcast import Broadcast

broadcast_options = combined(
    click.option("--to", metavar="GLOB", multiple=True, help="Only these nodes."),
    click.option("--exclude", metavar="GLOB", multiple=True, help="Not these nodes."),
    click.option(
        "--where", metavar="TEST", multiple=True, help="KEY=VALUE, KEY!=VALUE, KEY or !KEY."
    ),
    click.option("--any", is_flag=True, help="One --where is enough, not all."),
    click.option("--topic", metavar="ROUTING.KEY", help="Only nodes with a binding for it."),
    click.option("--exclude-self", is_flag=True, help="Not this node."),
    click.option(
        "--allow-unmatched", is_flag=True, help="Send even if an exclusion spares no node."
    ),
    click.option("--expect", type=int, metavar="N", help="Send nothing if fewer nodes match."),
    click.option("--dry-run", is_flag=True, help="List the targets and waves, and send nothing."),
    click.option("--ttl", type=DURATION, help="How long a node may take to start it.  [1440s]"),
    click.option("--batch", metavar="N|N%", help="Roll it out in waves of this many nodes."),
    click.option("--canary", type=int, metavar="N", help="A first wave, all of which must be ok."),
    click.option("--pause", metavar="DURATION|manual", help="Between waves."),
    click.option("--max-failures", metavar="N|N%", help="Stop after more than these.  [0]"),
    ignore_late_option,
    sending_options,
)


def run_broadcast(
    send: Callable[..., "Broadcast"],
    name: str,
    args: dict[str, str],
    *,
    dry_run: bool,
    key: str | None,
    **options: Any,
) -> int:
    """`send` takes the fleet and the options. `name` and `args` describe it to a dry run."""
    waiting = WaitOptions.taken_from(options)
    options |= {repeated: options[repeated] or None for repeated in ("to", "where")}
    fleet = open_fleet()
    if dry_run:
        from distrib.cli.output.report import preview_lines

        preview = fleet.preview(name, args, **options)
        print_outcome(waiting.as_json, preview, *preview_lines(preview))
        return 0
    from distrib.cli.sending import send_and_follow

    send = partial(send, fleet, **options)
    return send_and_follow(fleet, send, key, waiting)
