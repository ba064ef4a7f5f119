"""The dashboard, in Chromium and against real agents."""

import re
import signal
from urllib.parse import urlencode

from playwright.sync_api import expect

from cli.incident import Incident
from connector.browser import PHONE, Session, press, sign_in
from connector.conftest import Connector
from connector.screenshots import tour
from support.cluster import appends, gated
from support.waiting import wait_for

MARKUP = "<img src=x onerror=alert(1)>\"'</pre>"


def test_a_failed_rollout_alerts_once_shows_why_and_is_finished_by_a_retry(page, postgres_cluster):
    incident = Incident(postgres_cluster)
    sign_in(page, Connector(postgres_cluster))
    expect(page.get_by_role("heading", name="All is well")).to_be_visible()
    page.get_by_role("link", name="Send").click()
    page.get_by_role("link", name="deploy").click()
    page.get_by_label("version").fill("v2")
    page.get_by_text("Rollout").click()
    page.get_by_label("Canary").fill("1")
    page.get_by_label("Wave size").fill("3")
    page.get_by_label("Retain it").check()
    press(page, "Preview the targets")
    expect(page.locator("#outcome")).to_contain_text("Wave 4")
    assert postgres_cluster.fleet.history(command="deploy") == []
    press(page, "Send to 10 nodes")

    expect(page.locator("#verdict")).to_have_text("stopped")
    failures = page.locator(".answer").first
    expect(failures).to_contain_text("2 failed")
    expect(failures.locator("pre")).to_have_text("unpacking v2\ndisk is full")
    incident.expect_alert(page.url.rpartition("/")[2])
    page.get_by_role("link", name="Fleet").click()
    page.get_by_role("link", name="deploy failed").click()

    incident.mend()
    page.get_by_text("Retry…").click()
    press(page, "Send it again")
    expect(page.locator("#verdict")).to_have_text("ok")
    incident.expect_recovery()
    page.get_by_role("link", name="Retained").click()
    expect(page.locator("#retained")).to_contain_text("11 caught up")


def test_a_rollout_fills_in_live_and_is_steered(page, sqlite_cluster):
    slow = gated()
    slow["run"][2] = f"echo working; {slow['run'][2]}"
    first, second = sqlite_cluster.nodes(2, {"slow": slow})
    root = sign_in(page, Connector(sqlite_cluster))
    page.goto(f"{root}/activity/{sqlite_cluster.fleet.broadcast('slow', batch=1).id}")
    expect(page.locator("#answer-running-web-1 pre")).to_have_text("working")
    press(page, "Pause")
    expect(page.locator("#verdict")).to_have_text("paused")
    page.get_by_text("Cancel…").click()
    page.get_by_label("End it where").check()
    first.open_gate()
    expect(page.locator("#answer-ok-web-1")).to_be_visible()
    expect(page.get_by_label("End it where")).to_be_checked()  # an update leaves the menu alone
    expect(page.get_by_label("End it where")).to_be_focused()
    page.keyboard.press("Escape")
    press(page, "Resume")
    second.wait_at_gate()
    expect(page.locator("#summary")).to_contain_text("Resumed")
    page.get_by_text("Cancel…").click()
    page.get_by_label("End it where").check()
    press(page, "Cancel it")
    expect(page.locator("#answer-cancelled-web-2")).to_be_visible()


def test_a_purge_under_a_prefix_and_a_form_that_keeps_its_text(page, sqlite_cluster):
    node = sqlite_cluster.node()
    root = sign_in(
        page, Connector(sqlite_cluster, path_prefix="/ops/distrib/"), prefix="/ops/distrib"
    )
    (cookie,) = page.context.cookies()
    assert (cookie["path"], cookie["httpOnly"], cookie["sameSite"]) == ("/ops/distrib", True, "Lax")
    node.fill_cache()
    page.goto(f"{root}/purge?to=web-9")
    page.get_by_label("Tags").fill("product:42")
    press(page, "Preview the targets")
    expect(page.get_by_role("alert")).to_contain_text("web-9")
    page.get_by_label("Only these").fill("")
    press(page, "Preview the targets")
    expect(page.locator("#confirm")).to_be_visible()
    page.get_by_label("URLs").fill("/blog/*")
    expect(page.locator("#confirm")).to_have_count(0)  # it would send what the form no longer says
    press(page, "Preview the targets")
    press(page, "Purge on 1 node")
    expect(page.locator("#verdict")).to_have_text("ok")
    expect(page.locator("#summary")).to_contain_text("tags=product:42 urls='/blog/*'")
    assert node.cached() == []
    press(page, "Sign out")
    page.goto(root)
    expect(page).to_have_url(f"{root}/sign-in")


