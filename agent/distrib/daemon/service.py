"""The process around the agent: its signals."""

import signal

from distrib.config import Config
from distrib.daemon.agent import Agent
from distrib.logs import make_logger


def serve(config: Config) -> int:
    """Run an agent in this process's main thread. Returns the exit code."""
    agent = Agent(config, make_logger())
    # Any thread may receive a signal; this makes sure that the main one wakes to handle it.
    signal.set_wakeup_fd(agent.mailbox.writer, warn_on_full_buffer=False)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: agent.mailbox.post(agent.stop))
    agent.run()
    return 0
