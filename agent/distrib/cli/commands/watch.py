from importlib import import_module

import click

from distrib.cli.common import DURATION, common_options, load_config, print_json, print_outcome
from distrib.cli.output.tables import watched_table
from distrib.common.text import printable
from distrib.errors import SetupError, UsageError

_BUSY = "a long transaction or a vacuum holds a lock on it. Run this again later"
_RIGHTS = (
    "log in as a table's owner, with INSERT on distrib_purges and CREATE on the schema of that, "
    "or give the output of --sql to an administrator"
)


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
        unchanged = tables.change(picked, remove, wait)
        done = {it.full_name for it in picked} - {it.table for it in unchanged}
        states = [it for it in tables.states() if it.table in done]
    busy = [it.table for it in unchanged if not it.denial]
    denied = {it.table: it.denial for it in unchanged if it.denial}
    left = {"busy": busy, "denied": list(denied)}
    if remove:
        line = f"Stopped watching {', '.join(sorted(done)) or 'no table'}."
        print_outcome(as_json, {"removed": sorted(done), **left}, line)
    elif as_json:
        print_json({"watched": states, **left})
    elif states:
        click.echo(watched_table(states))
    for name, why in (dict.fromkeys(busy, _BUSY) | denied).items():
        click.echo(printable(f"distrib: {name} was not changed: {why}"), err=True)
    if denied:
        raise SetupError(_RIGHTS)
    return 1 if busy else 0
