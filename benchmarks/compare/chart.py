"""Print an SVG bar chart of the results that `python -m benchmarks --json FILE` wrote."""

import argparse
import json
from html import escape
from pathlib import Path

from benchmarks.compare.table import figure, label

_WIDTH, _LABELS, _LONGEST_BAR, _LINE = 760, 290, 380, 20
# Mid tones, which can be read on white and on black.
_TEXT, _OURS, _PEERS = "#747c86", "#2f81f7", "#9aa2ac"


def text(x, y, words, attributes=""):
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'


def bar(result, y, longest):
    width = max(1, _LONGEST_BAR * result["median"] / (longest or 1))
    colour = _OURS if result["system"].startswith("distrib") else _PEERS
    return [
        text(_LABELS - 8, y, label(result), 'text-anchor="end"'),
        f'<rect x="{_LABELS}" y="{y - 11}" width="{width:.1f}" height="13" fill="{colour}"/>',
        text(_LABELS + width + 6, y, figure(result["median"], result["unit"])),
    ]


def draw(heading, groups):
    shapes, y = [text(8, _LINE, heading)], _LINE
    for group in groups:
        y += _LINE + 10
        shapes.append(text(8, y, group[0]["title"], 'font-weight="bold"'))
        longest = max(result["median"] for result in group)
        for result in group:
            y += _LINE
            shapes += bar(result, y, longest)
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 12}" '
        f'viewBox="0 0 {_WIDTH} {y + 12}" font-family="sans-serif" font-size="13" fill="{_TEXT}">'
    )
    return "\n".join([opening, f"<title>{escape(heading)}</title>", *shapes, "</svg>"])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare.chart", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--nodes", type=int, help="default: the largest fleet")
    parser.add_argument(
        "--cases", nargs="+", default=["ping", "clearCache", "true", "burst", "cli"]
    )
    options = parser.parse_args()
    try:
        results = json.loads(options.file.read_text())["results"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read results from {options.file}: {error}")
    nodes = options.nodes or max((result["nodes"] for result in results), default=0)
    groups = [
        [result for result in results if (result["case"], result["nodes"]) == (case, nodes)]
        for case in options.cases
    ]
    if not any(groups):
        parser.error(f"{options.file} has none of these cases with {nodes} nodes")
    heading = f"Medians with {nodes} nodes. Shorter is better; each group has its own scale."
    print(draw(heading, filter(None, groups)))


if __name__ == "__main__":
    main()
