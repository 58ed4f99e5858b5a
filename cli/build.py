"""Compiles sources into one library, for every CPU target, and prints where it is."""

from __future__ import annotations

import argparse
import os
import sys

from oarlock import builder, compile_database
from oarlock.builder import prebuilt
from oarlock.builtin_ops import catalog, families
from oarlock.cli.common import add_load_options, load_options, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", metavar="FILE", nargs="*", help="the library's sources")
    parser.add_argument(
        "--builtins",
        action="store_true",
        help="build the built-in ops instead, for this CPU, so that no first use has to",
    )
    parser.add_argument(
        "--all-targets", action="store_true", help="with --builtins: for other CPUs too"
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="write a built library here, which ol.load opens without a compiler "
        "(default: only fill the cache)",
    )
    parser.add_argument(
        "--no-compile-commands",
        action="store_true",
        help="don't add the sources to compile_commands.json, which editors read",
    )
    add_load_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.builtins:
        return _build_builtins(args)
    if not args.sources:
        raise ValueError("nothing to build: give a FILE, or --builtins")
    recipe = builder.make_recipe(args.sources, **load_options(args))
    if not args.no_compile_commands:  # First, since an editor helps most when the build fails.
        for problem in compile_database.update(recipe):
            print(f"oarlock build: {problem}", file=sys.stderr)
    wanted = prebuilt.targets_for(recipe)
    paths = builder.build([(recipe, target) for target in wanted], notice=True)
    library = builder.open_recipe(recipe)  # A bad schema shows only at load.
    folder = args.out and os.path.abspath(args.out)
    if folder:
        prebuilt.write_libraries([(recipe, folder)])
        paths = [os.path.join(folder, name) for name in prebuilt.file_names(recipe)[:-1]]
    if args.json:
        targets = dict(zip(wanted, paths, strict=True))
        ops = [op.name for op in library]
        print_json({"name": recipe.name, "path": folder, "targets": targets, "ops": ops})
    else:
        print(folder or "\n".join(paths))
    return 0


def _build_builtins(args: argparse.Namespace) -> int:
    if args.sources or args.out or any(load_options(args).values()):
        raise ValueError("--builtins takes no FILE, --out or options for building")
    built = families.build(catalog.families(), args.all_targets)
    if args.json:
        print_json({"families": built, "ops": list(catalog.schemas())})
    else:
        print("\n".join(path for paths in built.values() for path in paths.values()))
    return 0
