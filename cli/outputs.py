"""The files that a command writes. None may take the place of a file that it reads."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from oarlock import builder
from oarlock.builder import prebuilt
from oarlock.checker.references import reference_files
from oarlock.op_registry import _native, introspection
from oarlock.op_registry.files import is_stream, write_file
from oarlock.op_registry.library import Library

Outputs = Mapping[str, str]
"""For each path, the option that asks for it."""


def named_outputs(args: argparse.Namespace, *options: str) -> Outputs:
    """The files that these options name. What could not be written is refused before any work."""
    tuning = os.fsdecode(_native.tuning_path())
    outputs = {tuning: "OARLOCK_TUNING"} if args.command == "tune" else {}
    for option in options:
        if (path := getattr(args, option.removeprefix("--"))) is None:
            continue
        if not os.path.isdir(os.path.dirname(path) or ".") or os.path.isdir(path or "."):
            raise ValueError(f"{option} {path}: expected a file's name, in a folder that exists")
        for other, other_option in outputs.items():
            if os.path.realpath(other) == os.path.realpath(path) and not is_stream(path):
                raise ValueError(f"{other_option} and {option} both name {path}")
        outputs[path] = option
    spare(outputs, named_inputs(args))
    return outputs


def spare(outputs: Outputs, inputs: Iterable[str | Path]) -> None:
    """Refuses an output that is one of the inputs, under any name.

    The inputs are only gone through if an output exists, so a generator may work hard to list them.
    """
    if existing := {_identity(path): path for path in outputs if os.path.isfile(path)}:
        for read in filter(os.path.isfile, inputs):
            if path := existing.get(_identity(read)):
                raise ValueError(
                    f"{outputs[path]} would replace {read}, which this command reads; "
                    "pick another name"
                )


def named_inputs(args: argparse.Namespace) -> Iterator[str]:
    """The files that the command line names, and the tuning file unless that is an output."""
    given = vars(args)
    if "model" in given:
        yield args.model
    for option in ("sources", "ops", "feeds", "libraries"):
        yield from given.get(option, ())
    yield from (pair.partition("=")[2] for pair in given.get("input", ()))
    if args.command != "tune":
        yield os.fsdecode(_native.tuning_path())


def library_files(libraries: Iterable[Library]) -> Iterator[str]:
    """Their sources and headers, or built files, and their references."""
    for library in libraries:
        origin = introspection.origin_of(library)
        if isinstance(origin, builder.Recipe):
            yield from builder.own_files(library)
        elif isinstance(origin, str):
            yield from prebuilt.files_of(origin)
        yield from {path for op in library for path in reference_files(op)}


def write_page(path: str, text: str) -> None:
    """Writes `--html`."""
    write_file(path, text.encode(errors="replace"))


def _identity(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
