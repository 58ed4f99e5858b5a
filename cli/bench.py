"""Times each variant beside the numpy reference, and against this machine's memory bandwidth."""

from __future__ import annotations

import argparse
import contextlib
import sys

import oarlock as ol
from oarlock.cli.calls import add_call_options, calls, write_page
from oarlock.cli.common import print_json
from oarlock.progress import progress_bar
from oarlock.tuner import comparison, page
from oarlock.tuner.result import FORMAT_VERSION, count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_call_options(parser, comparison.BUDGET_SECONDS)


def run(args: argparse.Namespace) -> int:
    results = []
    # What a reference prints must not mix with the report.
    with contextlib.redirect_stdout(sys.stderr):
        for op, arguments in calls(args):
            with progress_bar("timing") as progress:
                results.append(comparison.compare(op, arguments, args.budget, progress))
    threads = ol.get_num_threads()
    bandwidth = comparison.measure_bandwidth(threads)
    if args.html:
        write_page(args.html, page.render("Oarlock benchmark", results, [], bandwidth))
    if args.json:
        machine = {"threads": threads, "bandwidth_gb_per_second": bandwidth / 1e9}
        print_json(
            {"results": [x.to_json() for x in results], **machine, "version": FORMAT_VERSION}
        )
    else:
        print(f"{results[0].device}, {count(threads, 'thread')}")
        print(page.describe_bandwidth(bandwidth), *(x.text(bandwidth) for x in results), sep="\n\n")
    return 0 if all(x.status == "ok" for each in results for x in each.trials.values()) else 1
