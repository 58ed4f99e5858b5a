"""Parses a command, runs it, and turns its errors into a message and an exit status.

A command is a module with `add_arguments(parser)` and `run(args)`, which gives the exit status.
Only the chosen one is imported. Every command gets `--json`, and then prints with `print_json`.
"""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

import oarlock as ol
from oarlock.cli.common import print_json, reserve_stdout

COMMANDS = {
    "new": "make a project with a working op, its reference, a test and packaging files",
    "build": "compile a library for every CPU target",
    "ops": "list ops with their schemas",
    "check": "hold every variant and gradient against the numpy reference",
    "tune": "find and record the fastest right variant, knobs and threads",
    "bench": "time each variant beside the numpy reference, or a whole model",
    "run": "run a model, profile it, or compare it with and without the passes",
    "quantize": "round a model to 8-bit integers, and show each layer's error",
    "export": "write a C library that runs a model, for this machine or an ARM device",
    "doctor": "show the CPU, compilers, GPU and cache, and try a build",
}

BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0 for success, 1 for a failed check, 2 for bad usage or input."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser(words[0] if words else "").parse_args(words)
    if args.json and argv is None:  # A caller's own process keeps its stdout.
        reserve_stdout()
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would try another flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (ol.Error, ValueError, TypeError, OSError, MemoryError) as error:
        message = _describe(error)
        print(f"oarlock {args.command}: {message}", file=sys.stderr)
        if args.json:
            print_json({"error": message})
        return BAD_INPUT
    return status


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="oarlock", description=ol.__doc__)
    parser.add_argument("--version", action="version", version=f"oarlock {ol.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name == chosen:
            module = importlib.import_module(f"oarlock.cli.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print one JSON object")
            command.set_defaults(run=module.run)
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory: {error}".removesuffix(": ")
    return str(error)
