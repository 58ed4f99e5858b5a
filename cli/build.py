"""Compiles sources into one library, for every CPU target, and prints where it is."""

from __future__ import annotations

import argparse
import os

from oarlock import builder
from oarlock.builder import prebuilt
from oarlock.cli.common import add_load_options, load_options, print_json
from oarlock.op_registry import _native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", metavar="FILE", nargs="+", help="the library's C++ sources")
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="write a built library here, which ol.load opens without a compiler "
        "(default: only fill the cache)",
    )
    add_load_options(parser)


def run(args: argparse.Namespace) -> int:
    recipe = builder.make_recipe(args.sources, **load_options(args))
    paths = builder.build([(recipe, target) for target in _native.TARGETS], notice=True)
    library = builder.open_recipe(recipe)  # A bad schema shows only at load.
    folder = args.out and os.path.abspath(args.out)
    if folder:
        prebuilt.write_libraries([(recipe, folder)])
        paths = [os.path.join(folder, name) for name in prebuilt.file_names(recipe.name)[:-1]]
    if args.json:
        targets = dict(zip(_native.TARGETS, paths, strict=True))
        ops = [op.name for op in library]
        print_json({"name": recipe.name, "path": folder, "targets": targets, "ops": ops})
    else:
        print(folder or "\n".join(paths))
    return 0
