"""`rt.load`: a table from the kind of a file to its reader."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path

from oarlock.runtime.ir.graph import Graph, ModelError

# Each module has a function `read`, and is imported when a file needs it.
_PADDLE = "importers.paddle.importer"
READERS = {
    ".oarlock": "formats.model_file",
    ".onnx": "importers.onnx.importer",
    ".json": _PADDLE,
    ".pdmodel": _PADDLE,
}


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> Graph:
    """Reads an ONNX model, a Paddle inference model (file or folder) or a `.oarlock` file.

    The graph is free of its files. With `mmap`, a `.oarlock` file and ONNX's external data are
    mapped instead: nothing is copied and processes share the weights, but nobody may write into
    those files while the graph is in use.
    """
    return load_listing(path, [], mmap)


def load_listing(path: str | os.PathLike[str], imported: list[Path], mmap: bool = False) -> Graph:
    """`load`, which adds the files that an importer has read to the list."""
    file = Path(path)
    file.stat()
    with naming(path):
        reader = _PADDLE if file.is_dir() else READERS.get(file.suffix.lower())
        if reader is None:
            raise ModelError(f"expected a folder, or a name that ends in {', '.join(READERS)}")
        read = importlib.import_module(f"oarlock.runtime.{reader}").read
        listing = [imported] if reader.startswith("importers") else []
        graph: Graph = read(file, *listing, **({} if reader == _PADDLE else {"mmap": mmap}))
    return graph


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Starts the message of a ModelError with the model's path, unless it does already."""
    try:
        yield
    except ModelError as error:
        if not str(error).startswith(str(Path(path))):
            error.args = (f"{Path(path)}: {error}",)
        raise
