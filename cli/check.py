"""Holds every variant of a library's ops, and their gradients, against their numpy references."""

from __future__ import annotations

import argparse
import contextlib
import sys

import oarlock as ol
from oarlock.checker import checking
from oarlock.cli.common import add_load_options, add_scheduler_option, load_options, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", metavar="FILE", nargs="+", help="C++ sources, or a built library"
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
    add_scheduler_option(parser)
    add_load_options(parser)


def run(args: argparse.Namespace) -> int:
    library = ol.load(args.sources, **load_options(args))
    if args.op is not None and args.op not in vars(library):
        raise ValueError(f"--op {args.op}: the ops are {', '.join(vars(library))}")
    # What a reference prints must not mix with the report.
    with contextlib.redirect_stdout(sys.stderr):
        report = checking.check(
            library if args.op is None else library[args.op],
            seed=args.seed,
            budget=args.budget,
            sanitizers=args.sanitizers,
            client=args.scheduler,
        )
    if args.json:
        print_json(report.to_json())
    else:
        print(report)
    return 0 if report.passed else 1
