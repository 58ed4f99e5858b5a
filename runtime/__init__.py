"""Graphs of ops: load or trace one, save it, and run it."""

import importlib
from types import ModuleType

from oarlock.op_registry.registry import registry
from oarlock.runtime.graph import Graph, ModelError, Node, Spec
from oarlock.runtime.importers.user_rules import add_import_rule
from oarlock.runtime.loading import load
from oarlock.runtime.passes import add_rewrite_rule
from oarlock.runtime.predictor import Predictor
from oarlock.runtime.tracing import trace

__all__ = [
    "Graph",
    "ModelError",
    "Node",
    "Predictor",
    "Spec",
    "add_import_rule",
    "add_rewrite_rule",
    "load",
    "onnx_backend",
    "registry",
    "trace",
]


def __getattr__(name: str) -> ModuleType:
    """The backend is imported on first use, since onnx is an optional extra."""
    if name != "onnx_backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
