"""Links convolution.cc to oneDNN, where the `onednn-devel-cpu-gomp` package is installed."""

from __future__ import annotations

import sys
from pathlib import Path


def options() -> dict[str, list[str]]:
    """Keywords of `ol.load`."""
    # The package has no module to find, and importlib.metadata would slow every model's load.
    for folder in map(Path, sys.path):
        if any(folder.glob("onednn_devel_cpu_gomp-*.dist-info")):
            prefix = folder.absolute().parent.parent.parent  # of lib/python3.x/site-packages
            return {
                "flags": ["-DBUILTIN_ONEDNN"],
                "include_dirs": [str(prefix / "include")],
                "libraries": [str(prefix / "lib" / "libdnnl.so.3"), "gomp"],
            }
    return {}
