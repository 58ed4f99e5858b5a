"""Links matmul.cc to OpenBLAS, where the `scipy-openblas32` package is installed."""

from __future__ import annotations

import importlib.util
from pathlib import Path

# matmul.cu opens cuBLAS by name. Naming any library puts the toolkit's folders on its search path.
_CUDA = {"cuda_flags": ["-ldl"]}


def options() -> dict[str, list[str]]:
    """Keywords of `ol.load`."""
    # Importing the package would put its symbols before those of SciPy's own copy of OpenBLAS.
    spec = importlib.util.find_spec("scipy_openblas32")
    if spec is None or spec.origin is None:
        return _CUDA
    folder = Path(spec.origin).parent
    return _CUDA | {
        "flags": ["-DBUILTIN_OPENBLAS"],
        "include_dirs": [str(folder / "include")],
        "libraries": [str(folder / "lib" / "libscipy_openblas.so")],
    }
