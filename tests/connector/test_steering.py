"""A broadcast's view and its forms, on each database.

The nodes are registrations whose results the tests store, so that a fleet is large and quick.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from html import unescape
from urllib.parse import urlencode

import msgspec
import pytest

from connector.browser import Session
from connector.conftest import Connector
from distrib.fleet.control.rollouts import Rollout
from distrib.fleet.model.instances import FORMAT, Registration
from distrib.fleet.model.results import Result
from distrib.fleet.store import topics
from distrib.fleet.store.outputs import Tail
from distrib.fleet.store.results import result_draft
from distrib.registry.store import FOREVER, Draft
from support.cluster import Cluster

NAMES = [f"web-{number}" for number in range(1, 51)]


class Desk:
    """Somebody who is signed in to a fleet of 50."""

    def __init__(self, cluster):
        self.fleet, self.store = cluster.fleet, cluster.fleet.store
        body = msgspec.json.encode(Registration(FORMAT, 3600, handlers=["slow", "deploy"]))
        nodes = [Draft([topics.INSTANCES], it, body, 0, FOREVER, owner="me") for it in NAMES]
        self.store.sql.put(nodes)
        self.session = Session(Connector(cluster), "ci")

    def answer(self, sent, status="ok", **fields):
        """For every node to which it has been released."""
        messages, now = self.store.messages.of(sent.record, sent.targets), datetime.now(UTC)
        results = [Result(it, status, started=now, **fields) for it in messages]
        self.store.sql.put([result_draft(sent.id, it, FOREVER) for it in results])
        self.store.sql.remove(list(messages.values()))
        if sent.record.plan:
            Rollout(self.store, sent.record).advance()

    def open(self, path):
        answer = self.session.ask(path)
        assert answer.status == 200, answer.data
        return answer.data

    def view(self, sent):
        return self.open(f"/activity/{sent.id}")

    def forms(self, sent):
        """By action, the fields that a browser would send."""
        forms = re.findall("<form.*?</form>", self.view(sent), re.DOTALL)
        fields = [dict(re.findall(r'"hidden" name="(\w+)" value="(.*?)"', it)) for it in forms]
        return {it["action"]: it for it in fields if "action" in it}

    def press(self, sent, form):
        answer = self.session.ask(f"/activity/{sent.id}", form)
        assert answer.status == 303, answer.data
        return answer.headers["Location"]

    def press_at_once(self, sent, form):
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(self.press, [sent] * 3, [form] * 3))

    def acts(self, sent):
        return [it.verb for it in self.store.audit.acts(sent.id)]

    def rest(self, page, words):
        """The page behind the link that has these words."""
        return self.open(unescape(re.search(f'href="([^"]+)">{words}<', page)[1]))


def text_of(page, id):
    element = re.search(rf'<(\w+) id="{id}".*?</\1>', page, re.DOTALL)[0]
    return " ".join(unescape(re.sub("<.*?>", "", element)).split())


@pytest.fixture(scope="module", params=["sqlite", "postgres", "mariadb"])
def desk(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering")
    server = request.param != "sqlite" and request.getfixturevalue(request.param)
    url = server.create_database() if server else f"sqlite:///{folder}/distrib.db"
    with Cluster(folder, url) as cluster:
        yield Desk(cluster)
    if server:
        server.drop_database(url)


def test_resume_opens_only_the_gate_that_it_was_shown(desk):
    sent = desk.fleet.broadcast("slow", to=NAMES[:3], batch=1, pause="manual")
    desk.answer(sent)
    assert "Somebody is needed. Wave 2 of 3" in text_of(desk.view(sent), "needed")
    resume = desk.forms(sent)["resume"]
    assert sorted("stale" in it for it in desk.press_at_once(sent, resume)) == [False, True, True]
    desk.answer(sent)
    notice = text_of(desk.open(desk.press(sent, resume)), "stale")
    assert re.search("It was resumed .* by token:ci. It is now paused, at wave 2 of 3", notice)
    assert (sent.report().rollout.wave, desk.acts(sent)) == (2, ["resumed"])
    desk.press(sent, desk.forms(sent)["resume"])
    assert (sent.report().rollout.wave, list(desk.forms(sent))) == (3, ["cancel"])


def test_pause_and_resume_within_a_wave_happen_once_and_leave_its_gate_shut(desk):
    sent = desk.fleet.broadcast("slow", to=NAMES[:3], batch=1, pause="manual")
    pause = desk.forms(sent)["pause"]
    desk.press_at_once(sent, pause)
    resume = desk.forms(sent)["resume"]
    desk.press(sent, resume)
    assert "stale" in desk.press(sent, pause)
    assert sent.report().rollout.state == "running"
    desk.answer(sent)
    assert "stale" in desk.press(sent, resume)
    assert (sent.report().rollout.wave, desk.acts(sent)) == (1, ["paused", "resumed"])


def test_a_retry_is_sent_once_and_then_linked_instead_of_offered(desk):
    sent = desk.fleet.broadcast("slow", to="web-1")
    desk.answer(sent, "failed")
    form = desk.forms(sent)["retry"]
    desk.press_at_once(sent, form)
    (retry,) = map(desk.fleet.find, set(sent.retries()))
    desk.answer(retry, "failed")
    assert "It was retried" in text_of(desk.open(desk.press(sent, form)), "stale")
    assert retry.retries() == []
    last = desk.fleet.find(desk.press(retry, desk.forms(retry)["retry"]).rpartition("/")[2])
    desk.answer(last)
    assert [desk.forms(it) for it in (sent, retry, last)] == [{}] * 3
    assert text_of(desk.view(sent), "retried").endswith("The newest retry is ok")
    assert f'href="/activity/{last.id}">The newest' in desk.view(sent)


def test_a_retry_names_the_nodes_that_it_leaves_to_an_earlier_attempt(desk):
    sent = desk.fleet.broadcast("slow", to=NAMES[:2])
    desk.store.sql.put([result_draft(sent.id, Result("web-1", "failed"), FOREVER)])
    notice = text_of(desk.view(desk.fleet.retry(sent.id)), "behind")
    assert notice.endswith("an earlier attempt or to catch up on this release: web-2")


def test_an_old_cancel_form_leaves_a_later_retry_alone(desk):
    sent = desk.fleet.broadcast("slow", to="web-1")
    cancel = desk.forms(sent)["cancel"]
    desk.answer(sent, "failed")
    retry = desk.fleet.retry(sent.id)
    assert "stale" in desk.press(sent, cancel)
    assert retry.report().results["web-1"].status == "queued"
    unnamed = {"csrf": cancel["csrf"], "action": "cancel"}
    assert desk.session.ask(f"/activity/{retry.id}", unnamed).status == 400


def test_a_rollback_names_who_is_back_and_who_is_not(desk):
    options = {"to": NAMES[:2], "retain": True}
    desk.answer(desk.fleet.broadcast("deploy", {"version": "v1"}, **options))
    sent = desk.fleet.broadcast("deploy", {"version": "v2"}, batch=1, rollback=True, **options)
    assert "--rollback" in text_of(desk.view(sent), "on-stop")
    desk.answer(sent)
    desk.answer(sent, "failed")
    undo = desk.fleet.find(sent.report().rollback.id)
    desk.answer(undo)
    assert "Not rolled back yet: web-1 queued" in text_of(desk.view(sent), "rollback")
    desk.answer(undo, "failed", error="disk is full")
    page = desk.view(sent)
    assert text_of(page, "rolled-back") == "Rolled back: web-2"
    assert text_of(page, "remaining-web-1") == "Not rolled back: web-1 failed: disk is full"
    assert f'href="/activity/{sent.id}"' in desk.rest(page, "See the rollback")
    assert "retry" not in desk.forms(sent) | desk.forms(undo)


def test_waves_names_arguments_and_actions_are_cut_with_a_link_to_the_rest(desk):
    sent = desk.fleet.broadcast("slow", {"text": "x" * 19_992 + "END"}, batch=1)
    for number in range(11):
        desk.store.audit.note(sent.record.command, "paused", f"person-{number}.")
    page = desk.view(sent)
    for words, hidden in {
        "and 10 more of 50 waves": "Wave 50",
        "and 25 more of 49": 'id="node-web-50"',
        "and 19,500 more of 20,000 characters": "xEND",
        "and 1 more of 11 actions": "person-0.",
    }.items():
        assert hidden not in page
        assert hidden in desk.rest(page, words)


def test_answers_and_output_are_cut_with_a_link_to_the_rest(desk):
    sent = desk.fleet.broadcast("slow")
    results = [Result(it, "ok", f"{it} began\n" + "line\n" * 1000) for it in NAMES]
    desk.store.sql.put([result_draft(sent.id, it, FOREVER) for it in results])
    page = desk.view(sent)
    assert (page.count("<pre"), "began" in page) == (20, False)
    assert desk.rest(page, "and 30 more of 50 different answers").count("<pre") == 50
    assert "web-1 began" in desk.rest(page, "and 1,017 more of 5,012 characters")


def test_a_running_node_that_is_not_followed_says_so(desk):
    sent = desk.fleet.broadcast("slow", to=NAMES[:14])
    for name, message in desk.store.messages.of(sent.record, sent.targets).items():
        assert desk.store.messages.claim(message, (name, "me"), FOREVER, FOREVER, fenced=False)
        desk.store.outputs.put(name, {sent.id: Tail(1, len(name), name.encode())})
    page = desk.view(sent)
    assert (page.count("<pre"), "Waiting for output" in page) == (12, False)
    assert desk.rest(page, "and 2 more of 14 running nodes").count("<pre") == 14


def test_a_sign_in_leads_back_to_a_view_and_nowhere_else(desk):
    connector, view = desk.session.connector, "/activity?node=web-1&sender=a+b"

    def after_sign_in(place):
        form = urlencode({"token": "ci", "next": place})
        return connector.ask(None, "/sign-in", form).headers["Location"]

    assert connector.ask(None, view).headers["Location"] == f"/sign-in?{urlencode({'next': view})}"
    assert after_sign_in(view) == view
    others = "//other.invalid", "https://other.invalid/", "/\\other.invalid", "/?\r\nA: b", "/v1"
    assert {after_sign_in(it) for it in others} == {"/"}
