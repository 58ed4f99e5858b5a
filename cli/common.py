"""Options and output that several commands share."""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Any, TextIO

from oarlock.builder.knobs import parse_knobs
from oarlock.builder.recipe import split_words

_reserved_stdout: TextIO | None = None


def reserve_stdout() -> None:
    """Leaves stdout to `print_json`, for good. All else goes to stderr, a kernel's printf too."""
    global _reserved_stdout
    _reserved_stdout = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def print_json(value: dict[str, Any]) -> None:
    """The one object that `--json` puts on stdout."""
    print(json.dumps(value, indent=2), file=_reserved_stdout, flush=True)


def add_load_options(parser: argparse.ArgumentParser) -> None:
    """The options that stand for the keywords of `ol.load`."""
    group = parser.add_argument_group("building")
    group.add_argument("--name", help="the library's name (default: the first source's stem)")
    for options, dest, metavar, text in (
        ("--flags", "flags", "FLAGS", "compiler flags, written as --flags='-g -Wall'"),
        ("-D", "defines", "NAME[=VALUE]", "define a macro"),
        ("--knob", "knobs", "NAME=32,16,64", "a macro that is a knob, with its default first"),
        ("--targets", "targets", "TARGETS", "the only CPU targets to build, as avx2,avx512"),
        ("-I --include-dirs", "include_dirs", "DIR", "look for headers here too"),
        ("-l --libraries", "libraries", "LIBRARY", "link a library, by its name or path"),
        ("--cuda-flags", "cuda_flags", "FLAGS", "flags for nvcc, as --cuda-flags='-lineinfo'"),
        ("--cuda-archs", "cuda_archs", "ARCHS", "GPU architectures to build for, as sm_80,sm_90"),
    ):
        group.add_argument(
            *options.split(), dest=dest, metavar=metavar, help=text, action="append", default=[]
        )


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `ol.load`."""
    flags = [word for text in args.flags for word in split_words("--flags", text)]
    return {
        "name": args.name,
        "flags": [*flags, *(f"-D{macro}" for macro in args.defines)],
        "include_dirs": args.include_dirs,
        "libraries": args.libraries,
        "cuda_flags": [x for text in args.cuda_flags for x in split_words("--cuda-flags", text)],
        "cuda_archs": " ".join(args.cuda_archs),
        "knobs": parse_knobs(args.knobs),
        "targets": args.targets or None,
    }


def add_scheduler_option(parser: argparse.ArgumentParser) -> None:
    """The option that stands for `client=`."""
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
