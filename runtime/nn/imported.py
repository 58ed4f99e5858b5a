"""`nn.Imported`."""

from __future__ import annotations

import difflib
import inspect
import keyword
import os
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from oarlock.op_registry.registry import registry
from oarlock.runtime.autodiff import differentiable_inputs
from oarlock.runtime.graph import Graph, Node
from oarlock.runtime.loading import load
from oarlock.runtime.lowering import build_families
from oarlock.runtime.nn.module import Module
from oarlock.runtime.schemas import schema_of
from oarlock.runtime.validation import validate


class Imported(Module):
    """A graph, or the model at a path, as a module that takes its inputs and calls its ops.

    `weights` chooses the constants that learn, by their names or by a test of a name. By default
    they are all that a gradient can reach, but for scalars. The graph is left as it is: they are
    copied into the dict `self.weights`. `outputs` names the values to give in place of the graph's
    own, and so cuts off what follows them. One output comes as it is, and several as a tuple.
    """

    def __init__(
        self,
        model: Graph | str | os.PathLike[str],
        weights: Iterable[str] | Callable[[str], bool] | None = None,
        outputs: Iterable[str] | None = None,
    ) -> None:
        graph = model if isinstance(model, Graph) else load(model)
        validate(graph)
        inputs = [spec.name for spec in graph.inputs]
        values = [*inputs, *(name for node in graph.nodes for name in node.writes())]
        names = [spec.name for spec in graph.outputs] if outputs is None else outputs
        self._program = program = _Program(graph, _known(names, values, "value"))
        reachable = _reachable_constants(program.graph)
        if weights is None or callable(weights):
            tensors = (name for name in reachable if graph.constants[name].ndim)
            chosen = [*filter(weights, tensors)]
        else:
            chosen = _known(weights, reachable, "constant with a gradient")
        self.weights = {name: np.array(program.graph.constants.pop(name)) for name in chosen}

    @property
    def __signature__(self) -> inspect.Signature:
        """So that `rt.trace` keeps the inputs' names, where Python allows them."""
        names = [spec.name for spec in self._program.graph.inputs]
        if not all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
            names = [f"input_{i}" for i in range(len(names))]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        names = [spec.name for spec in self._program.graph.inputs]
        if len(inputs) > len(names) or named.keys() != set(names[len(inputs) :]):
            raise TypeError(f"Imported: expected the inputs {', '.join(names)}")
        results = self._program.run(dict(zip(names, inputs, strict=False)) | named | self.weights)
        return results[0] if len(results) == 1 else tuple(results)


class _Program:
    """The part of a graph that some values need. No walk of a module looks into it."""

    def __init__(self, graph: Graph, outputs: list[str]) -> None:
        needed, nodes = set(outputs), []
        self._last_reads: list[set[str]] = []
        for node in reversed(graph.nodes):
            if needed.intersection(node.writes()):
                nodes.append(node)
                self._last_reads.append(set(node.reads()) - needed)
                needed.update(node.reads())
        self._last_reads.reverse()
        constants = {name: x for name, x in graph.constants.items() if name in needed}
        self.graph = Graph([*graph.inputs], [], nodes[::-1], constants)
        self._outputs = outputs
        build_families(self.graph)

    def run(self, given: dict[str, Any]) -> list[Any]:
        values = self.graph.constants | given
        for node, last_reads in zip(self.graph.nodes, self._last_reads, strict=True):
            _call(node, values)
            for name in last_reads:
                del values[name]
        return [values[name] for name in self._outputs]


def _call(node: Node, values: dict[str, Any]) -> None:
    tensors = {
        param: values[names] if isinstance(names, str) else [values[name] for name in names]
        for param, names in node.inputs.items()
    }
    results = registry[node.op](**tensors, **node.attributes)
    returned = [param.name for param in schema_of(node.op).outputs if not param.saved]
    for param, result in zip(returned, [results] if len(returned) == 1 else results, strict=True):
        names = node.outputs.get(param)
        if isinstance(names, str):
            values[names] = result
        elif names:
            values.update(zip(names, result, strict=True))


def _reachable_constants(graph: Graph) -> list[str]:
    """The floating-point ones by which every op that reads them has a gradient."""
    ways = {op: differentiable_inputs(op) for op in {node.op for node in graph.nodes}}
    barred = {
        name
        for node in graph.nodes
        for param, names in node.inputs.items()
        if param not in ways[node.op]
        for name in ([names] if isinstance(names, str) else names)
    }
    return [x for x in graph.constants if graph.constants[x].dtype.kind == "f" and x not in barred]


def _known(names: Iterable[str], known: list[str], kind: str) -> list[str]:
    listed = [names] if isinstance(names, str) else [*dict.fromkeys(names)]
    lookup: Container[str] = set(known)
    for name in listed:
        if name not in lookup:
            close = difflib.get_close_matches(str(name), known)
            hint = f"; did you mean {' or '.join(close)}?" if close else ""
            raise ValueError(f"Imported: the graph has no {kind} named {name}{hint}")
    return listed
