"""Times each variant beside the numpy reference, and against this machine's memory bandwidth.

For a model, it gives percentiles of latency, throughput and peak memory.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import sys
import time

import oarlock as ol
from oarlock.cli import models
from oarlock.cli.call_options import add_call_options, calls
from oarlock.cli.common import print_json
from oarlock.cli.outputs import named_outputs, spare, write_page
from oarlock.op_registry.text import count, duration
from oarlock.progress import progress_bar
from oarlock.runtime.execution.predictor import model_files
from oarlock.runtime.reports import drawing, timing
from oarlock.tuner import comparison, inputs, page
from oarlock.tuner.result import FORMAT_VERSION


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_call_options(parser, comparison.BUDGET_SECONDS)
    models.add_model_options(parser).add_argument(
        "--callers", type=int, default=1, metavar="N", help="threads that run it at once"
    )


def run(args: argparse.Namespace) -> int:
    return _bench_model(args) if models.is_named(args) else _bench_ops(args)


def _bench_model(args: argparse.Namespace) -> int:
    path = args.sources[0]
    if args.op:
        raise ValueError("--op: a model is timed as a whole")
    outputs = named_outputs(args, "--html")
    with contextlib.redirect_stdout(sys.stderr):
        start = time.perf_counter()
        predictor = models.open_predictor(path, args, outputs)
        load_seconds = time.perf_counter() - start
        spare(outputs, model_files(predictor))
        cases = models.made_up_feeds(predictor, args)
        timings = [timing.measure(predictor, x, args.budget, args.callers) for x in cases]
        peak_bytes = timing.peak_memory()
        if args.html:
            profile = timing.profile_of(predictor.graph, cases[0])
            write_page(args.html, drawing.render(path, predictor.graph, profile))
    threads = ol.get_num_threads()
    if args.json:
        whole = {"threads": threads, "load_seconds": load_seconds, "peak_memory_bytes": peak_bytes}
        results = [dataclasses.asdict(each) for each in timings]
        print_json({"model": path, "results": results, **whole, "version": FORMAT_VERSION})
    else:
        print(f"{path} on {count(threads, 'thread')}, loaded in {duration(load_seconds)}")
        print(*timings, f"peak memory of the process: {peak_bytes / 1e6:.0f} MB", sep="\n")
    return 0


def _bench_ops(args: argparse.Namespace) -> int:
    results = []
    # What a reference prints must not mix with the report.
    with contextlib.redirect_stdout(sys.stderr):
        for op, arguments in calls(args):
            with progress_bar("timing") as progress:
                results.append(comparison.compare(op, arguments, args.budget, progress))
    threads, bandwidth = inputs.thread_cap(op), comparison.bandwidth_for(op)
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
