"""Graphs of ops: load or trace one, save it, and run it."""

from oarlock.op_registry.registry import registry
from oarlock.runtime.graph import Graph, ModelError, Node, Spec

__all__ = [
    "Graph",
    "ModelError",
    "Node",
    "Spec",
    "registry",
]
