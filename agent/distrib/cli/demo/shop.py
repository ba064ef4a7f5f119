"""The demo's database and processes: three nodes, each with an agent and two workers."""

import sqlite3
import subprocess
from contextlib import suppress

from distrib.cli.demo.stage import Stage
from distrib.fleet.client import Fleet
from distrib.registry.sql.migrate import migrate

NODES = ("web-1", "web-2", "web-3")
WORKERS = 2
PRODUCT = 42
_CONFIG = """\
register.url = "sqlite:///shop.db"
instance = {{ id = "{name}", state_dir = "state" }}
handlers.clearCache.steps = [
  {{ clear = ["{name}"], on_purge = "skip" }},
  {{ memory = "{name}.memory" }},
]
"""


class Shop:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.folder = stage, stage.folder
        folder = stage.folder
        self._workers: dict[str, list[subprocess.Popen[str]]] = {name: [] for name in NODES}
        for name in NODES:
            (folder / name).mkdir()
            (folder / f"{name}.toml").write_text(_CONFIG.format(name=name))
        migrate("sqlite:///shop.db", folder)
        self.fleet = Fleet.from_config(folder / "web-1.toml")
        self.database = sqlite3.connect(folder / "shop.db", timeout=30)

    def open(self, price: int) -> None:
        with self.database:
            self.database.execute("CREATE TABLE products (id INTEGER PRIMARY KEY, price INTEGER)")
            self.database.execute("INSERT INTO products VALUES (?, ?)", [PRODUCT, price])
        for name in NODES:
            files = f"{self.folder}/shop.db", f"{self.folder}/{name}.memory"
            for _ in range(WORKERS):
                self._workers[name].append(self.stage.spawn("distrib.cli.demo.worker", *files))
        # web-3 comes last, so that the table of purges needs no new reader when it stops.
        self.stage.start_agents(*NODES[:-1])
        self.stage.start_agents(NODES[-1])

    def answers(self) -> dict[str, list[str]]:
        """What each worker serves now, such as "12 cached"."""
        return {name: list(map(_ask, workers)) for name, workers in self._workers.items()}

    def close(self) -> None:
        self.database.close()
        self.fleet.close()


def _ask(worker: "subprocess.Popen[str]") -> str:
    assert worker.stdin and worker.stdout
    with suppress(BrokenPipeError):
        print(PRODUCT, file=worker.stdin, flush=True)
    return str(worker.stdout.readline()).strip() or "no answer"
