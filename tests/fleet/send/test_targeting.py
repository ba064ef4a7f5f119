import pytest

from distrib import UsageError
from support.cluster import Cluster
from support.nodes import DEPLOY, catch_up, succeed

NODES = {
    "web-2": {"labels": {"role": "web", "zone": "a"}, "bindings": ["site.shop.#"]},
    "web-10": {"labels": {"role": "web", "gpu": "yes"}, "bindings": ["site.*.pages"]},
    "db-1": {"labels": {"role": "db", "zone": "b"}},
}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targeting")
    with Cluster(folder, f"sqlite:///{folder}/distrib.db") as cluster:
        for name, instance in NODES.items():
            cluster.node(name, DEPLOY, start=False, instance=instance).start(wait=False)
        for node in cluster.members:
            node.wait_until_ready()
            catch_up(node)
        yield cluster


def sent(cluster):
    return cluster.fleet.store.sql.count("/distrib/broadcasts/")


def test_each_selector_reaches_its_nodes_and_they_accept_it(mixed):
    for selector, expected in [
        ({}, "db-1 web-10 web-2"),
        ({"to": "web-*", "exclude": "*-2"}, "web-10"),
        ({"where": {"role": "web"}}, "web-10 web-2"),
        ({"where": "zone"}, "db-1 web-2"),
        ({"where": "!zone"}, "web-10"),
        ({"where": "zone!=a"}, "db-1 web-10"),
        ({"where": ["role=web", "zone"]}, "web-2"),
        ({"where": ["role=db", "gpu"], "any": True}, "db-1 web-10"),
        ({"topic": "site.shop"}, "web-2"),
        ({"topic": "site.blog.pages"}, "web-10"),
        ({"topic": "site.shop.pages"}, "web-10 web-2"),
        ({"topic": "site.shop.pages", "where": "gpu"}, "web-10"),
    ]:
        report = mixed.fleet.broadcast("ping", **selector).wait(30)
        assert (sorted(report.results), report.ok) == (expected.split(), True), selector


def test_the_cli_combines_selectors(mixed):
    options = "--where role=db --where gpu --any --topic site.shop.pages"
    code, report = mixed.json("broadcast", "ping", *options.split())
    assert (code, [it["instance"] for it in report["results"]]) == (0, ["web-10"])


def test_a_dry_run_lists_the_waves_in_natural_order_and_sends_nothing(mixed):
    before = sent(mixed)
    done = mixed.cli("broadcast", "deplyo", "--canary", "1", "--batch", "1", "--dry-run")
    assert done.returncode == 0
    assert "  wave 1: db-1\n  wave 2: web-2\n  wave 3: web-10\n" in done.stdout
    assert "did you mean" in done.stdout and "deploy" in done.stdout
    code, preview = mixed.json("broadcast", "ping", "--batch", "67%", "--dry-run")
    assert (code, preview["waves"]) == (0, [["db-1", "web-2"], ["web-10"]])
    assert sent(mixed) == before


def test_a_mistyped_handler_gets_a_suggestion(mixed):
    done = mixed.cli("broadcast", "deplyo", "--to", "db-1")
    assert done.returncode == 1
    assert "did you mean" in done.stdout and "deploy" in done.stdout


