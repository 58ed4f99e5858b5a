"""Tells a graph's weights from its masks, statistics and tables.

Where the model's file says which is which, that decides. Otherwise a constant is judged by what
the graph does with it, by its values and by its name.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from oarlock.runtime.ir.graph import Array, Graph
from oarlock.runtime.ir.schemas import builtin_name
from oarlock.runtime.training.autodiff import differentiable_inputs

Use = tuple[str, str]
"""A built-in's bare name, or another op's full one, and a parameter."""

# Their outputs hold elements of `x`, so what becomes of those is what becomes of `x`.
_DATA_MOVEMENT = frozenset(
    {"broadcast_to", "cast", "expand_dims", "flatten", "reshape", "slice", "squeeze", "tile"}
    | {"transpose"}
)
_LAYERS = frozenset({"conv", "conv_transpose", "layer_norm", "matmul", "rms_norm", "batch_norm"})
# As in `(x - mean) / sqrt(variance)`.
_OF_STATISTICS = frozenset({("subtract", "b"), ("divide", "b"), ("sqrt", "x"), ("power", "b")})
_OF_BOUNDS = frozenset({"maximum", "minimum", "where"})
_BUFFER_NAME = re.compile(
    r"((^|[._/])(running_mean|running_var(iance)?|inv_freq|mask)"
    r"|^(eager_tmp|generated_tensor)_\d+)"  # what Paddle calls a tensor that is no parameter
    r"(/transposed)?$"
)
# BERT's masks add -10000, and later ones the least float or -inf.
_MASKED = 1e4


def differentiable_constants(graph: Graph) -> list[str]:
    """The floating-point ones by which every op that reads them has a gradient."""
    params = _differentiable_params(graph)
    blocked = {
        x for node in graph.nodes for param, x in node.operands() if param not in params[node.op]
    }
    floats = [name for name, x in graph.constants.items() if x.dtype.char in "efd"]
    return [name for name in floats if name not in blocked]


def weights_among(names: Iterable[str], graph: Graph, outputs: list[str]) -> set[str]:
    """Those of these constants that are trainable by default."""
    uses = _uses(graph, outputs)
    return {
        name
        for name in names
        if name in uses
        and (
            graph.trainable[name]
            if name in graph.trainable
            else _seems_a_weight(name, graph.constants[name], uses[name])
        )
    }


def _seems_a_weight(name: str, array: Array, uses: set[Use]) -> bool:
    ops = {op for op, _ in uses}
    if _BUFFER_NAME.search(name):
        return False
    if ops & _LAYERS:
        return True
    if uses <= _OF_STATISTICS or (array.size == 1 and ops <= _OF_BOUNDS):
        return False
    return not (_is_mask(array, ops) or _is_sinusoid(array))


def _is_mask(array: Array, ops: set[str]) -> bool:
    low, high = (float(array.min()), float(array.max())) if array.size else (0, 0)
    if not -_MASKED < low <= high < np.inf:
        return True
    is_binary = (low, high) == (0, 1) and bool(((array == 0) | (array == 1)).all())
    return is_binary and ops <= {"multiply", "subtract"}


def _is_sinusoid(array: Array) -> bool:
    """A table of positions has a sine and a cosine for each frequency, whose squares sum to 1."""
    width = array.shape[-1]
    if width < 4 or array.size <= width or not 0.9 < array.max() <= 1:
        return False
    return np.allclose(np.square(array, dtype=np.float32).sum(-1), width / 2, rtol=1e-3)


def _uses(graph: Graph, outputs: list[str]) -> dict[str, set[Use]]:
    """For each value, the parameters that take it, or what constants alone make of it."""
    params, constant = _differentiable_params(graph), set(graph.constants)
    for node in graph.nodes:
        if constant.issuperset(node.reads()):
            constant.update(node.writes())
    uses: dict[str, set[Use]] = {name: {("", "")} for name in outputs}
    for node in reversed(graph.nodes):
        op = builtin_name(node.op) or node.op
        later = {use for name in node.writes() for use in uses.get(name, ())}
        is_transparent = op in _DATA_MOVEMENT or constant.issuperset(node.writes())
        for param, name in node.operands():
            if later and param in params[node.op]:
                is_own = not is_transparent or (op, param) in _OF_STATISTICS or op in _LAYERS
                uses.setdefault(name, set()).update({(op, param)} if is_own else later)
    return uses


def _differentiable_params(graph: Graph) -> dict[str, set[str]]:
    return {op: differentiable_inputs(op) for op in {node.op for node in graph.nodes}}
