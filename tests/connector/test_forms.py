"""The dashboard's Send and Purge forms, against real agents."""

import html
import random
import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from connector.browser import Session, press, sign_in
from connector.conftest import Connector
from distrib.errors import NoTargetsError
from distrib.fleet.model.requests import make_request, pick_audience
from distrib.fleet.store import topics
from support.cluster import Cluster, appends
from support.waiting import wait_for

WEB = {"version": {"pattern": "[a-z0-9._-]+"}, "replicas": {"type": "int", "default": 1}}
TO_WEB = {"command": "deploy", "where": "role=web", "arg.version": "v1"}


def web_node(cluster, name, start=True):
    handlers = {
        "deploy": appends("{version}", args=WEB),
        "slow": {"run": ["true"], "block_traffic": "1s"},
        "broken": {"run": ["test", "{version}", "!=", "bad"], "args": {"version": {}}},
    }
    return cluster.node(name, handlers, start, instance={"labels": {"role": "web"}})


class Site:
    """Two web nodes, a database node whose `deploy` takes other arguments, and a dashboard."""

    def __init__(self, cluster):
        self.cluster, self.fleet = cluster, cluster.fleet
        deploy = appends("{schema}", args={"schema": {"type": "int"}})
        self.db = cluster.node(
            "db-1", {"deploy": deploy}, False, instance={"labels": {"role": "db"}}
        )
        self.web = [web_node(cluster, name, False) for name in ("web-1", "web-2")]
        for node in cluster.members:
            node.start(wait=False)
        self.connector = Connector(cluster)
        for node in cluster.members:
            node.wait_until_ready()
        configs = [it.registration.config for it in self.fleet.store.instances.all()]
        wait_for(lambda: self.fleet.store.audit.catalogs(configs).keys() == set(configs))
        self.session = Session(self.connector, "ci")

    def post(self, path, form):
        answer = self.session.ask(path, form | {"csrf": self.session.csrf})
        assert answer.status == 303, answer.data
        return View(self, answer.headers["Location"])

    def preview(self, form, path="/send"):
        return self.post(path, form)

    def last(self, command="deploy"):
        return [it.id for it in self.fleet.history(command=command, limit=1)]


class View:
    def __init__(self, site, address):
        self.site, self.address = site, address.partition("#")[0]
        answer = site.session.ask(self.address)
        assert answer.status == 200, answer.data
        self.html = answer.data
        self.text = words(self.html)
        self.fields = re.findall(r'id="field-[^"]+" name="([^"]+)"', self.html)
        confirm = re.search(r'<form id="confirm".*?</form>', self.html, re.S)
        self.confirm = confirm and hidden(confirm[0])

    @property
    def errors(self):
        """By invalid field, the text that describes it."""
        invalid = re.findall(
            r'name="([^"]+)" aria-invalid="true" aria-describedby="([^" ]+)', self.html
        )
        return {
            name: words(re.search(f'id="{re.escape(note)}">(.*?)</p>', self.html, re.S)[1])
            for name, note in invalid
        }

    def send(self, **more):
        return self.site.post(self.address.partition("?")[0], self.confirm | more)

    def follow(self, label):
        return View(self.site, html.unescape(re.search(f'href="([^"]+)">{label}', self.html)[1]))

    def report(self):
        return self.site.fleet.find(self.address.removeprefix("/activity/")).wait()


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def hidden(markup):
    return dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', markup))


