"""Runs the tests and benchmarks that need a CUDA card, the most important first, into one report.

It downloads nothing, and installs nothing into its Python. See docs/hardware.md.
"""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import machine
from machine import ROOT, CannotRun
from report import Report
from scheduler import Scheduler


class Stage(NamedTuple):
    title: str
    paths: list[str]
    """Files, or folders to search for those that use the mark `gpu`."""
    is_timed: bool = False
    """Whether each test needs the card to itself."""


# A test belongs to the first stage that names it. The last holds the long builds.
STAGES = [
    Stage(
        "Calls, CUDA graphs, predictors and frameworks",
        [
            *(f"tests/op_registry/card/test_{x}.py" for x in ("calls", "capture", "example")),
            "tests/op_registry/card/test_graphs.py",
            "tests/sdk/adapters",
        ],
    ),
    Stage("Speed", ["benchmarks", "tests/op_registry/card/test_tuning.py"], is_timed=True),
    Stage("Built-in ops and models", ["tests"]),
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/gpu_tests", description=__doc__)
    add = parser.add_argument
    add("paths", nargs="*", help="test files or folders, in place of all the stages")
    add("--report", type=Path, default=ROOT / "build/gpu/report.txt", help="default: %(default)s")
    add("--only", type=re.compile, default="", metavar="REGEX", help="the tests whose ids match")
    add("--timeout", type=float, default=240, help="seconds for one test; default: %(default)s")
    jobs = min(8, max(1, len(os.sched_getaffinity(0)) // 2))
    add("--jobs", type=int, default=jobs, help="tests at a time; default: %(default)s")
    options = parser.parse_args()
    if options.jobs < 1 or options.timeout <= 0:
        parser.error("--jobs and --timeout must be positive")
    for path in options.paths:
        if not os.path.exists(path):
            parser.error(f"{path} does not exist")
    return options


def files_of(paths: list[str]) -> list[Path]:
    """Only those that use the mark, so that no other test's imports matter."""
    places = [ROOT / path for path in paths]
    found = [x for at in places for x in (sorted(at.rglob("test_*.py")) if at.is_dir() else [at])]
    return [x for x in found if re.search(r"\bmark\.gpu\b", x.read_text(encoding="utf-8"))]


def run(options: argparse.Namespace, report: Report) -> None:
    report.describe("Machine", machine.hardware())
    report.describe("Packages", machine.packages())
    machine.require_packages()
    environment = machine.environment_with_oarlock()
    description, problem = machine.examine(environment)
    report.describe("Oarlock", description)

    stages = (
        [Stage("Tests", list(map(os.path.abspath, options.paths)))] if options.paths else STAGES
    )
    with Scheduler(report, environment, options.timeout) as scheduler:
        files = [files_of(stage.paths) for stage in stages]
        tests = scheduler.collect(list(dict.fromkeys(x for each in files for x in each)))
        plans = []
        for stage, paths in zip(stages, files, strict=True):
            chosen = [x for path in paths for x in tests.pop(path, []) if options.only.search(x)]
            report.plan(stage.title, chosen)
            plans.append((chosen, 1 if stage.is_timed else options.jobs))
        if problem:
            raise CannotRun(problem)
        for chosen, jobs in plans:
            scheduler.run(chosen, jobs)


def main() -> int:
    options = parse_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    report = Report(options.report)
    try:
        run(options, report)
    except CannotRun as error:
        return report.finish(str(error))
    except KeyboardInterrupt:
        return report.finish("the run was stopped")
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
