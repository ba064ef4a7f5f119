"""What a run logs through a queue belongs to its own output."""

from __future__ import annotations

import sys
import threading
import time
from typing import Any


def find_listeners() -> list[Any]:
    """The running `QueueListener`s that have a queue to themselves. Stopping one whose queue is
    shared, also with other processes, may never end."""
    if not (handlers := sys.modules.get("logging.handlers")):
        return []
    import queue

    targets = (getattr(it, "_target", None) for it in threading.enumerate())
    owners = (getattr(it, "__self__", None) for it in targets)
    listeners: list[Any] = [it for it in owners if isinstance(it, handlers.QueueListener)]
    queues = [getattr(it, "queue", None) for it in listeners]
    return [
        listener
        for listener, own in zip(listeners, queues)  # noqa: B905
        if isinstance(own, (queue.Queue, queue.SimpleQueue)) and queues.count(own) == 1
    ]


def flush(listener: Any) -> None:
    """It has a new thread afterwards."""
    import queue

    while listener._thread and listener._thread.is_alive():
        try:
            listener.stop()
        except queue.Full:
            time.sleep(0.005)
        else:
            listener.start()
            return
