"""Rounds a model to 8-bit integers, shows each layer's error, and saves it as a .oarlock file.

With --input or --feeds, typical inputs fix the ranges. Without, matmuls find them as they run.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import zipfile
from collections.abc import Iterator

import numpy as np
from rich import filesize

from oarlock import runtime as rt
from oarlock.cli import models
from oarlock.cli.common import add_load_options, print_json
from oarlock.cli.outputs import named_outputs, spare
from oarlock.op_registry.text import count
from oarlock.runtime.formats import Sources
from oarlock.runtime.importers.loading import load_listing
from oarlock.runtime.ir.graph import Array
from oarlock.runtime.quantization import RANGES, LayerError

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX, Paddle or .oarlock model")
    parser.add_argument("--out", metavar="FILE.oarlock", required=True, help="the new model")
    data = parser.add_mutually_exclusive_group()
    data.add_argument(
        "--input",
        metavar="NAME=FILE.npy",
        action="append",
        default=[],
        help="for each input, examples along the first dim",
    )
    for group, option, metavar, text in (
        (data, "--feeds", "FILE.npz", "files that each hold the inputs of one run, by name"),
        (parser, "--keep-float", "LAYER", "leave these layers in float; * is a wildcard"),
        (parser, "--ops", "SOURCE", "first load these op libraries"),
    ):
        group.add_argument(
            option, metavar=metavar, help=text, nargs="+", action="extend", default=[]
        )
    parser.add_argument(
        "--keep-worst", type=int, default=0, metavar="N", help="and those with the largest errors"
    )
    parser.add_argument("--ranges", choices=RANGES, default="minmax", help="(default: %(default)s)")
    parser.add_argument(
        "--percentile", type=float, default=99.99, help="for that --ranges (default: %(default)s)"
    )
    parser.add_argument(
        "--weight-bits",
        type=int,
        choices=(7, 8),
        default=7,
        help="8 is slower on x86 without VNNI (default: %(default)s)",
    )
    add_load_options(parser)


def run(args: argparse.Namespace) -> int:
    outputs = named_outputs(args, "--out")
    if not args.out.lower().endswith(".oarlock"):
        raise ValueError(f"--out is {args.out}, expected a name that ends in .oarlock")
    layers: list[LayerError] = []
    # What an op prints must not mix with the report.
    with contextlib.redirect_stdout(sys.stderr):
        models.load_ops(args, outputs)
        graph = load_listing(args.model, sources := Sources())
        spare(outputs, sources.files)
        feeds = _batches(graph, models.read_feeds(args)) if args.input else None
        quantized = rt.quantize(
            graph,
            map(_read_npz, args.feeds) if args.feeds else feeds,
            ranges=args.ranges,
            percentile=args.percentile,
            weight_bits=args.weight_bits,
            keep_float=args.keep_float,
            keep_worst=args.keep_worst,
            report=layers.append,
        )
    quantized.save(args.out)
    before, after = (sum(x.nbytes for x in g.constants.values()) for g in (graph, quantized))
    if args.json:
        print_json(
            {
                "version": FORMAT_VERSION,
                "path": os.path.abspath(args.out),
                "layers": [layer._asdict() for layer in layers],
                "weight_bytes": {"before": before, "after": after},
            }
        )
    else:
        done = count(sum(layer.mode != "float" for layer in layers), "layer")
        sizes = f"{filesize.decimal(after)} of weights, from {filesize.decimal(before)}"
        print(*layers, f"{args.out}: {done} quantised; {sizes}", sep="\n")
    return 0


def _batches(graph: rt.Graph, arrays: dict[str, Array]) -> Iterator[dict[str, Array]]:
    """One example at a time, or as many as the model's first dim is fixed at."""
    firsts = [spec.shape[0] for spec in graph.inputs if spec.shape]
    size = max([1, *(n for n in firsts if isinstance(n, int))])
    lengths = {len(x) if x.ndim else 0 for x in arrays.values()}
    if len(lengths) > 1 or not min(lengths) or min(lengths) % size:
        shapes = ", ".join(f"{name} has shape {x.shape}" for name, x in arrays.items())
        raise ValueError(
            f"--input: {shapes}, expected one number of examples, a positive multiple of {size}"
        )
    starts = range(0, min(lengths), size)
    return ({name: x[i : i + size] for name, x in arrays.items()} for i in starts)


def _read_npz(path: str) -> dict[str, Array]:
    with open(path, "rb") as file:
        try:
            return dict(np.lib.npyio.NpzFile(file))
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is not a .npz file of numbers: {error}") from error