def test_labels_arguments_and_output_stay_text(page, sqlite_cluster):
    echo = {"run": ["sh", "-c", 'echo "$1"; exit 1', "sh", "{text}"], "args": {"text": {}}}
    sqlite_cluster.node(handlers={"broken": echo}, instance={"labels": {"note": MARKUP}})
    sent = sqlite_cluster.fleet.broadcast("broken", {"text": MARKUP}, sender=MARKUP)
    sent.wait()
    root, query = sign_in(page, Connector(sqlite_cluster)), urlencode({"q": MARKUP})
    for path in "/", f"/?{query}", "/nodes/web-1", "/activity", f"/activity/{sent.id}":
        page.goto(root + path)
        expect(page.locator("main")).to_contain_text("<img src=x")
        assert page.locator("main img").count() == 0
    expect(page.locator("pre")).to_have_text(MARKUP)


def test_a_page_says_when_it_is_out_of_date(page, sqlite_cluster):
    connector = Connector(sqlite_cluster)
    sign_in(page, connector)
    expect(page.get_by_text("No node is registered")).to_be_visible()
    sqlite_cluster.node()
    expect(page.get_by_role("link", name="web-1")).to_be_visible()
    connector.process.terminate()
    connector.process.wait()
    expect(page.get_by_role("status")).to_contain_text("The connector does not answer")
    Connector(sqlite_cluster, listen=connector.address)
    expect(page.locator("#offline")).to_be_hidden()
    expect(page.get_by_text("Signed in as ci")).to_be_visible()


def test_the_demo_signs_in_and_every_page_fits_a_phone(page, sqlite_cluster):
    demo = sqlite_cluster.spawn("demo", "--web")
    page.set_viewport_size(PHONE)
    for name in tour(page, demo.stdout.readline().strip()):
        assert page.evaluate("() => document.documentElement.scrollWidth") == PHONE["width"], name
        assert "Something went wrong" not in page.content(), name
    demo.send_signal(signal.SIGINT)
    assert demo.wait() == 0


def test_a_form_needs_its_session_its_csrf_token_and_the_right(sqlite_cluster):
    node, connector = sqlite_cluster.node(handlers={"slow": appends()}), Connector(sqlite_cluster)
    ci, cms, form = (
        Session(connector, "ci"),
        Session(connector, "cms"),
        {"command": "slow", "key": "k"},
    )
    assert connector.ask(None, "/sign-in", "token=wrong").status == 401
    assert connector.ask(None, "/sign-in", "token=app").status == 403
    assert connector.ask(None, "/send", urlencode(form)).headers["Location"] == "/sign-in"
    assert ci.ask("/v1/nodes").status == 401
    assert ci.ask("/send", form).status == 403
    assert ci.ask("/send", form | {"csrf": cms.csrf}).status == 403
    assert (
        ci.ask("/send", form | {"csrf": ci.csrf}, **{"Sec-Fetch-Site": "same-site"}).status == 403
    )
    assert cms.ask("/send", form | {"csrf": cms.csrf}).status == 403
    assert sqlite_cluster.fleet.history(command="slow") == []
    preview = ci.ask(ci.ask("/send", form | {"csrf": ci.csrf}).headers["Location"].split("#")[0])
    confirm = dict(re.findall(r'name="(csrf|draft|previewed)" value="(\w+)"', preview.data))
    (place,) = {ci.ask("/send", confirm).headers["Location"] for _ in range(2)}
    assert wait_for(node.lines) == ["ran"]
    assert cms.ask(place).status == 404
    assert "slow" not in cms.ask("/activity").data
    wall = Session(connector, "wall")
    assert wall.ask(place).status == 200
    assert wall.ask(place, {"csrf": wall.csrf, "action": "cancel"}).status == 403
    cms.cookie = cms.cookie.removesuffix("cms") + "ci"
    assert cms.ask(place).headers["Location"] == "/sign-in"


def test_signing_out_ends_a_copy_of_the_cookie_and_no_other(sqlite_cluster):
    connector = Connector(sqlite_cluster)
    leaving, staying = Session(connector, "ci"), Session(connector, "ci")
    assert leaving.ask("/sign-out", {"csrf": leaving.csrf}).status == 303
    assert leaving.ask("/").headers["Location"] == "/sign-in"
    form = {"command": "slow", "key": "k", "csrf": leaving.csrf}
    assert leaving.ask("/send", form).headers["Location"] == "/sign-in"
    assert staying.ask("/").status == 200
