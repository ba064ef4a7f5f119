"""What an agent costs its machine, with all of its threads and child processes."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

_SETTLE_SECONDS = 1
_IDLE_SECONDS = 15


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def resident_mib(pid):
    return sum(process.memory_info().rss for process in family(pid)) / 2**20


def nanoseconds_by_thread(pids):
    """From schedstat, as the usual counters' 10 ms ticks are too coarse for an idle process."""
    spent = {}
    for process in (member for pid in pids for member in family(pid)):
        for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
            with suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended
                spent[path] = int(path.read_text().split()[0])
    return spent


def idle_percent(pids):
    """The mean agent's share of one core. A thread that ends meanwhile is not counted."""
    time.sleep(_SETTLE_SECONDS)
    before, started = nanoseconds_by_thread(pids), time.monotonic_ns()
    time.sleep(_IDLE_SECONDS)
    after, elapsed = nanoseconds_by_thread(pids), time.monotonic_ns() - started
    spent = sum(total - before.get(thread, 0) for thread, total in after.items())
    return 100 * spent / elapsed / len(pids)
