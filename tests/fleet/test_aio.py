"""`AsyncFleet`, on a real event loop."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from distrib import AsyncFleet, Config, Fleet, UsageError
from distrib.registry.sql.connections.database import Database
from support.cluster import appends, gated
from support.nodes import catch_up
from support.purges import RECORDS_SCOPE, purged, wait_for_drain
from support.waiting import wait_for
from support.workers import worker


@pytest.fixture
def run(monkeypatch):
    """Runs a coroutine with one thread in the pool, and fails if the loop uses the register."""
    use = Database.use

    def use_off_the_loop(database, work):
        assert asyncio._get_running_loop() is None, "this blocks the loop"
        return use(database, work)

    async def with_one_thread(coroutine):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        return await asyncio.wait_for(coroutine, 60)

    monkeypatch.setattr(Database, "use", use_off_the_loop)
    return lambda coroutine: asyncio.run(with_one_thread(coroutine))


def test_it_has_each_method_of_a_fleet_with_the_same_parameters():
    for name, method in inspect.getmembers(Fleet, inspect.isfunction):
        if not name.startswith("_"):
            twin = getattr(AsyncFleet, name)
            assert inspect.iscoroutinefunction(twin)
            assert inspect.signature(twin).parameters == inspect.signature(method).parameters


def test_waits_hold_no_thread_and_a_stream_of_purges_never_blocks_the_loop(sqlite_cluster, run):
    node = catch_up(sqlite_cluster.node(handlers=RECORDS_SCOPE | {"slow": gated()}))
    wait_for_drain(sqlite_cluster)
    threads = set()

    async def play():
        async with AsyncFleet.from_config(sqlite_cluster.config) as fleet:
            slow, reported = await fleet.broadcast("slow"), asyncio.Event()

            def progress(report):
                threads.add(threading.current_thread())
                reported.set()

            waits = [asyncio.create_task(slow.wait(progress=progress)) for _ in range(3)]
            await reported.wait()
            waits.pop().cancel()
            stream = [await fleet.purge(tags=f"t{n}") for n in range(20)]
            assert (await stream[-1].wait(30)).ok
            assert not (await slow.wait(0)).done
            node.open_gate()
            assert [it.ok for it in await asyncio.gather(*waits)] == [True, True]
            assert (await (await fleet.find(slow.id)).report()).ok
            assert [it.id for it in await fleet.nodes()] == slow.targets == [node.id]

    run(play())
    assert threads == {threading.main_thread()}
    wait_for(lambda: purged(node) == {f"t{n}" for n in range(20)})


def test_purges_and_tasks_are_sent_only_if_the_transaction_commits(cluster, run, tmp_path):
    node = worker(cluster, job=appends("{n}", args={"n": {}}), **RECORDS_SCOPE)
    catch_up(node)  # or its first clear may cover the purge
    drivers = {
        "sqlite": "sqlite+aiosqlite",
        "postgresql": "postgresql+psycopg",
        "mysql": "mysql+aiomysql",
    }
    scheme, _, rest = cluster.url.partition(":")
    engine = create_async_engine(f"{drivers[scheme]}:{rest}")
    other = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/other.db")
    settings = {"register": {"url": cluster.url}, "security": {"signing_key": cluster.signing_key}}
    (queue,) = cluster.fleet.served_queues()

    async def play():
        async with AsyncFleet(Config.from_mapping(settings)) as fleet:
            async with AsyncSession(engine) as session:
                await fleet.submit("job", {"n": "dropped"}, queue=queue, within=session)
                await fleet.purge(tags="dropped", within=session)
                await session.rollback()
            async with engine.begin() as connection:
                await fleet.purge(tags=iter(["100%s", ":é"]), within=connection)
                task = await fleet.submit("job", {"n": "kept"}, queue=queue, within=connection)
            assert (await task.wait(30)).ok
            async with other.begin() as connection:
                with pytest.raises(UsageError, match="another database"):
                    await fleet.purge(tags="a", within=connection)
            with pytest.raises(UsageError, match=r"not .*AsyncEngine"):
                await fleet.purge(tags="a", within=engine)
        await asyncio.gather(engine.dispose(), other.dispose())

    run(play())
    assert node.lines() == ["kept"]
    wait_for(lambda: purged(node) == {"100%s", ":é"})
