import gc
import os
import sys

import click

from distrib.cli.common import config_option, load_config
from distrib.cli.reaper import fork_under_reaper


@click.command("agent")
@config_option
def command() -> int:
    """Run this node's agent in the foreground."""
    if os.getpid() == 1:
        fork_under_reaper()
    config = load_config()
    # structlog imports rich wherever it finds it, which costs every agent megabytes.
    sys.modules["rich"] = None  # type: ignore[assignment]
    from distrib.daemon.service import serve

    del sys.modules["rich"]
    gc.freeze()
    gc.set_threshold(10_000)
    return serve(config)
