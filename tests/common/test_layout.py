import ast
import re
from collections import Counter
from pathlib import Path

import distrib

ROOT = Path(__file__).parents[2]


def test_no_two_classes_share_a_name():
    modules = (ast.parse(it.read_bytes()) for it in Path(distrib.__file__).parent.rglob("*.py"))
    classes = (node for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(it.name for it in classes).items() if count > 1] == []


def test_the_manuals_links_lead_to_files_and_headings():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}
