"""Compares every variant of a library's ops, and their gradients, with their references."""

from __future__ import annotations

import argparse
import contextlib
import sys

import oarlock as ol
from oarlock.builder import make_recipe
from oarlock.checker import checking
from oarlock.checker.report import Report
from oarlock.checker.sandbox import cuda_builds, emulation
from oarlock.cli.common import add_load_options, add_scheduler_option, load_options, print_json
from oarlock.op_registry.library import Library


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", metavar="FILE", nargs="+", help="C++ or CUDA sources, or a built library"
    )
    parser.add_argument("--op", metavar="NAME", help="check only this op")
    parser.add_argument(
        "--seed", type=int, default=0, help="one seed gives one result (default: 0)"
    )
    parser.add_argument(
        "--budget", type=float, metavar="SECONDS", help="about how long the trials may take"
    )
    parser.add_argument(
        "--no-sanitizers",
        dest="sanitizers",
        action="store_false",
        help="skip the two builds that find races, and the lines of stray accesses",
    )
    parser.add_argument(
        "--device",
        dest="devices",
        action="append",
        choices=checking.DEVICES,
        help="check only on this one; may be repeated (default: all that the files have)",
    )
    parser.add_argument(
        "--target",
        metavar="TRIPLE",
        help="check the C++ as built for aarch64-linux-gnu or arm-linux-gnueabihf, under qemu",
    )
    add_scheduler_option(parser)
    add_load_options(parser)


def run(args: argparse.Namespace) -> int:
    report = _check(args)
    if args.json:
        print_json(report.to_json())
    else:
        print(report)
    return 1 if report.failures else 2 if report.skipped else 0


def _open(args: argparse.Namespace) -> Library:
    if args.target is None:
        return ol.load(args.sources, **load_options(args))
    if args.scheduler:
        raise ValueError("--target runs on this machine, so it takes no --scheduler")
    return emulation.open_for(make_recipe(args.sources, **load_options(args)), args.target)


def _check(args: argparse.Namespace) -> Report:
    try:
        library = _open(args)
    except ol.BuildError as error:
        # Without nvcc, CUDA sources that are beyond the simulator don't even load.
        if not all(source.lower().endswith(".cu") for source in args.sources):
            raise
        recipe = make_recipe(args.sources, **load_options(args))
        if recipe.host_sources:
            raise
        return Report([], [], [], [], args.seed, [cuda_builds.why_skipped(recipe, str(error))])
    if args.op is not None and args.op not in vars(library):
        raise ValueError(f"--op {args.op}: the ops are {', '.join(vars(library))}")
    # What a reference prints must not mix with the report.
    with contextlib.redirect_stdout(sys.stderr):
        return checking.check(
            library if args.op is None else library[args.op],
            seed=args.seed,
            budget=args.budget,
            sanitizers=args.sanitizers,
            devices=args.devices,
            client=args.scheduler,
        )
