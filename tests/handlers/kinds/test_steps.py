import pytest

from distrib.errors import ConfigError, UsageError


def test_steps_run_in_order_and_stop_at_a_failure(node):
    outcome = node.run("""steps = [
        { run = ['printf', 'one'] },
        { run = ['sh', '-c', 'echo two; exit 4'] },
        { run = ['touch', 'made'] },
    ]""")
    assert (outcome.status, outcome.output) == ("failed", "one\ntwo\n")
    assert (outcome.error, outcome.exit_code) == ("step 2 (run): exit code 4", 4)
    assert not (node.folder / "made").exists()


def test_a_step_adds_to_the_handlers_environment(node):
    outcome = node.run("""env = { A = 'outer', B = 'outer' }
        steps = [{ run = ['printenv', 'A', 'B'], env.B = 'own' }, { run = ['printenv', 'B'] }]""")
    assert outcome.output.split() == ["outer", "own", "outer"]


def test_steps_share_one_timeout(node):
    steps = ", ".join(["{ run = ['sleep', '0.1'] }"] * 5)
    assert node.run(f"timeout = 0.3\nsteps = [{steps}]").status == "timeout"


def test_every_step_vets_the_arguments_before_any_runs(node):
    handler = node.handler("args.x = {}\nsteps = [{ run = ['true'] }, { run = ['ls', '{x}'] }]")
    with pytest.raises(UsageError, match="option"):
        handler.bind({"x": "-l"})


def test_a_function_gets_only_the_arguments_that_it_takes(node):
    config = """args = { s = {}, other = {} }
        steps = [{ run = ['echo', '{other}'] }, { call = 'string:capwords' }]"""
    assert node.run(config, s="a b", other="c").output == "c\nA B\n"


def test_a_mismatch_is_rejected_only_while_nothing_has_run(node):
    call = "{ call = 'string:capwords' }"
    assert node.run(f"steps = [{call}]").status == "rejected"
    assert node.run(f"steps = [{{ run = ['true'] }}, {call}]").status == "failed"


def test_check_names_the_step(node):
    [problem] = node.handler("steps = [{ run = ['true'] }, { run = ['no-such-one'] }]").check()
    assert problem.startswith("step 2: no-such-one")


def test_on_purge_beside_the_steps_is_refused_where_it_would_do_nothing(node):
    with pytest.raises(ConfigError, match="set it on those that need it"):
        node.handler("steps = [{ opcache = '/run/php.sock' }]\non_purge = 'run'")
