import click

from distrib.cli.common import (
    common_options,
    load_config,
    print_json,
    print_outcome,
)
from distrib.errors import UsageError


@click.command("migrate")
@click.option("--sql", is_flag=True, help="Print the SQL for an empty database, and run none.")
@click.option("--since", type=int, metavar="N", help="With --sql: only the upgrade from schema N.")
@common_options
def command(sql: bool, since: int | None, as_json: bool) -> None:
    """Create the tables, or bring them up to this version."""
    if since is not None and not sql:
        raise UsageError("--since needs --sql: without it, migrate finds the schema by itself")
    config = load_config()
    from distrib.registry.sql.connections.address import Address
    from distrib.registry.sql.migrate import migrate, migration_sql
    from distrib.registry.sql.versions import CURRENT

    Address.from_config(config)  # checks the URL, with an error that names where it was set
    if since is not None and not 0 <= since <= CURRENT:
        raise UsageError(f"--since takes the number in the table distrib_schema, up to {CURRENT}")
    if sql:
        script = migration_sql(config.url, config.folder, since or 0)
        print_json({"sql": script}) if as_json else click.echo(script, nl=False)
        return
    changed = migrate(config.url, config.folder)
    line = f"Migrated to schema {CURRENT}." if changed else "The tables are up to date."
    print_outcome(as_json, {"schema": CURRENT, "changed": changed}, line)
