"""Tells the user's own files from those installed with Python, a package or the CUDA toolkit.

Installed shared libraries are large, often open their neighbours, and a process should have one
instance of each. So a built library has no copy of one. It records the *place*, such as
`torch/lib/libc10.so`, which leaves out the folder that differs between machines.
"""

from __future__ import annotations

import os
import re
import sys

_IN_A_PACKAGE = re.compile(r".*/(?:site|dist)-packages/(.+)", re.DOTALL)
_STDLIB = os.path.join(os.path.dirname(os.__file__), "")
_PYTHON_LIBS = [os.path.join(prefix, "lib", "") for prefix in (sys.prefix, sys.base_prefix)]


def is_module(path: str) -> bool:
    """Whether a file belongs to the standard library or to an installed package."""
    return path.startswith(_STDLIB) or _IN_A_PACKAGE.fullmatch(path) is not None


def is_library(path: str) -> bool:
    """Whether a shared library belongs to one of those, to Python's environment or the system."""
    return path.startswith(("/usr/lib", "/usr/local/", "/lib", *_PYTHON_LIBS)) or is_module(path)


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
    from oarlock.builder import nvcc

    return [*_PYTHON_LIBS, *nvcc.likely_library_folders(), "/usr/local/lib", "/usr/local/lib64"]
