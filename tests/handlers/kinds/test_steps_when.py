"""Steps that run after a failure, a timeout or a kill."""

import json
import os
import signal

import pytest

from distrib import Cache
from distrib.errors import ConfigError
from support.cluster import appends, gated
from support.faults import answer
from support.nodes import catch_up, problems, succeed
from support.processes import is_running
from support.servers.ports import HOST, Port
from support.waiting import wait_for


def step(script, when=None):
    return f"{{ run = ['sh', '-c', {json.dumps(script)}]{f', when = {when!r}' * bool(when)} }}"


def steps(*listed):
    return f"steps = [{', '.join(listed)}]"


LATER = step("echo next"), step("echo failure", "failure"), step("echo always", "always")


@pytest.mark.parametrize(
    ("first", "status", "code", "ran"),
    [
        ("true", "ok", 0, "next always"),
        ("exit 4", "failed", 4, "failure always"),
        ("sleep 60", "timeout", None, "failure always"),
    ],
)
def test_which_steps_run(node, first, status, code, ran):
    outcome = node.run(f"timeout = 1\n{steps(step(first), *LATER)}")
    assert (outcome.status, outcome.exit_code) == (status, code)
    assert outcome.output.split() == ran.split()


def test_the_first_failure_is_the_result_and_later_ones_are_named(node):
    outcome = node.run(steps(step("true"), step("exit 4", "always"), step("exit 5", "failure")))
    assert (outcome.status, outcome.exit_code) == ("failed", 4)
    assert outcome.error == "step 2 (run): exit code 4; step 3 (run) failed too: exit code 5"
    long = f"{{ run = ['{'/x' * 600}'] }}"
    assert "step 2 (run) failed too" in node.run(steps(long, step("false", "always"))).error


def test_a_nested_list_counts_as_one_step(node):
    failing = f"{{ {steps(step('exit 3'), step('echo inner', 'failure'))} }}"
    skipped = f"{{ {steps(step('echo skipped', 'always'))} }}"
    tidying = f"{{ when = 'failure', {steps(step('echo outer'), step('echo no', 'failure'))} }}"
    outcome = node.run(steps(failing, skipped, tidying))
    assert (outcome.exit_code, outcome.output.split()) == (3, ["inner", "outer"])


def test_their_own_time_is_bounded_however_they_nest(node, monkeypatch):
    monkeypatch.setattr("distrib.handlers.runtime.deadline.GRACE", 0.2)
    hang = step("sleep 60", "always")
    nested = f"{{ when = 'always', {steps(hang, hang)} }}"
    invocation = node.invoke(f"timeout = 0.2\n{steps(hang, nested)}")
    outcome = invocation.run()
    assert (outcome.status, 0.6 <= invocation.duration < 20) == ("timeout", True)
    assert "step 2 (steps) failed too: timed out" in outcome.error


def test_a_timeout_ends_the_earlier_steps_children_first_and_spares_theirs(node):
    with Port() as closed:
        listed = steps(
            step("sleep 60 & echo $! > old"),
            f"{{ http = {{ url = 'http://{HOST}:{closed.number}/', retry_for = 60 }} }}",
            step("! grep -s sleeping /proc/$(cat old)/status", "failure"),
            step("sleep 20 & echo $!", "always"),
        )
        outcome = node.run(f"timeout = 1\n{listed}")
    assert (outcome.status, "failed too" in outcome.error) == ("timeout", False)
    assert is_running(int(outcome.output))
    os.kill(int(outcome.output), signal.SIGKILL)


def test_nothing_runs_after_a_first_step_that_is_rejected(node):
    call = "{ call = 'string:capwords' }"
    outcome = node.run(steps(call, *LATER))
    assert (outcome.status, outcome.output) == ("rejected", "")
    outcome = node.run(steps(step("true"), call, *LATER))
    assert (outcome.status, outcome.output.split()) == ("failed", ["failure", "always"])


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ("run = ['true']\nwhen = 'always'", "it.when: only a step"),
        (f"{steps(step('true'))}\nwhen = 'always'", "it.when: only a step"),
        (steps(step("true"), step("true", "failed")), "2.when: must be one of 'failure', 'always'"),
        (steps(step("true", "failure"), step("true")), "1.when: no step of this list"),
        ("steps = [{ run = ['true'], wen = 'always' }]", "did you mean .?when"),
    ],
)
def test_a_wrong_when_is_a_config_error(node, config, problem):
    with pytest.raises(ConfigError, match=problem):
        node.handler(config)


def test_a_kill_ends_the_step_and_lets_these_finish(sqlite_cluster):
    listed = [gated(), appends("next"), gated("tidy") | {"when": "failure"}]
    node = sqlite_cluster.node(handlers={"deploy": {"steps": listed}})
    sent = sqlite_cluster.fleet.broadcast("deploy")
    pid = node.wait_at_gate()
    sqlite_cluster.spawn("cancel", "--kill", sent.id)  # it waits for the run to end
    node.wait_at_gate("tidy")
    assert not is_running(pid)
    node.open_gate("tidy")
    result = answer(sent)
    assert (result.status, "too" in result.error, node.lines()) == ("cancelled", False, [])


def test_a_stopping_agent_runs_them_briefly_and_stores_the_result(sqlite_cluster):
    listed = [gated(), appends("tidied", when="always"), gated("hang") | {"when": "always"}]
    node = sqlite_cluster.node(handlers={"deploy": {"steps": listed}}, instance={"drain": 0})
    sent = sqlite_cluster.fleet.broadcast("deploy")
    node.wait_at_gate()
    assert node.stop() == 0
    assert (answer(sent, 1).status, node.lines()) == ("interrupted", ["tidied"])
    assert not is_running(node.wait_at_gate("hang"))


def test_purges_and_the_memory_lease(sqlite_cluster):
    listed = [
        gated(on_purge="skip"),  # holds back the whole clear that follows a failed purge
        {"run": ["test", "!", "-e", "broken"]},
        appends("whole", when="failure", on_purge="skip"),
        {"memory": "memory", "when": "always"},
    ]
    handlers = {"clearCache": {"steps": listed}}
    node = sqlite_cluster.node(handlers=handlers, start=False, instance={"heartbeat": 0.5})
    node.open_gate()
    node.start()
    catch_up(node).close_gate()
    cache = Cache("test", path=node.folder / "memory", lag=0)
    for key in "purged", "kept":
        wait_for(lambda key=key: cache.get_or_set(key, lambda: "old", [key]) and cache.get(key))
    succeed(sqlite_cluster.fleet.purge(tags=["other"]))
    (node.folder / "broken").touch()
    assert answer(sqlite_cluster.fleet.purge(tags=["purged"])).status == "failed"
    wait_for(lambda: cache.get("kept"))
    assert (cache.get("purged"), node.lines(), problems(node)) == (None, [], [])
