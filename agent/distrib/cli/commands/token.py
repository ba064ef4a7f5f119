import json
from typing import Any

import click

from distrib.cli.common import json_option, print_json
from distrib.common import limits
from distrib.errors import UsageError


@click.command("token")
@click.argument("name")
@click.option("--handler", "handlers", multiple=True, metavar="NAME", help="May broadcast this.")
@click.option("--read", multiple=True, metavar="TOPIC", help="May read here and below.")
@click.option("--write", multiple=True, metavar="TOPIC", help="May send and remove here and below.")
@click.option("--register", "registers", multiple=True, metavar="NAME", help="[the config's]")
@click.option("--store", "stores", multiple=True, metavar="NAME", help="From [stores].")
@click.option("--monitor", is_flag=True, help="May read the metrics and the nodes.")
@click.option("--audit", is_flag=True, help="May see all commands, with arguments and output.")
@json_option
def command(name: str, monitor: bool, audit: bool, as_json: bool, **lists: Any) -> None:
    """Make a token for `distrib serve`, and its config.

    The config goes to stdout and the token to stderr. Options may be repeated.
    """
    import msgspec

    from distrib.connector.tokens import Token, hash_of, make_secret

    limits.check_id("token name", name)
    secret = make_secret()
    token = Token(
        hash_of(secret), monitor=monitor, audit=audit, **{k: list(v) for k, v in lists.items()}
    )
    if not (token.handlers or token.read or token.write or monitor or audit):
        raise UsageError(
            "it would allow nothing: give --handler, --read, --write, --monitor or --audit"
        )
    settings = (f"{key} = {_toml(value)}\n" for key, value in msgspec.to_builtins(token).items())
    config = f"\n[connector.tokens.{_toml(name)}]\n{''.join(settings)}"
    if as_json:
        print_json({"name": name, "token": secret, "config": config})
    else:
        click.echo(config, nl=False)
        click.echo(f"\nThe token, which is stored nowhere: {secret}", err=True)


def _toml(value: object) -> str:
    """In ASCII: a config is UTF-8, whatever the terminal's encoding is."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char < "\x7f" else f"\\U{ord(char):08x}" for char in text)
