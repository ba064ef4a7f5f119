"""A `clear` handler without an agent, and folders for it to clear."""

from distrib.config.settings import Table
from distrib.handlers import HandlerTable, Host


class Node:
    def __init__(self, folder):
        self.folder, self.cache, self.state = folder, folder / "cache", folder / "state"
        self.cache.mkdir(exist_ok=True)
        self.state.mkdir(0o700, exist_ok=True)
        self.problems = {}
        self.host = Host(folder, self.state, "web-1", [], self.problems.__setitem__)

    def table(self, **keys):
        table = Table({"clear": ["cache"], **keys}, self.folder)
        return HandlerTable({"clearCache": table}, self.host)

    def clear(self, **keys):
        return self.table(**keys)["clearCache"].invoke({}, "id").run()

    def check(self, **keys):
        return self.table(**keys)["clearCache"].check()

    def sweep(self):
        # `close` waits only so long, and on a busy machine a sweep gets little of the CPU.
        while self.host.sweeper._thread:
            self.host.sweeper.close()


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("old")


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
