"""A demo's temporary folder and its processes."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from distrib.config import OVERRIDES, Config
from distrib.daemon.node.readiness import wait_until_ready


class DemoFailedError(Exception):
    pass


class Stage:
    """Each node's config is `NAME.toml` in the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._agents: dict[str, subprocess.Popen[str]] = {}
        self._processes: list[subprocess.Popen[str]] = []

    def start_agents(self, *names: str) -> None:
        configs = [Config(self.folder / f"{it}.toml") for it in names]
        for name, config in zip(names, configs, strict=True):
            self._agents[name] = self.spawn("distrib", "agent", "-c", str(config.path))
        self.wait_for(
            lambda: not any(wait_until_ready(it, 0) for it in configs), "the agents did not start"
        )

    def stop_agent(self, name: str) -> None:
        self._processes.remove(agent := self._agents.pop(name))
        agent.terminate()
        agent.communicate()

    def spawn(self, module: str, *arguments: str, log: str = "log") -> "subprocess.Popen[str]":
        with open(self.folder / log, "ab") as file:
            process = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def wait_for(self, condition: Callable[[], bool], problem: str, log: str = "log") -> None:
        deadline = time.monotonic() + 60
        while not condition():
            if time.monotonic() > deadline or any(it.poll() for it in self._processes):
                raise DemoFailedError(f"{problem}:\n{(self.folder / log).read_text()}")
            time.sleep(0.01)

    def close(self) -> None:
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            with suppress(BrokenPipeError):
                process.communicate()


def perform(play: Callable[[Stage], None]) -> int:
    """Returns the exit code."""
    # The demo must never reach the user's real fleet, nor pass for a systemd service.
    for name in (*OVERRIDES, "NOTIFY_SOCKET", "CREDENTIALS_DIRECTORY"):
        os.environ.pop(name, None)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    with TemporaryDirectory(prefix="distrib-demo-") as folder:
        stage = Stage(Path(folder))
        try:
            play(stage)
        except DemoFailedError as error:
            click.echo(f"distrib: {error}", err=True)
            return 1
        finally:
            stage.close()
    return 0
