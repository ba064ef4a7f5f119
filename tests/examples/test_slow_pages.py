"""A page that began before a purge goes too, if it is stored within a minute of it."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from distrib.config.settings import Table
from distrib.fleet.model.scopes import EVERYTHING, Scope
from distrib.handlers import HandlerTable, Host
from distrib.handlers.kinds.caches import due_repeats, repeating
from distrib.handlers.kinds.caches.due_repeats import DueRepeats
from distrib.handlers.runtime import helper
from support.waiting import wait_for


@pytest.fixture(params=["nginx", "varnish"])
def keys(request, site, origin):
    if request.param == "varnish":
        site.start_varnish(origin=origin)
        return {"varnish": f"http://127.0.0.1:{site.control_port}"}
    site.start_nginx(
        http=f"""proxy_cache_path pages keys_zone=z:1m;
        server {{
            listen 127.0.0.1:{site.port}; proxy_cache z; proxy_cache_valid 200 1h;
            location / {{ proxy_pass http://127.0.0.1:{origin.port}; }}
        }}"""
    )
    return {"nginx": str(site.folder / "pages"), "config": str(site.folder / "main.conf")}


@pytest.fixture
def agent(tmp_path, monkeypatch):
    """Starts a handler `at` that second by the wall clock, on the last one's state folder.

    Gives it and what it reports. Each has a copy of the folder, so that none shares memory.
    """
    states = []

    @contextmanager
    def agent(keys, at=0):
        offset = 1e9 + at - time.monotonic()
        clock = SimpleNamespace(time=lambda: time.monotonic() + offset, monotonic=time.monotonic)
        monkeypatch.setattr(due_repeats, "time", clock)
        states.append(tmp_path / f"state{len(states)}")
        if len(states) > 1:
            shutil.copytree(*states[-2:])
        reports = []
        host = Host(tmp_path, states[-1], "web-1", [], lambda _, it: reports.append(it))
        with closing(host):
            handler = HandlerTable({"it": Table(keys, tmp_path)}, host)["it"]
            handler.start()
            yield handler, reports

    return agent


def test_by_default_a_page_of_a_minute_goes_even_across_restarts(
    site, origin, keys, agent, purge, monkeypatch
):
    monkeypatch.setattr(repeating, "_LONGEST_STOP", 0)
    site.page("other")
    asked, answers = threading.Semaphore(0), {10: threading.Event(), 60: threading.Event()}
    waiting = list(answers.values())

    def compute():
        answer = waiting.pop(0)
        asked.release()
        answer.wait(30)

    with ThreadPoolExecutor() as pool:
        origin.before_answer, pages = compute, {}
        for seconds in answers:
            pages[seconds] = pool.submit(site.page, f"slow/{seconds}")
            assert asked.acquire(timeout=30)
        origin.version, origin.before_answer = "new", lambda: None
        with agent(keys) as (handler, _):
            assert purge(handler, urls=["/slow/*"]).status == "ok"
        with agent(keys, at=5) as (_, reports):
            wait_for(lambda: reports)
        for seconds, answer in answers.items():
            answer.set()
            assert (pages[seconds].result(), site.page(f"slow/{seconds}")) == ("old", "old")
            with agent(keys, at=seconds + 6):
                wait_for(lambda: site.page(f"slow/{seconds}") == "new")  # noqa: B023
    assert site.page("other") == "old"


def test_a_stop_waits_only_for_the_first_repeat_and_keeps_the_rest(tmp_path, agent, purge):
    (tmp_path / "pages").mkdir()
    keys = {"nginx": "pages", "again_after": 0.1}
    with agent(keys) as (handler, reports):
        purge(handler, ["a"])
    assert reports == [None]
    with agent(keys, at=61) as (_, reports):
        pass
    assert reports == [None]
    with agent(keys, at=122) as (_, reports):
        pass
    assert reports == []


def test_a_stop_cuts_short_a_repeat_that_hangs_and_keeps_it(tmp_path, agent, purge, monkeypatch):
    monkeypatch.setattr(repeating, "_STOP_GRACE", 0.5)
    (tmp_path / "pages").mkdir()
    keys = {"nginx": "pages", "again_after": 13}  # which leaves two repeats
    with agent(keys) as (handler, _):
        purge(handler, ["a"])
    monkeypatch.setattr(repeating, "_LONGEST_STOP", 0)
    with monkeypatch.context() as patch:
        patch.setattr(helper, "_CHILD", ("sh", "-c", "exec sleep 600"))
        with agent(keys, at=100) as (_, reports):
            pass
    assert "no answer" in reports[0]
    with agent(keys, at=200) as (_, reports):
        wait_for(lambda: reports == [None])


def test_a_repeat_that_fails_is_reported_and_tried_again(tmp_path, agent, purge):
    with agent({"nginx": "pages", "again_after": 0.1}) as (handler, reports):
        assert purge(handler, ["a"]).status == "failed"
        wait_for(lambda: reports)
        assert reports[0].startswith("cannot purge")
        (tmp_path / "pages").mkdir()
        wait_for(lambda: reports[-1] is None)


def test_only_the_last_purge_of_a_name_is_repeated_even_after_a_torn_write(tmp_path):
    due = DueRepeats(path := tmp_path / "repeats", 300)
    with due.changed:
        due.add(Scope(urls=("/gone",)), [0])
        due.add(EVERYTHING, [200])
        due.add(Scope(("a", "b")), [0])
        path.write_bytes(path.read_bytes() + b'\n{"scope":{"ta')
        due.add(Scope(("b",)), [100])
    for it in due, DueRepeats(path, 300):
        taken = [it.take(time.monotonic() + seconds) for seconds in (50, 150, 250, 350)]
        assert taken == [Scope(("a",)), Scope(("b",)), EVERYTHING, None]


def test_the_file_stays_small_and_keeps_what_is_due(tmp_path):
    due = DueRepeats(path := tmp_path / "repeats", 300)
    with due.changed:
        due.add(Scope(("slow",)), [100])
        for number in range(1500):
            due.add(Scope((str(number),)), [0])
            due.take(now := time.monotonic())
            due.note_done(now)
    assert len(path.read_bytes().splitlines()) < 1100
    assert "slow" in DueRepeats(path, 300).take(time.monotonic() + 150).tags
