"""Which nodes of a fused graph can be quantised, and what users may call them."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from oarlock.runtime.ir.builder import Names
from oarlock.runtime.ir.graph import Array, Graph, Node
from oarlock.runtime.ir.validation import node_name
from oarlock.runtime.ir.values import Operation
from oarlock.runtime.passes import optimize
from oarlock.runtime.passes.editing import Editor
from oarlock.runtime.passes.integer_layers import MOST_TERMS

# For each op, the parameter that varies and the one that is its weight.
_PARAMS = {
    "oarlock.conv": ("x", "weight"),
    "oarlock.conv_transpose": ("x", "weight"),
    "oarlock.gather": ("indices", "x"),
    "oarlock.matmul": ("a", "b"),
}
# Below this, a table is more likely a list of numbers that matter than one of embeddings.
_LEAST_TABLE = (16, 8)
_MOST_FUSED = 64


class Layer(NamedTuple):
    """A node with a constant float32 weight."""

    node: Node
    input_param: str
    weight_param: str
    weight: Array
    axis: int
    """Of the weight, along which each index gets its own scale."""
    names: set[str]
    """All that a user may call it."""

    @property
    def input(self) -> str:
        return str(self.node.inputs[self.input_param])

    @property
    def has_integer_form(self) -> bool:
        is_product = self.node.op in ("oarlock.conv", "oarlock.matmul")
        fits = self.weight.size <= MOST_TERMS * self.weight.shape[self.axis]
        return is_product and fits and not self.node.attributes.get("transpose_a")


def fused(graph: Graph) -> tuple[Graph, list[Layer]]:
    """The graph with each layer as one node, which is named after its product; and those layers."""
    nodes = [replace(node, name=node_name(graph, i)) for i, node in enumerate(graph.nodes)]
    g = Editor(replace(graph, nodes=nodes))
    g.sweep({"pointwise_depthwise_conv": [_apart]})
    source = g.graph()
    result = optimize(source, without=("oarlock.elementwise", "oarlock.pointwise_depthwise_conv"))
    layers = {layer.node.name: layer for layer in _layers_of(result)}
    products = _products_in(layers, source)
    names = Names(node.name for node in result.nodes if node.name not in layers)
    for name, layer in layers.items():
        # An importer names the parts of a node after it, with their op after a slash.
        suffix = "/" + layer.node.op.rpartition(".")[2]
        short = [x.removesuffix(suffix) or x for x in products[name]]
        layer.node.name = names.fresh([*short, name][0])
        layer.names.update(short, products[name], [name, layer.node.name])
    return result, [*layers.values()]


def _apart(g: Editor, call: Operation) -> Any:
    given = {**call.attributes, **call.inputs}
    first = {k.removeprefix("first_"): given.pop(k) for k in [*given] if k.startswith("first_")}
    return g.conv(g.conv(given.pop("x"), **first), groups=call["weight"].shape[-1], **given)


def _layers_of(graph: Graph) -> Iterator[Layer]:
    for node in graph.nodes:
        if node.op not in _PARAMS:
            continue
        x, w = _PARAMS[node.op]
        weight = graph.constants.get(str(node.inputs[w]))
        if weight is None or weight.dtype != np.float32 or node.inputs[x] in graph.constants:
            continue
        axis = _axis(node, weight)
        if axis is not None and weight.size and np.isfinite(weight).all():
            yield Layer(node, x, w, weight, axis, set())


def _axis(node: Node, weight: Array) -> int | None:
    if node.op == "oarlock.gather":
        is_table = weight.ndim == 2 and np.all(np.array(weight.shape) >= _LEAST_TABLE)
        return 0 if is_table and not node.attributes.get("axis") else None
    if node.op == "oarlock.matmul":
        return int(not node.attributes.get("transpose_b")) if weight.ndim == 2 else None
    return weight.ndim - (1 if node.op == "oarlock.conv" else 2) if weight.ndim >= 3 else None


def _products_in(layers: Mapping[str, Layer], source: Graph) -> dict[str, list[str]]:
    """For each layer, the names of the nodes of `source` whose weights it has.

    A fused node has the name of the last one in it, perhaps with a number after a dot. So each
    product is in the nearest layer that is named after a node downstream of it.
    """
    by_last = {re.sub(r"\.\d+$", "", name): x for name, x in layers.items()} | {**layers}
    constants, readers = set(source.constants), defaultdict[str, list[Node]](list)
    for node in source.nodes:
        constants.update(node.writes() if constants.issuperset(node.reads()) else ())
        for value in node.reads():
            readers[value].append(node)
    products: dict[str, list[str]] = {name: [] for name in layers}
    for start in source.nodes:
        pending = [start] if _has_weight(start, constants) else []
        for node in itertools.islice(pending, _MOST_FUSED):
            if (layer := by_last.get(node.name)) and layer.node.op == start.op:
                products[layer.node.name].append(start.name)
                break
            after = [x for value in node.writes() for x in readers[value] if x not in pending]
            pending += [x for x in after if not _has_weight(x, constants)]
    return products


def _has_weight(node: Node, constants: set[str]) -> bool:
    return node.op in _PARAMS and node.inputs[_PARAMS[node.op][1]] in constants


def named_by(patterns: Iterable[str], layers: Sequence[Layer]) -> set[str]:
    """The names of the layers that these names or wildcards stand for."""
    found: set[str] = set()
    for pattern in patterns:
        matched = [x for x in layers if pattern in x.names or fnmatch.filter(x.names, pattern)]
        if not matched:
            shown = ", ".join(layer.node.name for layer in layers[:4]) or "none"
            raise ValueError(
                f"quantize: keep_float has {pattern!r}, which names no layer. They begin: {shown}"
            )
        found.update(layer.node.name for layer in matched)
    return found
