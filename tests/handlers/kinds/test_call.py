import json
import venv

import pytest

from distrib.errors import UsageError

TASKS = """
from __future__ import annotations
import datetime, enum, importlib.util, os, pathlib, sys, time
from typing import Annotated, Literal

class Size(enum.Enum):
    SMALL = "s"

def typed(
    first: int = 0, /, text: str = "", ratio: float = 1, dry_run: bool = True,
    ids: list[int] | None = None, mode: Literal["a", 2] = "a", size: Size = Size.SMALL,
    path: pathlib.Path | None = None, day: datetime.date | None = None, plain=3,
    noted: Annotated[int, "note"] = 0, unknown: OnlyForCheckers = None,
):
    return repr(locals())

def needs(count: int):
    pathlib.Path("ran").touch()

class Detached:
    def __repr__(self):
        raise RuntimeError("its session is closed")

def odd(name):
    return {"detached": Detached(), "nan": [float("nan")], "set": [{1}]}[name]

def chatty():
    print("working é")
    return {"done": [1]}

async def later(word):
    import asyncio
    await asyncio.sleep(0)
    return word

def broken():
    password = "hunter" + "2"
    raise TypeError("no luck")

def sizes(**texts: str):
    return {name: len(text) for name, text in texts.items()}

def where():
    return [sys.prefix, importlib.util.find_spec("distrib") is None, os.getuid()]

def slow():
    print("started")
    pathlib.Path("ready").touch()
    time.sleep(60)

def leaves():
    sys.exit(3)

def lazy():
    yield
"""


@pytest.fixture(autouse=True)
def tasks(tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)


@pytest.fixture(autouse=True, params=["", "\nfresh = true"], ids=["warm", "fresh"])
def started(node, request):
    """As in a running agent, which alone keeps workers."""
    make = node.handler

    def handler(config):
        made = make(config + request.param)
        made.start()
        return made

    node.handler = handler


def test_text_is_converted_by_annotation(node):
    args = {"first": "1", "text": "007", "ratio": "2", "dry-run": "false", "ids": '[1, "2"]'}
    args |= {"mode": "2", "size": "s", "path": "/a", "day": "2024-02-29", "plain": "4"}
    output = node.run("call = 'tasks:typed'", **args, noted="5", unknown="6").output
    assert output == (
        "{'first': 1, 'text': '007', 'ratio': 2.0, 'dry_run': False, 'ids': [1, 2], 'mode': 2, "
        "'size': <Size.SMALL: 's'>, 'path': PosixPath('/a'), 'day': datetime.date(2024, 2, 29), "
        "'plain': 4, 'noted': 5, 'unknown': '6'}\n"
    )


def test_typed_values_are_kept(node):
    output = node.run("call = 'tasks:typed'", first=1, dry_run=False, ids=None).output
    assert "'first': 1, 'text': '', 'ratio': 1, 'dry_run': False, 'ids': None" in output


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        ("needs", {}, "count is missing"),
        ("needs", {"count": "1.5"}, "count must be int, not '1.5'"),
        ("needs", {"count": True}, "count must be int"),
        ("needs", {"count": 1, "extra": 2}, "unknown argument 'extra'; this handler takes count"),
        ("typed", {"dry_run": "maybe"}, "must be bool"),
        ("typed", {"ids": '["a"]'}, "must be list[int]"),
        ("typed", {"size": "xl"}, "one of SMALL"),
        ("typed", {"dry_run": "no", "dry-run": "yes"}, "given twice"),
    ],
)
def test_a_mismatch_is_rejected(node, function, args, message):
    outcome = node.run(f"call = 'tasks:{function}'", **args)
    assert (outcome.status, outcome.output) == ("rejected", "") and message in outcome.error
    assert not (node.folder / "ran").exists()


def test_the_config_can_narrow_an_argument(node):
    config = "call = 'tasks:later'\nargs.word = { choices = ['a'], default = 'a' }"
    assert node.run(config).output == "a\n"
    with pytest.raises(UsageError, match="one of a"):
        node.run(config, word="b")


