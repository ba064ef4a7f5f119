import click

from distrib.cli.common import config_option, format_table, json_option, open_fleet, print_json
from distrib.text import printable


@click.command("nodes")
@click.option("--all", "lost_too", is_flag=True, help="Also those whose registration has expired.")
@json_option
@config_option
def command(lost_too: bool, as_json: bool) -> None:
    """List the registered nodes."""
    nodes = open_fleet().nodes(all=lost_too)
    if as_json:
        print_json(nodes)
    elif not nodes:
        click.echo("No node is registered: start `distrib agent`.", err=True)
    else:
        rows = [
            [it.id, it.state, ",".join(f"{key}={value}" for key, value in it.labels.items())]
            for it in nodes
        ]
        click.echo(format_table(["ID", "STATE", "LABELS"], rows))
        for node in nodes:
            if node.clone_of:
                click.echo(printable(f"{node.id}: another machine has its id, {node.clone_of}"))
            for problem in node.problems:
                click.echo(printable(f"{node.id}: {problem}"))
