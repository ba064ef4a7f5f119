"""A PgQueuer worker with default settings, on asyncpg and uvloop, whose task does nothing."""

import sys

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Queries, QueueManager


async def main(url):
    manager = QueueManager(Queries(AsyncpgDriver(await asyncpg.connect(url))))

    @manager.entrypoint("noop")
    async def noop(job):
        pass

    await manager.run()


uvloop.run(main(sys.argv[1]))
