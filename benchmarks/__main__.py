"""Time broadcasts to real agent processes, one system's fleet at a time."""

import argparse
import compileall
import json
import os
import platform
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

from benchmarks import ROOT
from benchmarks.compare import systems, table
from benchmarks.compare.cases import CASES, DEFAULT_CASES, measure
from benchmarks.isolation import enter_loopback_namespace


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=systems.ALL, default=systems.DEFAULT)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=DEFAULT_CASES)
    parser.add_argument("--nodes", nargs="+", type=positive, default=[10, 50])
    parser.add_argument("--rounds", type=positive, help="timed rounds; default: fewer if slow")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def time_fleet(system, nodes, cases, rounds):
    with (
        tempfile.TemporaryDirectory(prefix="distrib-bench-") as folder,
        systems.load(system).running(Path(folder), nodes) as fleet,
    ):
        for name in cases:
            case = CASES[name]
            for form, action in case.forms(fleet).items():
                result = {"case": name, "title": case.title, "unit": case.unit, "nodes": nodes}
                result |= {"system": system, "form": form, **measure(case, fleet, action, rounds)}
                figure = table.figure(result["median"], case.unit)
                print(f"{table.label(result)}, {nodes} nodes, {name}: {figure}", file=sys.stderr)
                yield result


def time_all(options):
    """The results, and the fleets that failed. One failure does not cost the whole run."""
    results, failures = [], []
    for nodes in options.nodes:
        is_first = nodes == options.nodes[0]
        cases = [name for name in options.cases if is_first or CASES[name].every_size]
        for system in options.systems if cases else ():
            try:
                for result in time_fleet(system, nodes, cases, options.rounds):
                    results.append(result)  # one by one, to keep those before a failure
            except pytest.skip.Exception as missing_program:
                failures.append(f"{system}, {nodes} nodes: {missing_program.msg}")
            except Exception as error:
                traceback.print_exc()
                failures.append(f"{system}, {nodes} nodes: {error!r:.200}")
    results.sort(key=lambda result: options.cases.index(result["case"]))
    return results, failures


def main():
    options = parse_options()
    isolated = enter_loopback_namespace()
    # pip has compiled what it installed, but not an editable install.
    for folder in ("agent", "benchmarks"):
        compileall.compile_dir(ROOT / folder, quiet=1)
    machine = (
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, "
        f"load {os.getloadavg()[0]:.1f} at the start, "
        f"{'loopback-only' if isolated else 'shared'} network"
    )
    results, failures = time_all(options)
    print(f"\n{machine}\n\n{table.render(results, systems.BASELINE)}")
    if options.json:
        run = {"machine": machine, "results": results, "failures": failures}
        options.json.write_text(json.dumps(run, indent=1) + "\n")
    if failures:
        sys.exit("\n".join(f"failed: {failure}" for failure in failures))


main()
