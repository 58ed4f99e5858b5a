"""Runs a model on .npy files, and shows its outputs."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import os
import resource
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from oarlock import runtime as rt
from oarlock.cli import models
from oarlock.cli.common import add_load_options, print_json
from oarlock.cli.outputs import named_inputs, named_outputs, spare, write_page
from oarlock.op_registry.dtypes import extends_numpy
from oarlock.op_registry.files import replacing_together
from oarlock.op_registry.text import count
from oarlock.runtime.execution.predictor import model_files
from oarlock.runtime.ir.graph import Array
from oarlock.runtime.reports import drawing, inspection, timing

FORMAT_VERSION = 1
_MOST_JSON_VALUES = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX, Paddle or .oarlock model")
    parser.add_argument(
        "--input", metavar="NAME=FILE.npy", action="append", default=[], help="one for each input"
    )
    parser.add_argument("--save", metavar="DIR", help="write each output as DIR/<index>.npy")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="give up after so long")
    parser.add_argument(
        "--compare",
        action="store_true",
        help="name the first node at which runs with and without the passes differ",
    )
    parser.add_argument("--profile", action="store_true", help="show the time of each node")
    parser.add_argument("--trace", metavar="FILE", help="write those times as a Chrome trace")
    parser.add_argument("--html", metavar="FILE", help="draw the graph with those times")
    models.add_model_options(parser).add_argument(
        "--device", default="cpu", help="cpu, cuda, cuda:N, or cudasim for the simulator"
    )
    add_load_options(parser)


def run(args: argparse.Namespace) -> int:
    written = named_outputs(args, "--html", "--trace")
    if args.compare and not args.optimize:
        raise ValueError("--compare needs the passes, which --no-optimize leaves out")
    feeds = models.read_feeds(args)
    report: dict[str, Any] = {"model": args.model, "version": FORMAT_VERSION}
    # What an op prints must not mix with the report.
    with contextlib.redirect_stdout(sys.stderr):
        predictor = models.open_predictor(args.model, args, written, args.device)
        indices = range(len(predictor.outputs) if args.save else 0)
        saved = {os.path.join(args.save, f"{index}.npy"): "--save" for index in indices}
        spare(saved, named_inputs(args))
        spare({**written, **saved}, model_files(predictor))
        outputs, graph = predictor.run(feeds, args.timeout), predictor.graph
        report["outputs"] = [_output_json(*item) for item in outputs.items()]
        texts = [_output_text(*item) for item in outputs.items()]
        if args.save:
            os.makedirs(args.save, exist_ok=True)
            _save(saved, outputs.values())
        if args.profile or args.trace or args.html:
            profile = timing.profile_of(graph, feeds, args.device)
            if args.profile:
                report["profile"] = [row._asdict() for row in profile.rows]
                texts.append(str(profile))
            if args.trace:
                profile.save(args.trace)
            if args.html:
                write_page(args.html, drawing.render(args.model, graph, profile))
        difference = None
        if args.compare:
            plain = rt.load(args.model)
            compared, difference = inspection.first_difference(plain, graph, feeds, args.device)
            report["compare"] = {
                "passed": not difference,
                "values": compared,
                "first_difference": difference and dataclasses.asdict(difference),
            }
            agreement = f"with and without the passes, the runs agree on {count(compared, 'value')}"
            texts.append(str(difference or agreement))
    if args.json:
        print_json(report)
    else:
        print(*texts, sep="\n\n")
    return 1 if difference else 0


def _output_text(name: str, array: Array) -> str:
    values = np.array2string(array, max_line_width=100, threshold=24, edgeitems=3, precision=5)
    return f"{rt.Spec(name, array.dtype, array.shape)}\n{values}"


def _output_json(name: str, array: Array) -> dict[str, Any]:
    values = None
    if array.size <= _MOST_JSON_VALUES:
        parts = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
        exact = parts if parts.dtype.kind in "iub" else parts.astype(np.float64)
        values = [x if math.isfinite(x) else str(x) for x in exact.ravel().tolist()]
    return {"name": name, "dtype": array.dtype.name, "shape": array.shape, "values": values}


def _save(paths: Iterable[str], arrays: Iterable[Array]) -> None:
    """All of the files, or none, so that the folder never mixes two runs."""
    _, most_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_open_files, most_open_files))
    with replacing_together() as replace:
        for path, array in zip(paths, arrays, strict=True):
            # Given a real file, numpy would seek in it, and not say why a write failed.
            stream = SimpleNamespace(write=replace(path).write)
            # A .npy file has no bfloat16, and float32 holds each one exactly.
            np.save(stream, array.astype(np.float32) if extends_numpy(array.dtype) else array)
