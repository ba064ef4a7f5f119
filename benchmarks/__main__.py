"""Time broadcasts to real agent processes, one system's fleet at a time."""

import argparse
import compileall
import os
import platform
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks import ROOT, systems, table
from benchmarks.cases import CASES, measure
from benchmarks.isolation import enter_loopback_namespace


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=systems.ALL, default=list(systems.ALL))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--nodes", nargs="+", type=positive, help="default: 10 50; 10 on SQLite")
    parser.add_argument("--rounds", type=positive, help="timed rounds; default: each case's own")
    return parser.parse_args()


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def time_system(name, options):
    system = systems.load(name)
    for nodes in options.nodes or system.SIZES:
        with (
            tempfile.TemporaryDirectory(prefix="distrib-bench-") as folder,
            system.running(Path(folder), nodes) as fleet,
        ):
            for case in options.cases:
                timing = measure(CASES[case], fleet, options.rounds)
                print(f"{name}, {nodes} nodes, {case}: {timing.median:.1f} ms", file=sys.stderr)
                yield (case, nodes, name), timing


def main():
    options = parse_options()
    isolated = enter_loopback_namespace()
    # pip has compiled what it installed, but not an editable install.
    for folder in ("agent", "benchmarks"):
        compileall.compile_dir(ROOT / folder, quiet=1)
    load = os.getloadavg()[0]
    timings = {}
    for name in options.systems:
        timings.update(time_system(name, options))
    print(
        f"\n{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, "
        f"load {load:.1f} at the start, {'loopback-only' if isolated else 'shared'} network\n"
    )
    print(table.render(timings, systems.BASELINE))


try:
    main()
except pytest.skip.Exception as missing_server:
    sys.exit(missing_server.msg)
