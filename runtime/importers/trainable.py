"""What a model's file says about which of its constants were trained, and which are one weight."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from oarlock.runtime.ir.graph import Array, Graph, Node

if TYPE_CHECKING:
    import onnx

# What a builder adds to the name of a constant that it rearranges, and to one that is taken.
_ADDED = re.compile(r"(/transposed)+(\.\d+)?$")
_MADE_BY_A_RULE = re.compile(r"/value(\.\d+)?$")
# PyTorch's exporter leaves these in the metadata.
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_TARGET = re.compile(r"(PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*?)'")
_FLOATS = 1, 10, 11, 16  # of `TensorProto.DataType`


def marks(graph: Graph, declared: Mapping[str, bool]) -> dict[str, bool]:
    """`Graph.trainable`, from what is declared by the model's own names."""
    found = {}
    for name, array in graph.constants.items():
        unnamed = False if _MADE_BY_A_RULE.search(name) else None
        mark = declared.get(name, declared.get(_ADDED.sub("", name), unnamed))
        if mark is not None and array.ndim and array.dtype.kind not in "iub":
            found[name] = mark
    return found


def tie_copies(graph: Graph) -> None:
    """Makes one constant of each weight, so that it gets one gradient.

    A builder gives each convolution a transposed view of its own. All views but the first become
    `transpose` nodes of the first, which the passes fold.
    """
    firsts: dict[tuple[str, int], str] = {}
    nodes = []
    for name, view in [*graph.constants.items()]:
        if view.ndim < 2 or view.dtype.kind in "iub":
            continue
        if (first := firsts.setdefault((_ADDED.sub("", name), view.ctypes.data), name)) != name:
            perm = _perm(graph.constants[first], view)
            nodes.append(Node("oarlock.transpose", {"x": first}, {"perm": perm}, {"y": name}, name))
            del graph.constants[name]
    graph.nodes[:0] = nodes


def _perm(array: Array, view: Array) -> list[int]:
    """What transposes the array into this view of it."""
    old, new = (np.lexsort((x.shape, x.strides)) for x in (array, view))
    return [int(axis) for axis in old[np.argsort(new)]]


def declared_by_onnx(graph: onnx.GraphProto) -> dict[str, bool]:
    """ONNX has no such flag. Exporters put weights in initializers, and literals in nodes."""
    declared: dict[str, bool] = {}
    # Some, such as paddle2onnx, put the weights in nodes too.
    if any(x.data_type in _FLOATS and x.dims for x in graph.initializer):
        declared = {y: False for x in graph.node if x.op_type == "Constant" for y in x.output}
    signature = "".join(str(x.value) for x in graph.metadata_props if x.key == _SIGNATURE)
    targets = {name: kind == "PARAMETER" for kind, name in _TARGET.findall(signature)}
    for info in graph.value_info if targets else ():
        for entry in info.metadata_props:
            if entry.key == _FOLDED_FROM:
                sources = re.findall("'(.*?)'", str(entry.value))
                declared[info.name] = any(map(targets.get, sources))
    return declared | targets
