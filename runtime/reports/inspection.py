"""Looks inside a run: at what the passes changed, and at the calls that the nodes make."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oarlock.op_registry import dtypes
from oarlock.op_registry.op import Op
from oarlock.op_registry.registry import registry
from oarlock.runtime.execution.predictor import Feeds, Predictor
from oarlock.runtime.ir.graph import Array, Graph, Spec
from oarlock.runtime.ir.validation import node_name
from oarlock.tuner.candidates import NodeUse

TOLERANCE = 1e-3
"""Of a value's largest magnitude. It is more for a 16-bit float, four roundings, and for an
8-bit one, a single rounding."""

_ROUNDINGS = 4


@dataclass(frozen=True)
class Difference:
    """The first value that two forms of a graph disagree on."""

    value: str
    node: str
    """That writes it in the plain graph."""
    op: str
    optimized_node: str | None
    """None if the passes made a constant of it."""
    optimized_op: str | None
    message: str

    def __str__(self) -> str:
        made = f"{self.optimized_node} ({self.optimized_op})" if self.optimized_op else "a constant"
        return (
            f"the runs first differ at node {self.node} ({self.op}), which the passes made into "
            f"{made}: {self.value} {self.message}"
        )


def values_of(
    graph: Graph, feeds: Feeds, names: Iterable[str], device: str = "cpu"
) -> dict[str, Array]:
    """Runs the graph as it is, and gives these of its values."""
    exposed = replace(graph, outputs=[Spec(name) for name in dict.fromkeys(names)])
    return Predictor(exposed, device=device, optimize=False).run(feeds)


def first_difference(
    plain: Graph, optimized: Graph, feeds: Feeds, device: str = "cpu"
) -> tuple[int, Difference | None]:
    """How many values both graphs have, and the first of them that differs."""
    before, after = _writers(plain), _writers(optimized)
    shared = [name for name in before if name in after or name in optimized.constants]
    expected, got = (values_of(graph, feeds, shared, device) for graph in (plain, optimized))
    for name in shared:
        if message := _disagreement(got[name], expected[name]):
            node, op = after.get(name) or (None, None)
            return len(shared), Difference(name, *before[name], node, op, message)
    return len(shared), None


def node_calls(graph: Graph, feeds: Feeds) -> Iterator[tuple[Op, dict[str, Any], NodeUse]]:
    """Each node that a run calls a kernel for, with its arguments, slowest first."""
    predictor = Predictor(graph, optimize=False, profile=True)
    predictor.warm_up(feeds)
    predictor.run(feeds)
    rows = [row for row in predictor.profile().rows if not _only_views(registry[row.op])]
    rows.sort(key=lambda row: -row.seconds)
    nodes = [graph.nodes[row.node] for row in rows]
    computed = (name for node in nodes for name in node.reads() if name not in graph.constants)
    values = graph.constants | values_of(graph, feeds, computed)
    for node, row in zip(nodes, rows, strict=True):
        varying = frozenset(param for param, x in node.operands() if x not in graph.constants)
        use = NodeUse(varying, row.variant.partition("@")[0])
        yield registry[node.op], node.arguments(values), use


def _only_views(op: Op) -> bool:
    return all(output.view for output in op._handle.schema().outputs)


def _writers(graph: Graph) -> dict[str, tuple[str, str]]:
    return {
        name: (node_name(graph, index), node.op)
        for index, node in enumerate(graph.nodes)
        for name in node.writes()
    }


def _disagreement(got: Array, expected: Array) -> str:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"is {got.dtype} {got.shape}, but {expected.dtype} {expected.shape} without them"
    if got.dtype.kind in "iub":
        wrong = got != expected
    else:
        wide = np.complex128 if got.dtype.kind == "c" else np.float64
        got64, expected64 = got.astype(wide), expected.astype(wide)
        epsilon = 2.0 ** -dtypes.INFO[dtypes.from_numpy(got.dtype)].fraction_bits
        share = max(TOLERANCE, epsilon * (_ROUNDINGS if got.itemsize > 1 else 1))
        largest = np.abs(expected64).max(initial=0, where=np.isfinite(expected64))
        wrong = ~np.isclose(got64, expected64, rtol=0, atol=share * largest, equal_nan=True)
    if not wrong.any():
        return ""
    index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return (
        f"is {got[index]!s} at {index}, but {expected[index]!s} without them "
        f"({wrong.sum()} of {wrong.size} elements differ)"
    )
