"""The options with which `tune` and `bench` say which calls to time."""

from __future__ import annotations

import argparse
import ast
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

import oarlock as ol
from oarlock.checker.arrays import Arguments, Array
from oarlock.cli.common import add_load_options, load_options
from oarlock.cli.outputs import library_files, named_outputs, spare
from oarlock.op_registry import introspection
from oarlock.tuner import sizes
from oarlock.tuner.inputs import placed

_SIZE = re.compile(r"\s*([\w.]+)\s*=\s*(\d{1,18}(?:[xX]\d{1,18})*)\s*")


def add_call_options(parser: argparse.ArgumentParser, budget: float) -> None:
    """Those that name the ops and their arguments, and `--budget` and `--html`."""
    parser.add_argument(
        "sources",
        metavar="FILE",
        nargs="+",
        help="C++ sources, a built library, a registered op such as oarlock.softmax, or a model; "
        "then any .npy files, for the tensors that they are named after, or else in order",
    )
    for option, metavar, text in (
        ("--op", "NAME", "only this op, which may be a gradient; repeatable"),
        ("--shape", "m=512,n=1024", "sizes by dim name, or a tensor's as x=8x64; one call each"),
        ("--input", "NAME=FILE.npy", "take a tensor from a file; repeat it for a list"),
        ("--set", "NAME=VALUE", "set an attribute, or leave a tensor out with NAME=None"),
        ("--dtype", "[T=]DTYPE", "bind one dtype variable, or all (default: f32 where possible)"),
    ):
        parser.add_argument(option, metavar=metavar, help=text, action="append", default=[])
    parser.add_argument(
        "--budget",
        type=float,
        default=budget,
        metavar="SECONDS",
        help=f"the most for each call, but for the first builds (default: {budget:g})",
    )
    parser.add_argument(
        "--card", type=int, metavar="N", help="time the ops' CUDA kernels, on this card (from 0)"
    )
    parser.add_argument("--html", metavar="FILE", help="also write a page with plots")
    add_load_options(parser)


def calls(args: argparse.Namespace) -> Iterator[tuple[ol.Op, Arguments]]:
    """Each op with each shape. All are tried out first, so that a slip costs no timing."""
    outputs = named_outputs(args, "--html")
    shapes = [parse_sizes(text) for text in args.shape] or [{}]
    types = {k: v.lower() for k, _, v in (text.rpartition("=") for text in args.dtype)}
    values = {name: _literal(text) for name, text in map(parse_pair, args.set)}
    loose = [path for path in args.sources if path.lower().endswith(".npy")]
    ops = _ops([path for path in args.sources if path not in loose], args)
    spare(outputs, library_files(map(introspection.library_of, ops)))
    ops = [placed(op, args.card) for op in ops]
    named = [(name, read_array(path)) for name, path in map(parse_pair, args.input)]
    unnamed = [(os.path.basename(path)[: -len(".npy")], read_array(path)) for path in loose]

    schemas = [introspection.schema_of(op) for op in ops]
    inputs = {param.name for schema in schemas for param in schema.inputs}
    dims = set().union(*map(sizes.names_of, ops))
    for option, names, known in (
        ("--shape", [x for shape in shapes for x in shape if "" not in dims], dims),
        ("--set", values, inputs),
        ("--input", dict(named), inputs),
        ("--dtype", types, {"", *(x for schema in schemas for x in schema.variables)}),
    ):
        if unknown := [name for name in names if name not in known]:
            listed = "; ".join(f"{op.__name__}{op.schema}" for op in ops)
            raise ValueError(f"{option}: there is no {unknown[0]} in {listed}")

    def make(op: ol.Op, shape: sizes.Sizes) -> Arguments:
        return sizes.make_arguments(op, shape, types, values, _arrays(op, named, unnamed))

    pairs = [(op, shape) for op in ops for shape in shapes]
    for pair in pairs[1:]:
        make(*pair)
    return ((op, make(op, shape)) for op, shape in pairs)


def _ops(sources: list[str], args: argparse.Namespace) -> list[ol.Op]:
    if len(sources) == 1 and not os.path.exists(sources[0]) and sources[0] in ol.registry:
        op = ol.registry[sources[0]]
        library, usual = introspection.library_of(op), [op]
    else:
        library = ol.load(sources, **load_options(args))
        usual = [op for op in library if introspection.forward_of(op) is None]
    for name in args.op:
        if name not in vars(library):
            raise ValueError(f"--op {name}: the ops are {', '.join(vars(library))}")
    return [library[name] for name in dict.fromkeys(args.op)] or usual


def parse_sizes(text: str) -> sizes.Sizes:
    """The sizes of one `--shape`, by name."""
    found = {}
    for part in text.split(","):
        if not (match := _SIZE.fullmatch(part)) or match[1] in found:
            raise ValueError(
                f"--shape {text}: expected each name once, as in m=512,n=1024 or x=8x64"
            )
        found[match[1]] = tuple(map(int, match[2].lower().split("x")))
    return found


def parse_pair(text: str) -> tuple[str, str]:
    """The two sides of NAME=VALUE."""
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"expected NAME=VALUE, got {text!r}")
    return name.strip(), value


def _literal(text: str) -> Any:
    """As Python would read it; anything else is a string."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return text


def read_array(path: str) -> Array:
    """The array in a .npy file."""
    with open(path, "rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, EOFError, MemoryError) as error:
            raise ValueError(f"{path} is not a .npy file of numbers: {error}") from error


def _arrays(
    op: ol.Op, named: list[tuple[str, Array]], unnamed: list[tuple[str, Array]]
) -> dict[str, list[Array]]:
    tensors = [p.name for p in introspection.schema_of(op).inputs if p.kind == "tensor"]
    named = named + [(stem, array) for stem, array in unnamed if stem in tensors]
    rest = [array for stem, array in unnamed if stem not in tensors]
    free = [name for name in tensors if name not in dict(named)]
    if len(rest) > len(free):
        raise ValueError(f"there are more .npy files than tensors in {op.__name__}{op.schema}")
    arrays: dict[str, list[Array]] = {}
    for name, array in [*named, *zip(free, rest, strict=False)]:
        arrays.setdefault(name, []).append(array)
    return arrays
