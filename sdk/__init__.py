"""Oarlock: write an operator in C++, load it in a second, check it, tune it and run it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from oarlock.op_registry._native import get_num_threads, set_num_threads
from oarlock.op_registry.errors import BuildError, Error, KernelError, SchemaError
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import registry

if TYPE_CHECKING:
    from oarlock.python_ops import define

__version__ = "0.1.0"

__all__ = [
    "BuildError",
    "Error",
    "KernelError",
    "Library",
    "Op",
    "SchemaError",
    "define",
    "get_num_threads",
    "registry",
    "set_num_threads",
]

# Imported on first use, so that `import oarlock` costs no setuptools, Hypothesis or framework.
_LAZY = {
    "define": "oarlock.python_ops",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
