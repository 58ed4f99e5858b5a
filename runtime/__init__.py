"""Graphs of ops: load or trace one, save it, and run it."""

from oarlock.op_registry.registry import registry
from oarlock.runtime.graph import Graph, ModelError, Node, Spec
from oarlock.runtime.importers.user_rules import add_import_rule

__all__ = [
    "Graph",
    "ModelError",
    "Node",
    "Spec",
    "add_import_rule",
    "registry",
]
