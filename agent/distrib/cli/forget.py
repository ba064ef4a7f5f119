import click

from distrib.cli.common import config_option, json_option, open_fleet, print_json


@click.command("forget")
@click.argument("instance")
@json_option
@config_option
def command(instance: str, as_json: bool) -> None:
    """Stop expecting a node that is not coming back."""
    open_fleet().forget(instance)
    print_json({"forgotten": instance}) if as_json else click.echo(f"Forgot {instance}.")
