from typing import Any

import click

from distrib.cli.common import DURATION, WaitOptions, open_fleet, parse_pairs, sending_options
from distrib.common.text import did_you_mean, printable


@click.command("submit")
@click.argument("name")
@click.argument("pairs", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--queue", "-q", required=True, help="The work queue.")
@click.option("--ttl", type=DURATION, help="How long it may wait for a worker.  [the retention]")
@sending_options
def command(name: str, pairs: tuple[str, ...], queue: str, key: str | None, **options: Any) -> int:
    """Have exactly one node run a command."""
    waiting, args, fleet = WaitOptions.taken_from(options), parse_pairs(pairs), open_fleet()
    served = fleet.served_queues()
    from distrib.cli.sending import send_and_follow
    from distrib.fleet.watch.broadcast import Broadcast

    def send(key: str) -> Broadcast:
        task = fleet.submit(name, args, queue=queue, key=key, **options)
        if queue not in served:
            note = f"no live node serves the queue {queue}, so the task waits for one"
            click.echo(printable(f"distrib: {note}{did_you_mean(queue, served)}"), err=True)
        return task

    return send_and_follow(fleet, send, key, waiting)