def test_bad_plans_and_selectors_are_refused_before_anything_is_sent(mixed):
    before = sent(mixed)
    for options, cause in [
        ({"batch": 0}, "batch"),
        ({"batch": "101%"}, "batch"),
        ({"batch": 1.5}, "batch"),
        ({"canary": 0}, "canary"),
        ({"pause": "1s"}, "give batch or canary"),
        ({"batch": 1, "pause": "soon"}, "manual"),
        ({"batch": 1, "max_failures": -1}, "max-failures"),
        ({"where": "=web"}, "no condition"),
        ({"where": "role==web"}, "no condition"),
        ({"any": True}, "there are none"),
        ({"topic": "site.#"}, "bindings"),
        ({"to": "web-[1"}, "glob"),
        ({"to": []}, "empty"),
        ({"retain": True, "delay": 5}, "delay"),
        ({"bacth": 1}, "did you mean"),
    ]:
        with pytest.raises(UsageError, match=cause):
            mixed.fleet.broadcast("ping", **options)
    for option in ("--batch=0", "--where==web"):
        done = mixed.cli("broadcast", "ping", option)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert sent(mixed) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"where": "role!=db,lab"}, "--where 'role!=db' --where 'role!=lab'"),
        ({"where": "role!=db|lab", "retain": True}, "no list or glob"),
        ({"where": "role!=d*", "allow_unmatched": True}, "no list or glob"),
        ({"where": "role=web,db"}, "--where 'role=web' --where 'role=db' --any"),
        ({"where": "!gpu,zone"}, "no list or glob"),
        ({"where": "role!=db lab"}, "spares no node"),
        ({"where": 'role!="db"'}, "spares no node"),
        ({"where": "role!="}, "spares no node"),
        ({"where": "role!=DB"}, "did you mean role!=db"),
        ({"where": "role!=bd", "to": "db-1"}, "did you mean role!=db"),
        ({"where": "rol!=db"}, "did you mean role!=db"),
        ({"where": "!gpus"}, "did you mean !gpu"),
        ({"where": ["role!=db", "role!=web"], "any": True}, "every node passes"),
        ({"where": {"role!": ["db", "lab"]}}, "one value"),
        ({"where": {"role!": None}}, "one value"),
        ({"where": {}}, "empty"),
        ({"where": []}, "empty"),
        ({"exclude": "db1"}, "did you mean db-1"),
        ({"exclude": "web-2,DB-*", "retain": True}, "did you mean db-1"),
        ({"exclude": "canary-*"}, "allow-unmatched"),
        ({"exclude": "web-[2-10]"}, "one character"),
        ({"exclude": "db-[1:3]"}, "one character"),
        ({"to": "*,!db-*"}, "does not negate"),
    ],
    ids=str,
)
def test_a_selector_that_spares_less_than_it_seems_to_sends_nothing(mixed, options, cause):
    before = sent(mixed)
    with pytest.raises(UsageError, match=cause):
        mixed.fleet.broadcast("ping", **options)
    assert sent(mixed) == before


def test_an_exclusion_may_be_allowed_to_match_nothing(mixed):
    refused = mixed.cli("broadcast", "ping", "--exclude", "db1")
    assert (refused.returncode, "did you mean db-1?" in refused.stderr) == (2, True)
    code, report = mixed.json("broadcast", "ping", "--exclude=canary-*,db-*", "--allow-unmatched")
    assert (code, [it["instance"] for it in report["results"]]) == (0, ["web-10", "web-2"])


def test_what_spares_no_node_for_a_plain_reason_is_sent(mixed):
    for options in {"where": ["!maintenance", "role!=lab"]}, {"exclude_self": True, "exclude": []}:
        assert len(mixed.fleet.preview("ping", **options).targets) == 3
    assert mixed.fleet.preview("ping", to="web-2", exclude="db-1").targets == ["web-2"]
    assert mixed.fleet.broadcast("ping", to="web-2", exclude="db-1").targets == ["web-2"]


def test_a_lone_node_with_a_comma_in_a_label(sqlite_cluster):
    fleet = sqlite_cluster.fleet
    catch_up(sqlite_cluster.node(instance={"labels": {"roles": "db,web"}}))
    succeed(fleet.broadcast("ping", where="roles=db,web"))
    with pytest.raises(UsageError, match="did you mean roles!=db,web"):
        fleet.broadcast("ping", where="roles!=db")
    with pytest.raises(UsageError, match="this machine is registered as web-1"):
        fleet.broadcast("ping", exclude_self=True)


def test_a_delayed_command_starts_no_sooner_and_holds_up_no_other(mixed):
    later = mixed.fleet.broadcast("ping", delay="1h")
    soon = mixed.fleet.broadcast("ping", delay=0.5).wait(30)
    assert soon.ok
    assert all((it.started - soon.sent).total_seconds() > 0.49 for it in soon.results.values())
    done = mixed.cli("status", later.id)
    assert done.returncode == 3 and "delayed by 1h" in done.stdout
    assert {it.status for it in later.report().results.values()} == {"queued"}
