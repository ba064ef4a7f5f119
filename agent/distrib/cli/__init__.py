"""The command line. Each command's module is imported only when that command is used."""

import gc
import os
import sys
from importlib import import_module
from typing import NoReturn

import click

from distrib import __version__
from distrib.cli.groups import Group
from distrib.cli.output.streams import OutputError, prepare_streams
from distrib.common.signals import hold_signals, release_signals
from distrib.common.text import did_you_mean, printable
from distrib.errors import DistribError

_COMMANDS = [
    "init",
    "join",
    "agent",
    "broadcast",
    "purge",
    "watch",
    "submit",
    "status",
    "logs",
    "retry",
    "resume",
    "cancel",
    "nodes",
    "history",
    "retained",
    "forget",
    "ready",
    "reload",
    "send",
    "read",
    "exchange",
    "publish",
    "serve",
    "token",
    "doctor",
    "migrate",
    "keygen",
    "demo",
    "completion",
]


class _Commands(Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in _COMMANDS:
            command: click.Command = import_module(f"distrib.cli.commands.{name}").command
            return command
        if ctx.resilient_parsing:
            return None
        raise click.UsageError(f"no command {name!r}{did_you_mean(name, _COMMANDS)}", ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="distrib %(version)s")
@click.option("--config", "-c", metavar="PATH", help="The config file.")
@click.pass_context
def distrib(context: click.Context, config: str | None) -> None:
    """Run a command on every node of a fleet through the database you already have."""
    context.obj = config
    if context.invoked_subcommand == "agent":
        hold_signals()  # also if `main` was called directly
    else:
        release_signals()


def main() -> NoReturn:
    _run(sys.argv[1:])


def broadcast_main() -> NoReturn:
    _run(["broadcast", *sys.argv[1:]])


def _run(arguments: list[str]) -> NoReturn:
    # Imports leave no garbage, yet collections during them take a quarter of a command's time.
    gc.set_threshold(400_000)
    prepare_streams()
    os._exit(_exit_code(arguments))  # skips the interpreter's teardown, another quarter


def _exit_code(arguments: list[str]) -> int:
    try:
        return distrib.main(arguments, "distrib", standalone_mode=False) or 0
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "distrib"
        message = error.format_message()
        if isinstance(error, click.NoSuchOption) and command.endswith(("broadcast", "submit")):
            message += " A handler's arguments are written KEY=VALUE."
        return _fail(f"{message} (see `{command} --help`)", 2)
    except DistribError as error:
        return _fail(str(error), error.exit_code)
    except OutputError as error:
        return 1 if error.reader_has_gone else _fail(str(error), 1)
    except (click.Abort, KeyboardInterrupt):
        return 130
    except UnicodeEncodeError as error:  # Python keeps undecodable bytes as lone surrogates
        # Show only the bad bytes: the text around them may be a password.
        bad = error.object[error.start : error.end]
        return _fail(f"an argument, path or variable is not UTF-8 text: it holds {bad!a:.60}", 2)
    except (OSError, RuntimeError) as error:
        if problem := _missing_folder(error):
            return _fail(problem, 2)
        if isinstance(error, OSError):
            return _fail(str(error), 1)
        raise


def _missing_folder(error: Exception) -> str | None:
    """Explains a missing home or working folder, for which Python's errors name no fix."""
    if isinstance(error, RuntimeError) and os.path.expanduser("~") == "~":
        return "this user has no home folder: set HOME, or instance.state_dir"
    try:
        os.getcwd()
    except FileNotFoundError:
        return "the working folder has been deleted: change to another"
    return None


def _fail(message: str, code: int) -> int:
    click.echo(f"distrib: {printable(message)}", err=True)
    return code
