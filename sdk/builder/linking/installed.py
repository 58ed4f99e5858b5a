"""Shared libraries that come with a Python package, Python's environment or the CUDA toolkit.

They are large, often open their neighbours, and a process should have one instance of each. So a
built library has no copy of one. It has the *place*, such as `torch/lib/libc10.so`, which leaves
out the folder that differs between machines.
"""

from __future__ import annotations

import os
import re
import sys

from oarlock.builder import nvcc

_IN_A_PACKAGE = re.compile(r".*/(?:site|dist)-packages/(.+)", re.DOTALL)


def place_of(path: str) -> str | None:
    """None for a library of the user's own."""
    if match := _IN_A_PACKAGE.fullmatch(os.path.normpath(path)):
        return match[1]
    folder, name = os.path.split(path)
    return name if os.path.realpath(folder) in map(os.path.realpath, _folders()) else None


def find(place: str) -> str | None:
    """That library on this machine."""
    paths = [os.path.join(folder, place) for folder in sys.path if os.path.isabs(folder)]
    paths += [os.path.join(folder, os.path.basename(place)) for folder in _folders()]
    return next(filter(os.path.isfile, paths), None)


def _folders() -> list[str]:
    own = [os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)]
    return [*own, *nvcc.likely_library_folders(), "/usr/local/lib", "/usr/local/lib64"]
