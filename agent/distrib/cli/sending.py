"""Sends a command and follows it. If interrupted, it says whether the command was sent."""

import os
import time
from collections.abc import Callable

import click

from distrib.cli.common import WaitOptions
from distrib.cli.interrupts import interrupt_on_signals
from distrib.cli.output.progress import announce, conclude, follow, pause
from distrib.cli.output.report import retry_lines
from distrib.common.text import printable
from distrib.fleet.client import Fleet
from distrib.fleet.watch.broadcast import Broadcast


def send_and_follow(
    fleet: Fleet, send: Callable[..., Broadcast], key: str | None, waiting: WaitOptions
) -> int:
    """`send` takes an idempotency `key`, so that an interrupted send can be looked up."""
    key = os.urandom(9).hex() if key is None else key
    interrupt_on_signals()
    try:
        if (sent := send(key=key)).was_sent_before:
            note = "This key has been used, so nothing was sent. The report is that of the first."
            click.echo("\n".join([note, *retry_lines(sent)]), err=True)
        return follow(sent, waiting)
    except KeyboardInterrupt:
        began = time.monotonic()
        advice = f"if no id follows, it may still have been sent: retry with --key {key}"
        click.echo(printable(f"distrib: interrupted; {advice}"), err=True)
        if not fleet.store.broadcasts.receipt(key):
            raise
    broadcast = send(key=key)  # the key has been used, so this only finds the first send
    announce(broadcast, waiting.as_json)
    pause(broadcast)
    return conclude(broadcast.report(waiting.ignore_late), waiting.as_json, began)
