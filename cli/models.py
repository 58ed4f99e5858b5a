"""The options with which `run`, `bench` and `tune` open a model and feed it."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Iterator

import numpy as np

import oarlock as ol
from oarlock import runtime as rt
from oarlock.checker.arrays import Arguments, is_float
from oarlock.cli.call_options import parse_pair, parse_sizes, read_array
from oarlock.cli.common import load_options
from oarlock.cli.outputs import Outputs, library_files, named_outputs, spare
from oarlock.runtime.execution.predictor import model_files
from oarlock.runtime.formats import SUFFIXES
from oarlock.runtime.ir.graph import Array
from oarlock.runtime.reports import inspection
from oarlock.tuner import inputs
from oarlock.tuner.candidates import NodeUse
from oarlock.tuner.sizes import Sizes


def add_model_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Adds them as a group, which it returns."""
    group = parser.add_argument_group("models")
    group.add_argument(
        "--ops",
        metavar="SOURCE",
        nargs="+",
        action="extend",
        default=[],
        help="first load these op libraries, each a C++ source or a built library",
    )
    group.add_argument("--threads", type=int, metavar="N", help="the most that a run may use")
    group.add_argument(
        "--no-optimize", dest="optimize", action="store_false", help="leave out the passes"
    )
    return group


def is_named(args: argparse.Namespace) -> bool:
    """Whether `tune` or `bench` got a model, in place of ops. Refuses options of the other form."""
    first, *others = args.sources
    is_model = os.path.isdir(first) or os.path.splitext(first)[1].lower() in SUFFIXES
    for_ops = {"--set": args.set, "--dtype": args.dtype}
    for_models = {
        "--ops": args.ops,
        "--threads": args.threads is not None,
        "--no-optimize": not args.optimize,
    }
    for option, is_given in (for_ops if is_model else for_models).items():
        if is_given:
            raise ValueError(f"{option} is {'not' if is_model else 'only'} for a model")
    if is_model and others:
        raise ValueError(f"{others[0]}: a model takes --input NAME=FILE.npy and --ops SOURCE")
    return is_model


def load_ops(args: argparse.Namespace, outputs: Outputs) -> None:
    """Follows `--ops`, unless one of the command's outputs is a file of those libraries."""
    libraries = [ol.load(source, **load_options(args)) for source in args.ops]
    spare(outputs, library_files(libraries))


def open_predictor(
    path: str, args: argparse.Namespace, outputs: Outputs, device: str = "cpu"
) -> rt.Predictor:
    """The model, after its op libraries."""
    if args.threads is not None:
        ol.set_num_threads(args.threads)
    load_ops(args, outputs)
    return rt.Predictor(path, device=device, optimize=args.optimize)


def read_feeds(args: argparse.Namespace) -> dict[str, Array]:
    """Those that `--input` names."""
    feeds = {}
    for name, path in map(parse_pair, args.input):
        if name in feeds:
            raise ValueError(f"--input {name} is given twice")
        feeds[name] = read_array(path)
    return feeds


def made_up_feeds(predictor: rt.Predictor, args: argparse.Namespace) -> list[dict[str, Array]]:
    """For each `--shape`: the feeds of `--input`, and made-up ones for the other inputs."""
    given, specs = read_feeds(args), predictor.inputs
    names = {x for spec in specs for x in (spec.name, *(spec.shape or ())) if isinstance(x, str)}
    bound = {
        dim: (size,)
        for spec in specs
        if spec.name in given
        for dim, size in zip(spec.shape or (), given[spec.name].shape, strict=False)
        if isinstance(dim, str)
    }
    cases = []
    for sizes in [parse_sizes(text) for text in args.shape] or [{}]:
        if unknown := [name for name in sizes if name not in names]:
            raise ValueError(f"--shape: there is no {unknown[0]} in {', '.join(map(str, specs))}")
        lacking = [spec for spec in specs if spec.name not in given]
        cases.append(given | {spec.name: _made_up(spec, {**bound, **sizes}) for spec in lacking})
    return cases


def node_calls(args: argparse.Namespace) -> Iterator[tuple[ol.Op, Arguments, NodeUse]]:
    """The model's calls, one for each key of the tuning file."""
    outputs = named_outputs(args, "--html")
    predictor = open_predictor(args.sources[0], args, outputs)
    spare(outputs, model_files(predictor))
    ops = {node.op for node in predictor.graph.nodes}
    chosen = {op for op in ops if not args.op or {op, op.rpartition(".")[2]} & {*args.op}}
    if args.op and not chosen:
        raise ValueError(f"--op {args.op[0]}: the model's ops are {', '.join(sorted(ops))}")
    seen = set()
    for feeds in made_up_feeds(predictor, args):
        for op, given, use in inspection.node_calls(predictor.graph, feeds):
            key = inputs.key_of(op, given, ol.get_num_threads())
            if op.name in chosen and key not in seen:
                seen.add(key)
                yield op, inputs.copy_arguments(op, (), given), use


def _made_up(spec: rt.Spec, sizes: Sizes) -> Array:
    """Normal floats, or zeros, which any index may be. A dynamic dim without a size is 1."""
    if spec.dtype is None or (spec.shape is None and spec.name not in sizes):
        raise ValueError(f"the model leaves {spec} open: pass --input {spec.name}=FILE.npy")
    guessed = [
        x or "?" for x in (spec.shape or ())[1:] if not isinstance(x, int) and x not in sizes
    ]
    if guessed and spec.name not in sizes:
        print(f"note: {spec} gets 1 for {', '.join(guessed)}; see --shape", file=sys.stderr)
    shape = sizes.get(spec.name) or [
        sizes.get(dim or "", (1,))[0] if dim is None or isinstance(dim, str) else dim
        for dim in spec.shape or ()
    ]
    if not is_float(spec.dtype):
        return np.zeros(shape, spec.dtype)
    normal = functools.partial(np.random.default_rng(0).standard_normal, shape)
    return np.asarray(normal() + 1j * normal() if spec.dtype.kind == "c" else normal(), spec.dtype)
