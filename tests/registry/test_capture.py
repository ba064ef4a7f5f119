import logging
import multiprocessing
import subprocess
import sys

import pytest
import structlog

from distrib import LogHandler, LogProcessor, Registry, UsageError
from distrib.registry.sql.migrate import migrate
from support.waiting import wait_for


def logger_to(registry, **options):
    logger = logging.Logger("shop")
    logger.addHandler(handler := LogHandler(registry.register("logs"), "/app/", **options))
    return logger, handler


def entries(registry):
    register = registry.register("logs")
    register.subscribe("/app/")
    return register.read(poll_limit=1, msg_limit=0)


def test_logs_are_read_back_later(store_url):
    with Registry(store_url) as registry:
        logger, handler = logger_to(registry, level="INFO")
        logger.debug("below the level")
        logger.warning("%d left \0 \udcff", 3)
        logger.info("🍺")
        assert handler.drain()

        processor = LogProcessor(registry.register("logs"), "/app/")
        log = structlog.wrap_logger(structlog.ReturnLogger(), [processor, lambda _, __, e: str(e)])
        try:
            raise KeyError("sku")
        except KeyError:
            assert "'order': 7" in log.exception("failed", order=7, ratio=float("nan"))
        assert processor.drain()
        first, beer, second = entries(registry)
    assert beer["msg"] == ("\\U0001f37a" if store_url.startswith("modx+mysql") else "🍺")
    assert (first["level"], first["msg"]) == ("WARNING", "3 left \0 \\udcff")
    assert (first["def"], first["file"]) == ("shop", __file__)
    assert (second["level"], second["fields"]) == ("ERROR", {"order": 7, "ratio": "nan"})
    assert second["msg"].startswith("failed\nTraceback") and "KeyError: 'sku'" in second["msg"]


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
@pytest.mark.parametrize("outage", ["pause", "refuse"])
def test_logging_goes_on_while_the_register_is_away(url, proxy, outage):
    migrate(url)
    with Registry(proxy.url_for(url)) as registry:
        logger, handler = logger_to(registry, buffer=10)
        getattr(proxy, outage)()
        for number in range(100):
            logger.info("%d", number)
        assert not handler.drain(0.1)
        proxy.resume() if outage == "pause" else proxy.refuse(False)
        assert handler.drain(30)
        texts = [entry["msg"] for entry in entries(registry)]
    kept = [int(text) for text in texts if text.isdigit()]
    dropped = sum(int(text.split()[0]) for text in texts if "were dropped" in text)
    assert kept == sorted(set(kept)) and kept[-10:] == list(range(90, 100))
    assert dropped == 100 - len(kept) >= 80


def test_a_commit_whose_answer_is_lost_is_not_doubled(postgresql_url, proxy):
    migrate(postgresql_url)
    with Registry(proxy.url_for(postgresql_url)) as registry:
        logger, handler = logger_to(registry)
        proxy.cut_after(b"marker", forward=True)
        logger.info("marker")
        assert handler.drain(30)
        assert [entry["msg"] for entry in entries(registry)] == ["marker"]


def test_forks_store_their_own_entries_and_not_the_parents(store_url):
    with Registry(store_url) as registry:
        logger, handler = logger_to(registry)
        for number in range(3):
            logger.info("parent %d", number)
            fork = multiprocessing.get_context("fork")
            (child := fork.Process(target=logger.info, args=[f"child {number}"])).start()
            wait_for(lambda child=child: child.exitcode == 0)
        assert handler.drain()
        texts = sorted(entry["msg"] for entry in entries(registry))
    assert texts == [f"{who} {number}" for who in ("child", "parent") for number in range(3)]


def test_the_last_entries_are_stored_at_exit(sqlite_url):
    program = (
        "import distrib, logging, sys\n"
        "register = distrib.Registry(sys.argv[1]).register('logs')\n"
        "logging.basicConfig(handlers=[distrib.LogHandler(register, '/app/')])\n"
        "logging.error('bye')"
    )
    with Registry(sqlite_url) as registry:
        subprocess.run([sys.executable, "-c", program, sqlite_url], check=True)
        assert [entry["msg"] for entry in entries(registry)] == ["ERROR:root:bye"]
        with pytest.raises(UsageError, match="buffer"):
            logger_to(registry, buffer=0)
