"""Compiles sources into one library, for every CPU target, and prints where it is."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from oarlock import builder, compile_database
from oarlock.builder import prebuilt
from oarlock.builder.linking import elf
from oarlock.builder.recipe import CPU_TARGETS
from oarlock.builder.toolchain import current_toolchain
from oarlock.builtin_ops import catalog, families
from oarlock.cli.common import add_load_options, load_options, print_json
from oarlock.op_registry import _native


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
        for problem in compile_database.update(_for_an_editor(recipe)):
            print(f"oarlock build: {problem}", file=sys.stderr)
    [whole] = prebuilt.build_whole(current_toolchain(), [recipe], notice=True)
    paths = {key: built.path for key, built in whole.items()}
    ops = _ops_of(recipe, paths)
    folder = args.out and os.path.abspath(args.out)
    if folder:
        prebuilt.write_libraries([(recipe, folder)])
        paths = prebuilt.paths_in(os.path.join(folder, recipe.name + prebuilt.MANIFEST_SUFFIX))
    if args.json:
        print_json({"name": recipe.name, "path": folder, "targets": paths, "ops": ops})
    else:
        print(folder or "\n".join(paths.values()))
    return 0


def _for_an_editor(recipe: builder.Recipe) -> builder.Recipe:
    """With the knobs at their defaults, and for some target even where this CPU runs none."""
    defaults = (f"-D{name}={values[0]}" for name, values in recipe.knobs)
    runs_here = set(recipe.targets) & set(_native.cpu_targets(dot=True))
    targets = recipe.targets if runs_here else ()
    return replace(recipe, flags=(*recipe.flags, *defaults), targets=targets)


def _ops_of(recipe: builder.Recipe, paths: dict[str, str]) -> list[str]:
    """Opens the library, since a bad schema shows only then, unless it is all for better CPUs."""
    found = {x: elf.ops_in(Path(paths[x]).read_bytes()) for x in CPU_TARGETS if x in paths}
    best = next((x for x in _native.cpu_targets(dot=True) if x in found), "")
    elsewhere = sorted(set().union(*found.values()))
    here = builder.open_recipe(recipe) if found.get(best) or not elsewhere else ()
    names = [op.name for op in here]
    return list(dict.fromkeys([*names, *(f"{recipe.name}.{op}" for op in elsewhere)]))


def _build_builtins(args: argparse.Namespace) -> int:
    if args.sources or args.out or any(load_options(args).values()):
        raise ValueError("--builtins takes no FILE, --out or options for building")
    built = families.build(catalog.families(), args.all_targets)
    if args.json:
        print_json({"families": built, "ops": list(catalog.schemas())})
    else:
        print("\n".join(path for paths in built.values() for path in paths.values()))
    return 0
