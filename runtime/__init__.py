"""Graphs of ops: load or trace one, save it, and run it."""

import importlib
from typing import TYPE_CHECKING, Any

from oarlock.op_registry.registry import registry
from oarlock.runtime.execution.predictor import Predictor
from oarlock.runtime.importers.loading import load
from oarlock.runtime.importers.user_rules import add_import_rule
from oarlock.runtime.ir.graph import Graph, ModelError, Node, Spec
from oarlock.runtime.passes import add_rewrite_rule
from oarlock.runtime.tracing.tracer import trace

if TYPE_CHECKING:
    from oarlock.runtime import nn
    from oarlock.runtime.quantization import quantize
    from oarlock.runtime.training.gradients import grad, value_and_grad

__all__ = [
    "Graph",
    "ModelError",
    "Node",
    "Predictor",
    "Spec",
    "add_import_rule",
    "add_rewrite_rule",
    "grad",
    "load",
    "nn",
    "onnx_backend",
    "quantize",
    "registry",
    "trace",
    "value_and_grad",
]

# Serving a model needs none of these, and onnx is an optional extra. Each has its module's name.
_LAZY = {
    "grad": "training.gradients",
    "nn": "nn",
    "onnx_backend": "onnx_backend",
    "quantize": "quantization",
    "value_and_grad": "training.gradients",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_LAZY[name]}")
    return module if _LAZY[name] == name else getattr(module, name)
