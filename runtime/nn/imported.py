"""`nn.Imported`."""

from __future__ import annotations

import contextlib
import copy
import difflib
import inspect
import keyword
import os
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from oarlock.op_registry.registry import registry
from oarlock.runtime.execution.lowering import build_families
from oarlock.runtime.importers.loading import load
from oarlock.runtime.ir.constants import sealed
from oarlock.runtime.ir.graph import Graph, Node
from oarlock.runtime.ir.schemas import by_output, schema_of
from oarlock.runtime.ir.validation import validate
from oarlock.runtime.nn.module import Module
from oarlock.runtime.nn.weights import differentiable_constants, weights_among
from oarlock.runtime.tracing.guards import Fixed


class Imported(Module):
    """A graph, or the model at a path, as a module that takes its inputs and calls its ops.

    By default the model's weights learn, and its masks, statistics, tables and scalars don't.
    `weights` is a test of a name that chooses among the former, or the names of any constants. The
    graph is left as it is: they are copied into the dict `self.weights`. `outputs` names the values
    to give in place of the graph's own, and so cuts off what follows them. One output comes as it
    is, and several as a tuple.
    """

    buffers: frozenset[str] = frozenset()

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
        constants, reachable = program.graph.constants, differentiable_constants(program.graph)
        if weights is None or callable(weights):
            chosen = [*filter(weights, (name for name in reachable if constants[name].ndim))]
            learning = weights_among(chosen, program.graph, program.outputs)
            self.buffers = frozenset(f"weights.{x}" for x in chosen if x not in learning)
        else:
            listed = [weights] if isinstance(weights, str) else weights
            named = (program.transposes[x][0] if x in program.transposes else x for x in listed)
            chosen = _known(named, reachable, "constant with a gradient")
        self.weights = {name: np.array(constants.pop(name)) for name in chosen}
        constants.update({name: sealed(array) for name, array in constants.items()})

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

    def _untie(self, names: Container[str], undo: contextlib.ExitStack) -> None:
        """For a checkpoint in which the convolutions that share a weight have a copy each."""
        undo.callback(setattr, self, "buffers", self.buffers)
        for name, (first, perm) in self._program.transposes.items():
            if f"weights.{name}" in names and first in self.weights and name not in self.weights:
                self.weights[name] = self.weights[first].transpose(perm).copy()
                undo.callback(self.weights.pop, name)
                if f"weights.{first}" in self.buffers:
                    self.buffers = self.buffers | {f"weights.{name}"}


class _Program(Fixed):
    """The part of a graph that some values need. No walk of a module looks into it."""

    def __init__(self, graph: Graph, outputs: list[str]) -> None:
        needed, nodes = set(outputs), []
        self._last_reads: list[set[str]] = []
        for node in reversed(graph.nodes):
            if needed.intersection(node.writes()):
                nodes.append(copy.deepcopy(node))
                self._last_reads.append(set(node.reads()) - needed)
                needed.update(node.reads())
        self._last_reads.reverse()
        constants = {name: x for name, x in graph.constants.items() if name in needed}
        self.graph = Graph([*graph.inputs], [], nodes[::-1], constants, {**graph.trainable})
        self.outputs = outputs
        self.transposes = {
            str(x.outputs["y"]): (str(x.inputs["x"]), x.attributes.get("perm"))
            for x in nodes
            if x.op == "oarlock.transpose" and x.inputs["x"] in constants
        }
        """The values that are a constant transposed: its name, and the order of its axes."""
        build_families(self.graph)

    def run(self, given: dict[str, Any]) -> list[Any]:
        values = self.graph.constants | given
        for node, last_reads in zip(self.graph.nodes, self._last_reads, strict=True):
            if given.keys().isdisjoint(node.writes()):
                _call(node, values)
            for name in last_reads:
                del values[name]
        return [values[name] for name in self.outputs]


def _call(node: Node, values: dict[str, Any]) -> None:
    results = registry[node.op](**node.arguments(values))
    for param, result in by_output(schema_of(node.op), results).items():
        names = node.outputs.get(param)
        if isinstance(names, str):
            values[names] = result
        elif names:
            values.update(zip(names, result, strict=True))


def _known(names: Iterable[str], known: list[str], kind: str) -> list[str]:
    listed = [names] if isinstance(names, str) else [*dict.fromkeys(names)]
    lookup: Container[str] = set(known)
    for name in listed:
        if name not in lookup:
            close = difflib.get_close_matches(str(name), known)
            hint = f"; did you mean {' or '.join(close)}?" if close else ""
            raise ValueError(f"Imported: the graph has no {kind} named {name}{hint}")
    return listed
