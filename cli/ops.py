"""Lists the ops of some files, or else every registered op, with their schemas."""

from __future__ import annotations

import argparse

import oarlock as ol
from oarlock.cli.common import add_load_options, load_options, print_json
from oarlock.op_registry.registry import schemas


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", metavar="FILE", nargs="*", help="a C++ source or a built library; each is loaded"
    )
    add_load_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.files:
        libraries = [ol.load(file, **load_options(args)) for file in args.files]
        listed = [(op.name, op.schema) for library in libraries for op in library]
    else:
        listed = list(schemas().items())
    if args.json:
        print_json({"ops": [{"name": name, "schema": schema} for name, schema in listed]})
    else:
        lines = [name + " ".join(schema.split()) for name, schema in listed]
        print(
            "\n".join(lines) or "No ops are registered. `oarlock ops FILE` lists those of a file."
        )
    return 0
