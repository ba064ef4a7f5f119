"""The dashboard, in Chromium and against real agents."""

import re
import signal
from urllib.parse import urlencode

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from cli.incident import Incident
from connector.browser import Nginx, Session, hurry, press, sign_in
from connector.conftest import Connector
from connector.screenshots import tour
from support.cluster import appends, gated
from support.waiting import wait_for

COLOUR_CHECK = """
    axe.run({runOnly: ["color-contrast", "link-in-text-block"], resultTypes: ["violations"]})
        .then(it => it.violations)
"""
TO_SEND = "/sign-in?next=%2Fsend"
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
    page.get_by_role("link", name="deploy version=v2 failed").first.click()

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
    sent, rollouts = (
        sqlite_cluster.fleet.broadcast("slow", batch=1),
        sqlite_cluster.fleet.store.rollouts,
    )
    page.goto(f"{root}/activity/{sent.id}")
    expect(page.locator("#answer-web-1[data-status=running] pre")).to_have_text("working")
    press(page, "Pause")
    expect(page.locator("#verdict")).to_have_text("paused")
    page.get_by_text("Cancel…").click()
    page.get_by_label("End it where").check()
    first.open_gate()
    expect(page.locator("#answer-web-1[data-status=ok]")).to_be_visible()
    expect(page.get_by_label("End it where")).to_be_checked()  # an update leaves the menu alone
    expect(page.get_by_label("End it where")).to_be_focused()
    page.keyboard.press("Escape")
    # A Resume from before the wave was judged is refused, since that verdict may be a new pause.
    wait_for(lambda: rollouts.get(sent.id)[1].judged)
    version = rollouts.get(sent.id)[0].version
    expect(page.locator("[name=progress]").first).to_have_value(str(version))
    press(page, "Resume")
    second.wait_at_gate()
    expect(page.locator("#summary")).to_contain_text("Resumed")
    page.get_by_text("Cancel…").click()
    page.get_by_label("End it where").check()
    press(page, "Cancel it")
    expect(page.locator("#answer-web-2[data-status=cancelled]")).to_be_visible()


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


def test_a_shared_address_survives_sign_ins_behind_nginx(page, sqlite_cluster):
    sqlite_cluster.node(handlers={"slow": gated()})
    sent = sqlite_cluster.fleet.broadcast("slow")
    with Nginx("/ops", Connector(sqlite_cluster, path_prefix="/ops")) as nginx:
        page.goto(shared := f"{nginx.root}/activity/{sent.id}?node=web-1")
        for token in "wrong", "ci":
            page.get_by_label("Token").fill(token)
            press(page, "Sign in")
        expect(page).to_have_url(shared)
        page.context.clear_cookies()  # the next refresh finds that the session has ended
        page.get_by_label("Token").fill("ci")
        press(page, "Sign in")
        expect(page).to_have_url(shared)
        page.get_by_text("Cancel…").click()
        page.get_by_label("End it where").check()
        press(page, "Cancel it")
        expect(page.locator("#verdict")).to_have_text("cancelled")
        assert page.url == f"{nginx.root}/activity/{sent.id}"


