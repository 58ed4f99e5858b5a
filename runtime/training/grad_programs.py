"""Compiles a traced loss with its gradient, once for all the traces that have its nodes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from oarlock.op_registry.registry import registry
from oarlock.runtime.execution.predictor import Predictor
from oarlock.runtime.ir.constants import same_bits, sealed
from oarlock.runtime.ir.graph import Array, Graph, Spec
from oarlock.runtime.ir.schemas import schema_of
from oarlock.runtime.passes import optimize
from oarlock.runtime.training.autodiff import differentiate

LOSS = "the loss"


class Program(NamedTuple):
    """Forward and backward."""

    predictor: Predictor
    plain: Graph
    """Before its nodes were fused, so that each is a call that the user made, or its gradient."""
    embedded: dict[str, Array]
    """The trace's constants that it holds, folded and packed. The others are feeds."""


class Programs:
    """The latest programs. A constant that differs from one trace to the next becomes a feed."""

    def __init__(self, most: int, stored: np.dtype[Any] | None, threads: int | None) -> None:
        self._most, self._stored, self._threads = most, stored, threads
        self._latest: dict[Hashable, Program] = {}

    def __contains__(self, program: Program) -> bool:
        return any(program is x for x in self._latest.values())

    def program_for(self, forward: Graph, gradients: Mapping[str, str]) -> Program:
        """`gradients` is as in `differentiate`."""
        key = _structure(forward), *gradients
        program = self._latest.pop(key, None)
        earlier = program.embedded if program else forward.constants
        kept = {
            name: array
            for name, array in earlier.items()
            if not program or same_bits(array, forward.constants[name])
        }
        if not program or len(kept) < len(earlier):
            program = self._compile(forward, gradients, {x: sealed(kept[x]) for x in kept})
        self._latest[key] = program
        if len(self._latest) > self._most:
            del self._latest[next(iter(self._latest))]
        return program

    def _compile(
        self, forward: Graph, gradients: Mapping[str, str], embedded: dict[str, Array]
    ) -> Program:
        fed = [Spec(k, x.dtype, x.shape) for k, x in forward.constants.items() if k not in embedded]
        graph = replace(forward, inputs=[*forward.inputs, *fed], constants=embedded)
        plain = differentiate(optimize(graph, fuse=False), LOSS, gradients, self._stored)
        plain.constants = {name: sealed(array) for name, array in plain.constants.items()}
        return Program(Predictor(plain, self._threads), plain, embedded)


def _structure(graph: Graph) -> Hashable:
    """All of a graph, with the code of its ops, but for the contents of its constants.

    Those of `host` inputs count too, since shapes follow from them.
    """
    ops = {node.op: registry[node.op] for node in graph.nodes}
    hosts = {op: [x.name for x in schema_of(op).inputs if x.host] for op in ops}
    on_host = [str(x.inputs.get(param)) for x in graph.nodes for param in hosts[x.op]]
    return (
        (*graph.inputs, *graph.outputs, *ops.values()),
        repr([(x.op, x.inputs, x.attributes, x.outputs) for x in graph.nodes]),
        tuple((name, x.dtype, x.shape) for name, x in graph.constants.items()),
        tuple(graph.constants[name].tobytes() for name in on_host if name in graph.constants),
    )
