from importlib import import_module
from typing import Any

import click

from distrib.cli.common import DURATION, common_options, load_config, print_json, print_outcome
from distrib.cli.output.tables import watched_table
from distrib.common.text import printable
from distrib.errors import UsageError


@click.command("watch")
@click.argument("patterns", metavar="TABLE...", nargs=-1)
@click.option("--list", "is_listing", is_flag=True, help="List the watched tables.")
@click.option("--remove", is_flag=True, help="Stop watching these tables.")
@click.option("--sql", is_flag=True, help="Print the SQL, and run none.")
@click.option("--wait", type=DURATION, default="30s", help="Try a busy table for this long (30s).")
@common_options
def command(
    patterns: tuple[str, ...], is_listing: bool, remove: bool, sql: bool, wait: float, as_json: bool
) -> int:
    """Make each write to these tables purge the tracked values that read them.

    TABLE is a name, SCHEMA.NAME, or a glob such as 'shop_*'. PostgreSQL only.
    """
    if is_listing and (patterns or remove or sql):
        raise UsageError("--list takes no tables and no other option")
    if not (is_listing or patterns):
        raise UsageError("name the tables, as in: distrib watch products 'shop_*'")
    config = load_config()
    with import_module("distrib.tracking.tables.watching").open_tables(config) as tables:
        if is_listing:
            states = tables.states()
            print_json(states) if as_json else click.echo(watched_table(states))
            return 0
        picked, passed = tables.pick(patterns, remove)
        for it in passed:
            click.echo(printable(f"Passed over {it.full_name}, which {it.refusal}."), err=True)
        if not (picked or remove):
            raise UsageError("none of these can be watched. Nothing was changed")
        if sql:
            script = tables.script(picked, remove)
            print_json({"sql": script}) if as_json else click.echo(script, nl=False)
            return 0
        busy = [it.full_name for it in tables.change(picked, remove, wait)]
        done = [it.full_name for it in picked if it.full_name not in busy]
        states = [it for it in tables.states() if it.table in done]
    _report(done, states, busy, remove, as_json)
    return 1 if busy else 0


def _report(
    done: list[str], states: list[Any], busy: list[str], remove: bool, as_json: bool
) -> None:
    if remove:
        line = f"Stopped watching {', '.join(done)}." if done else "Stopped watching no table."
        print_outcome(as_json, {"removed": done, "busy": busy}, line)
    elif as_json:
        print_json({"watched": states, "busy": busy})
    elif states:
        click.echo(watched_table(states))
    for name in busy:
        why = "a long transaction or a vacuum holds a lock on it. Run this again later"
        click.echo(printable(f"distrib: {name} was not changed: {why}"), err=True)
