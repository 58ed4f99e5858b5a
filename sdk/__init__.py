"""Oarlock: write an operator in C++, load it in a second, check it, tune it and run it."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from oarlock import plugins as _plugins
from oarlock.builder.toolchain import get_include
from oarlock.loader import load, load_inline
from oarlock.op_registry._native import get_num_threads, set_num_threads
from oarlock.op_registry.errors import BuildError, Error, KernelError, SchemaError
from oarlock.op_registry.library import Library
from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import Provider as _Provider
from oarlock.op_registry.registry import providers as _providers
from oarlock.op_registry.registry import registry

if TYPE_CHECKING:
    from oarlock.adapters.jax_ops import to_jax
    from oarlock.adapters.onnx_runtime import onnxruntime_library
    from oarlock.adapters.paddle_ops import to_paddle
    from oarlock.adapters.pytorch.registration import to_torch
    from oarlock.builder.extension import OpExtension, build_ext
    from oarlock.builtin_ops.namespace import ops
    from oarlock.checker.checking import check
    from oarlock.checker.references import indices, offsets, reference
    from oarlock.python_ops import define
    from oarlock.tuner.tuning import tune

__version__ = "0.1.0"

__all__ = [
    "BuildError",
    "Error",
    "KernelError",
    "Library",
    "Op",
    "OpExtension",
    "SchemaError",
    "build_ext",
    "check",
    "define",
    "get_include",
    "get_num_threads",
    "indices",
    "load",
    "load_inline",
    "offsets",
    "onnxruntime_library",
    "ops",
    "reference",
    "registry",
    "set_num_threads",
    "to_jax",
    "to_paddle",
    "to_torch",
    "tune",
]

# Imported on first use, so that `import oarlock` costs no setuptools, Hypothesis or framework.
_LAZY = {
    "OpExtension": "oarlock.builder.extension",
    "_unpickle": "oarlock.pickling",
    "build_ext": "oarlock.builder.extension",
    "check": "oarlock.checker.checking",
    "define": "oarlock.python_ops",
    "indices": "oarlock.checker.references",
    "offsets": "oarlock.checker.references",
    "onnxruntime_library": "oarlock.adapters.onnx_runtime",
    "ops": "oarlock.builtin_ops.namespace",
    "reference": "oarlock.checker.references",
    "to_jax": "oarlock.adapters.jax_ops",
    "to_paddle": "oarlock.adapters.paddle_ops",
    "to_torch": "oarlock.adapters.pytorch.registration",
    "tune": "oarlock.tuner.tuning",
}


def _builtin_schemas() -> dict[str, str]:
    from oarlock.builtin_ops import catalog

    return catalog.schemas()


def _provide_builtin(name: str) -> None:
    from oarlock.builtin_ops import families

    families.provide(name)


def _reduce(value: Library | Op) -> tuple[Any, ...]:
    from oarlock import pickling

    return pickling.reduce(value)


Library._reduce = _reduce
_providers += [_Provider(_builtin_schemas, _provide_builtin, _builtin_schemas), _plugins.provider]


def load_ipython_extension(shell: Any) -> None:
    """Adds `%%oarlock`. `%load_ext oarlock` calls this, and so does the import under IPython."""
    from oarlock import notebook

    notebook.install(shell)


if _shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
    load_ipython_extension(_shell)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
