"""Finds each op's fastest right variant, knobs and threads, and records them for later calls.

For a model, it tunes every node on the arguments that a run gives it.
"""

from __future__ import annotations

import argparse
import contextlib
import sys

from oarlock.cli import models
from oarlock.cli.call_options import add_call_options, calls
from oarlock.cli.common import add_scheduler_option, print_json
from oarlock.cli.outputs import write_page
from oarlock.tuner import comparison, page
from oarlock.tuner.result import FORMAT_VERSION, Result
from oarlock.tuner.tuning import BUDGET_SECONDS, tune_call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_call_options(parser, BUDGET_SECONDS)
    add_scheduler_option(parser)
    models.add_model_options(parser)


def run(args: argparse.Namespace) -> int:
    results: list[Result] = []
    comparisons, stdout, op = [], sys.stdout, None
    # What a reference prints must not mix with the report.
    with contextlib.redirect_stdout(sys.stderr):
        for op, arguments, node in (
            models.node_calls(args) if models.is_named(args) else ((*x, None) for x in calls(args))
        ):
            result = tune_call(op, arguments, args.budget, None, args.scheduler, node)
            if not args.json:
                print(*[""] * bool(results), result, sep="\n", file=stdout, flush=True)
            results += result.devices
            if args.html and args.scheduler is None:
                seconds = min(args.budget / 4, comparison.BUDGET_SECONDS)
                comparisons.append(comparison.compare(op, arguments, seconds))
    if args.html:
        bandwidth = comparison.bandwidth_for(op)
        write_page(args.html, page.render("Oarlock tuning", comparisons, results, bandwidth))
    if args.json:
        print_json({"results": [x.to_json() for x in results], "version": FORMAT_VERSION})
    return 0 if all(result.best for result in results) else 1
