import logging
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/reference/registry.md"


def test_the_examples_run_on_every_store(store_url, monkeypatch):
    monkeypatch.setattr(logging.getLogger("shop"), "handlers", [])
    program = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    assert program.count("sqlite:///distrib.db") == 1
    names = {}
    exec(compile(program.replace("sqlite:///distrib.db", store_url), PAGE, "exec"), names)
    names["registry"].close()