def test_a_refresh_keeps_the_focus_the_selection_and_the_scroll(page, sqlite_cluster):
    wait = "until [ -e $1.open ]; do sleep 0.02; done"
    script = f"hold() {{ {wait}; }}; seq 1000 1999; hold more; seq 2000 2299; hold end; echo done"
    first, second = sqlite_cluster.nodes(2, {"slow": {"run": ["sh", "-c", script]}})
    root = sign_in(page, Connector(sqlite_cluster))
    first.open_gate("more")
    page.set_viewport_size({"width": 1280, "height": 500})
    page.goto(f"{root}/activity/{sqlite_cluster.fleet.broadcast('slow').id}")
    expect(page.locator("#answer-web-1 pre")).to_contain_text("2299")
    expect(page.locator("#answer-web-2 pre")).to_contain_text("1999")
    page.locator("#node-web-2").focus()
    box = page.locator("#answer-web-2 pre").element_handle()
    box.evaluate("""box => {
        const text = box.firstChild, at = text.data.indexOf("1210");
        box.scrollTop = 100;
        scrollTo(0, 60);
        getSelection().setBaseAndExtent(text, at, text, at + 4);
    }""")
    state = """box => [
        document.activeElement.id, `${getSelection()}`, box.scrollTop, box.textContent.slice(0, 4),
        scrollY
    ]"""
    before = box.evaluate(state)
    assert before == ["node-web-2", "1210", 100, "1201", 60]

    second.open_gate("more")  # its output moves on, and joins that of web-1
    expect(page.locator(".answer")).to_have_count(1)
    assert box.evaluate(state) == before
    second.open_gate("end")  # it parts from web-1 again
    expect(page.locator("[data-status=ok]")).to_contain_text("done")
    assert box.evaluate("box => box.parentNode.id") == "answer-web-2"
    assert box.evaluate(state) == before
    first.open_gate("end")
    expect(page.locator("#verdict")).to_have_text("ok")
    assert box.evaluate(state) == before
    assert box.text_content() == "\n".join([*map(str, range(1201, 2300)), "done"])


def test_a_page_that_was_loaded_during_an_outage_recovers(page, postgres_cluster, proxy):
    hurry(page)
    root = sign_in(page, Connector(postgres_cluster, proxy.url_for(postgres_cluster.url)))
    proxy.refuse()
    proxy.cut()
    page.goto(f"{root}/activity")
    expect(page.locator("#problem")).to_have_text("The dashboard cannot use the database just now.")
    proxy.refuse(False)
    expect(page).to_have_title("Activity · distrib")


def test_a_page_says_when_it_is_out_of_date(page, sqlite_cluster):
    hurry(page)
    connector = Connector(sqlite_cluster)
    sign_in(page, connector)
    expect(page.get_by_text("No node has joined")).to_be_visible()
    sqlite_cluster.node()
    expect(page.locator("#node-web-1")).to_be_visible()  # until it is ready, it is named twice
    connector.process.terminate()
    connector.process.wait()
    expect(page.get_by_role("status")).to_contain_text("The dashboard does not answer")
    Connector(sqlite_cluster, listen=connector.address)
    expect(page.locator("#offline")).to_be_hidden()
    expect(page.get_by_text("Signed in as ci")).to_be_visible()


def test_the_demo_signs_in_and_every_page_is_accessible_and_fits_a_phone(page, sqlite_cluster):
    demo, axe, faults = sqlite_cluster.spawn("demo", "--web"), Axe(), []
    page.set_viewport_size({"width": 320, "height": 640})
    for name in tour(page, demo.stdout.readline().strip()):
        assert "Something went wrong" not in page.content(), name
        if (width := page.evaluate("() => document.documentElement.scrollWidth")) != 320:
            faults.append(f"{name} is {width} px wide")
        page.emulate_media(color_scheme="light")
        found = axe.run(page).response["violations"]
        page.emulate_media(color_scheme="dark")  # only the colours differ
        found += page.evaluate(COLOUR_CHECK)
        faults += [
            f"{name}: {rule['id']}: {it['html']:.100}: {it['failureSummary']}"
            for rule in found
            if rule["impact"] in ("serious", "critical")
            for it in rule["nodes"]
        ]
    assert not faults, "\n".join(faults)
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
    assert connector.ask(None, "/send", urlencode(form)).headers["Location"] == TO_SEND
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
    assert cms.ask(place).headers["Location"].startswith("/sign-in?")


def test_signing_out_ends_a_copy_of_the_cookie_and_no_other(sqlite_cluster):
    connector = Connector(sqlite_cluster)
    leaving, staying = Session(connector, "ci"), Session(connector, "ci")
    assert leaving.ask("/sign-out", {"csrf": leaving.csrf}).status == 303
    assert leaving.ask("/").headers["Location"] == "/sign-in"
    form = {"command": "slow", "key": "k", "csrf": leaving.csrf}
    assert leaving.ask("/send", form).headers["Location"] == TO_SEND
    assert staying.ask("/").status == 200