def test_prints_and_the_return_value_are_the_output(node):
    outcome = node.run("call = 'tasks:chatty'")
    assert (outcome.status, outcome.output) == ("ok", 'working é\n{"done": [1]}\n')


def test_an_async_function_is_awaited(node):
    assert node.run("call = 'tasks:later'", word="hi").output == "hi\n"


def test_an_exception_fails_with_a_traceback_without_locals(node):
    outcome = node.run("call = 'tasks:broken'")
    assert (outcome.status, outcome.error) == ("failed", "TypeError: no luck")
    assert "in broken" in outcome.output and outcome.output.count("File ") == 1
    assert "hunter2" not in outcome.output


def test_an_exit_keeps_its_code(node):
    assert node.run("call = 'tasks:leaves'").exit_code == 3


def test_a_mebibyte_of_arguments_arrives(node):
    outcome = node.run("call = 'tasks:sizes'", big="x" * 2**20, odd="é\0")
    assert json.loads(outcome.output) == {"big": 2**20, "odd": 2}


def test_a_cancel_keeps_what_was_printed(node):
    outcome = node.cancel_when((node.folder / "ready").exists, "call = 'tasks:slow'")
    assert (outcome.status, outcome.output) == ("cancelled", "started\n")


def test_the_interpreter_needs_no_distrib(node):
    venv.create(node.folder / "env", symlinks=True)
    output = node.run("call = 'tasks:where'\npython = 'env/bin/python'").output
    assert json.loads(output)[:2] == [str(node.folder / "env"), True]


def test_a_function_runs_as_another_user(node, other_user, public_folder):
    (public_folder / "tasks.py").write_text(TASKS)
    config = f"call = 'tasks:where'\nuser = '{other_user.pw_name}'\ncwd = '{public_folder}'"
    assert json.loads(node.run(config).output)[2] == other_user.pw_uid


def test_files_named_like_the_standard_library_do_not_break_the_runner(node):
    (node.folder / "json.py").write_text("raise SystemExit('the wrong json')")
    assert node.run("call = 'tasks:chatty'").status == "ok"


def test_a_function_can_use_a_process_pool(node):
    (node.folder / "pool.py").write_text(
        "from multiprocessing import get_context\n"
        "def double(n): return 2 * n\n"
        "def go():\n"
        "    with get_context('spawn').Pool(1) as pool: return pool.map(double, [1, 2])\n"
    )
    assert node.run("call = 'pool:go'\ntimeout = 30").output == "[2, 4]\n"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("call = 'nowhere:f'", "No module named 'nowhere'"),
        ("call = 'tasks:nothing'", "no attribute 'nothing'"),
        ("call = 'tasks:lazy'", "is a generator"),
        ("call = 'tasks:needs'\npython = 'no/python'", "no/python"),
    ],
)
def test_what_cannot_be_loaded_fails_and_is_found_by_check(node, config, cause):
    [problem] = node.handler(config).check()
    outcome = node.run(config)
    assert cause in problem and cause in outcome.error and outcome.status == "failed"


def test_check_calls_and_writes_nothing(node):
    assert node.handler("call = 'tasks:slow'").check() == []
    assert {path.name for path in node.folder.iterdir()} == {"distrib.toml", "tasks.py"}


@pytest.mark.parametrize(
    ("name", "shown"), [("detached", "<tasks.Detached object"), ("nan", "[nan]"), ("set", "[[1]]")]
)
def test_no_returned_value_makes_finished_work_fail(node, name, shown):
    outcome = node.run("call = 'tasks:odd'", name=name)
    assert outcome.status == "ok" and outcome.output.startswith(shown)


def test_either_spelling_of_a_declared_argument_is_checked_and_passed(node):
    config = "call = 'tasks:typed'\nargs.dry_run = { type = 'bool', default = true }"
    assert "'dry_run': False" in node.run(config, **{"dry-run": "false"}).output
    with pytest.raises(UsageError, match="must be true or false"):
        node.run(config, **{"dry-run": "off"})