@pytest.fixture(scope="module", params=["sqlite", "postgres", "mariadb"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    with ExitStack() as stack:
        url = f"sqlite:///{folder}/distrib.db"
        if request.param != "sqlite":
            server = request.getfixturevalue(request.param)
            stack.callback(server.drop_database, url := server.create_database())
        yield Site(stack.enter_context(Cluster(folder, url)))


MISTAKES = [
    ("arg.replicas", "three", "This must be a whole number, not 'three'."),
    ("arg.version", "V 2", "This must match [a-z0-9._-]+, and 'V 2' does not."),
    ("arg.version", "", "This is required."),
    ("args", "nonsense", "Write KEY=VALUE on each line"),
    ("args", "replica=2", "did you mean replicas?"),
    ("batch", "lots", "Give a number of nodes from 1 up, or 1% to 100%."),
    ("canary", "0", "Give a number of nodes"),
    ("pause", "soon", "Give a time such as 30s"),
    ("max_failures", "1", "fill in Canary or Wave size too"),
    ("to", "!web-1", "Write a name"),
    ("to", "web-11", "No node is named web-11; did you mean web-1?"),
    ("to", "cache-*", "No node has such a name."),
    ("where", "role=wbe", "did you mean role=web?"),
    ("where", "role=web,db", "Give one value"),
    ("where", "role!=wbe", "No node is left out by 'role!=wbe'."),
    ("exclude", "web-9", "No node is left out by 'web-9'."),
    ("rollback", "on", "tick Retain it too"),
]


def test_each_error_stands_beside_its_field_and_the_typing_is_kept(site):
    for field, typed, error in MISTAKES:
        view = site.preview(TO_WEB | {field: typed})
        assert list(view.errors) == [field], typed
        assert error in view.errors[field]
        assert not view.confirm
        assert not re.search("--[a-z]|`|register|connector", view.text)
        if field != "rollback":
            assert re.search(f'name="{field}"[^>]*(value="|>){re.escape(typed)}["<]', view.html)
    several = site.preview(TO_WEB | {"arg.replicas": "three", "batch": "0"})
    assert several.errors.keys() == {"arg.replicas", "batch"}
    assert "load balancer" in site.preview({"command": "slow"}).errors["batch"]
    assert site.preview(TO_WEB | {"exclude": "web-9", "allow_unmatched": "on"}).confirm
    assert site.preview({"tags": "a", "urls": "blog"}, "/purge").errors.keys() == {"urls"}
    assert site.preview({"to": "web-1"}, "/purge").errors.keys() == {"tags"}


def test_a_form_with_an_error_cannot_be_sent(site):
    before, good = site.last(), site.preview(TO_WEB)
    bad = site.preview(TO_WEB | {"arg.replicas": "three"})
    assert "arg.replicas" in good.send(draft=bad.address.partition("=")[2]).errors
    assert site.last() == before


def test_the_form_follows_the_targets(site):
    everywhere = site.preview({"command": "deploy", "arg.version": "v1"})
    assert "differ between nodes" in everywhere.text
    assert everywhere.errors["arg.schema"] == "This is required. That is so on db-1"
    assert everywhere.errors["arg.version"].endswith("other targets. That is so on db-1")
    assert "arg.schema" not in site.preview(TO_WEB).fields
    view = site.preview({"command": "deploy", "where": "role=db", "arg.schema": "7"})
    assert [it for it in view.fields if it.startswith("arg")] == ["arg.schema"]
    assert view.send().report().ok
    assert site.db.lines() == ["7"]


def test_every_preview_of_a_sent_form_says_so_and_sends_nothing(site):
    first = site.preview(TO_WEB | {"arg.version": "s3cret"})
    second = site.preview(TO_WEB | {"arg.version": "once", "key": hidden(first.html)["key"]})
    sent = second.send()
    assert second.send().address == sent.address
    for view in first.send(), View(site, second.address):
        assert not view.confirm
        assert view.follow("See what was sent").address == sent.address
    assert sent.report().ok
    assert site.web[0].lines().count("once") == 1
    assert "s3cret" not in site.web[0].lines()
    assert site.preview(TO_WEB | {"key": hidden(first.html)["key"]}).confirm


def test_a_draft_is_private_to_its_token_and_cannot_be_changed_in_the_database(site):
    view = site.preview(TO_WEB | {"arg.version": "s3cret"})
    assert re.fullmatch(r"/send\?draft=[0-9a-f]{32}", view.address)
    other = Session(site.connector, "cms").ask(view.address).data
    assert "no longer available" in other
    assert "s3cret" not in other
    draft, store, before = view.confirm["draft"], site.fleet.store, site.last()
    assert not any(draft in it.key for it in store.sql.scan_gently(topics.FORMS))
    forged = site.preview(TO_WEB | {"arg.version": "forged"}).confirm["draft"]
    for content, seconds in (store.audit.form(forged), 60), (store.audit.form(draft), -1):
        store.audit.keep_form(draft, content, seconds)
        assert "no longer available" in view.send().text
    assert site.last() == before


def test_a_long_purge_has_a_short_address_and_its_list_is_cut_with_a_link(site):
    tags = [random.Random(number).randbytes(50).hex() for number in range(10_000)]
    view = site.preview({"tags": "\n".join(tags)}, "/purge")
    assert "would clear the whole cache" in view.text
    view = site.preview({"tags": "\n".join(it[:20] for it in tags)}, "/purge")
    assert len(view.address) < 50
    assert view.follow("and 9,990 more of 10,000 tags").html.count('"chip"') == 10_003


def test_a_node_that_joins_or_leaves_after_the_preview_brings_a_new_one(site):
    before, view = site.last(), site.preview(TO_WEB)
    narrow = site.preview({"tags": "a", "where": "role=web"}, "/purge")
    whole = site.preview({"tags": "a"}, "/purge")
    assert "also reaches nodes that join later" in whole.text
    request = make_request("deploy", {"version": "v1"}, {"where": "role=web"})
    previewed = pick_audience(request, site.fleet.store.instances.all()).digest()
    joined = web_node(site.cluster, "web-3")

    with pytest.raises(NoTargetsError):  # the check is on the very list that would be stored
        site.fleet.broadcaster.send(request, None, None, previewed=previewed)
    again = view.send()
    assert "The nodes have changed" in again.text
    assert "Send to 3 nodes" in again.text
    assert "The nodes have changed" in narrow.send().text
    assert whole.send().report().ok

    joined.process.terminate()
    joined.process.wait()
    site.fleet.forget("web-3")
    assert "Send to 2 nodes" in (last := again.send()).text
    assert site.last() == before
    assert sorted(last.send().report().results) == ["web-1", "web-2"]


def test_retaining_for_no_node_takes_a_deliberate_step(site):
    view = site.preview({"command": "ping", "where": "role=wbe", "retain": "on"})
    assert "No node matches 'role=wbe'; did you mean role=web?" in view.text
    assert "nodes that join later run it too" in view.text
    assert view.send().confirm
    assert site.last("ping") == []
    view.send(previewed=re.search(r'"checkbox" name="previewed" value="(\w+)"', view.html)[1])
    assert "ping" in [it.command for it in site.fleet.retained()]


def test_rollback_is_offered_once_there_is_a_release_to_go_back_to(site):
    form = {"command": "broken", "where": "role=web", "retain": "on", "arg.version": "good"}
    assert "no earlier release" in site.preview(form | {"rollback": "on"}).errors["rollback"]
    assert "rollback" not in (first := site.preview(form)).fields
    assert first.send().report().ok
    assert "rollback" in site.preview(form).fields
    assert "rollback" not in site.preview(form | {"where": "role=db"}).fields
    assert "wider group" in site.preview(form | {"where": "", "to": "web-1"}).errors["retain"]
    report = site.preview(form | {"arg.version": "bad", "rollback": "on"}).send().report()
    assert sorted(report.rolled_back) == ["web-1", "web-2"]


@pytest.mark.parametrize("site", ["sqlite"], indirect=True)
def test_back_and_reload_in_a_browser(page, site):
    page.goto(f"{sign_in(page, site.connector)}/send?command=deploy")
    page.get_by_label("With these labels").fill("role=web")
    (version := page.get_by_label("version", exact=True)).fill("V 2")
    press(page, "Preview the targets")
    expect(version).to_have_accessible_description(re.compile("^This must match"))
    expect(page.get_by_label("schema")).to_have_count(0)
    version.fill("browser")
    press(page, "Preview the targets")
    expect(page.locator("#confirm")).to_be_visible()
    page.reload()
    press(page, "Send to 2 nodes")
    expect(page.locator("#verdict")).to_have_text("ok")
    sent = page.url
    page.reload()
    page.go_back()
    expect(page.get_by_role("heading", name="This form has been sent")).to_be_visible()
    expect(page.locator("#confirm")).to_have_count(0)
    page.get_by_role("link", name="See what was sent").click()
    expect(page).to_have_url(sent)
    assert site.web[0].lines().count("browser") == 1
