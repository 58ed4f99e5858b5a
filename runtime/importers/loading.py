"""`rt.load`: chooses the reader for a model's file."""

from __future__ import annotations

import os
from pathlib import Path

from oarlock.runtime.formats import SUFFIXES, Sources, model_file
from oarlock.runtime.formats.snapshots import snapshot
from oarlock.runtime.ir.graph import Graph, ModelError, errors_prefixed


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> Graph:
    """Reads an ONNX model, a Paddle inference model (file or folder) or a `.oarlock` file.

    The graph is free of its files. With `mmap`, a `.oarlock` file and ONNX's external data are
    mapped instead: nothing is copied and processes share the weights, but nobody may write into
    those files while the graph is in use.
    """
    return load_listing(path, Sources(), mmap)


def load_listing(path: str | os.PathLike[str], sources: Sources, mmap: bool = False) -> Graph:
    """`load`, which notes in `sources` what the importer has read."""
    file = Path(path)
    file.stat()
    with errors_prefixed(path):
        # A process pays only for the importer that it uses, and onnx is an optional extra.
        match "paddle" if file.is_dir() else SUFFIXES.get(file.suffix.lower()):
            case "oarlock":
                return model_file.decode(snapshot(file, mmap=mmap))
            case "onnx":
                from oarlock.runtime.importers.onnx import importer as onnx_importer

                return onnx_importer.read(file, sources, mmap=mmap)
            case "paddle":
                from oarlock.runtime.importers.paddle import importer as paddle_importer

                return paddle_importer.read(file, sources.files)
        raise ModelError(f"expected a folder, or a name that ends in {', '.join(SUFFIXES)}")
