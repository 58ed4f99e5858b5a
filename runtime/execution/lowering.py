"""Hands a graph to the native executor: ops resolved and built, and values numbered."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from oarlock.builtin_ops import families
from oarlock.op_registry import _native, dtypes
from oarlock.op_registry.errors import KernelError
from oarlock.op_registry.registry import registry
from oarlock.op_registry.schema import Schema
from oarlock.runtime._executor import Executor
from oarlock.runtime.ir.constants import is_mapped
from oarlock.runtime.ir.graph import Graph, ModelError, Node, Spec
from oarlock.runtime.ir.schemas import builtin_name, plain_attribute
from oarlock.runtime.ir.validation import node_name, validate

ANY_THREADS = 2**31 - 1


class Device(NamedTuple):
    """Where a graph runs."""

    kind: str = "cpu"
    """`cpu`, `cuda` or `cudasim`."""
    card: int = 0


CPU = Device()


class Lowered(NamedTuple):
    """An executor, with the numbers that it knows the graph's values by."""

    executor: Executor
    numbers: dict[str, int]

    def describe(self, feeds: Iterable[Spec]) -> dict[str, Spec]:
        """What feeds of these dtypes and sizes make of the nodes' values, without running them.

        A size that depends on data is None, and what follows from it is left out.
        """
        described = self.executor.describe([(str(_dtype(x)), _sizes(x.shape or ())) for x in feeds])
        return {
            name: Spec(name, dtypes.to_numpy(x[0]), tuple(n if n >= 0 else None for n in x[1]))
            for name, number in self.numbers.items()
            if (x := described[number])
        }


def build_families(graph: Graph, also: Iterable[str] = ()) -> None:
    """Opens the built-ins that the graph calls. One ninja run builds all that the cache lacks."""
    families.load([*_builtins(graph), *also])


def lower(graph: Graph, threads: int = ANY_THREADS, device: Device = CPU) -> Lowered:
    """Validates the graph. The executor keeps the code that the registry has now."""
    schemas = validate(graph)
    build_families(graph)
    if device != CPU:
        families.build_for_device(_builtins(graph), device.kind)
    _native.follow_tuning_file()
    handles = {op: registry[op]._handle for op in schemas}
    written = (name for node in graph.nodes for name in node.writes())
    names = itertools.chain((spec.name for spec in graph.inputs), graph.constants, written)
    numbers = {name: number for number, name in enumerate(names)}
    spare = itertools.count(len(numbers))
    nodes = [
        (handles[node.op], node_name(graph, i), *_arguments(node, schemas[node.op], numbers, spare))
        for i, node in enumerate(graph.nodes)
    ]
    inputs = [_input(spec, numbers[spec.name]) for spec in graph.inputs]
    outputs = [numbers[spec.name] for spec in graph.outputs]
    weights = [(name, numbers[name], x, is_mapped(x)) for name, x in graph.constants.items()]
    try:
        executor = Executor(next(spare), inputs, outputs, nodes, weights, threads, *device)
    except (TypeError, ValueError, MemoryError, KernelError) as error:
        raise ModelError(str(error)) from error
    return Lowered(executor, numbers)


def _builtins(graph: Graph) -> list[str]:
    return [*filter(None, map(builtin_name, {node.op for node in graph.nodes}))]


def _arguments(
    node: Node, schema: Schema, numbers: dict[str, int], spare: Iterator[int]
) -> tuple[dict[int, list[int]], dict[int, Any]]:
    values, attributes = {}, {}
    for index, param in enumerate((*schema.inputs, *schema.outputs)):
        is_input = index < len(schema.inputs)
        names = (node.inputs if is_input else node.outputs).get(param.name)
        if names is not None:
            values[index] = [numbers[x] for x in ([names] if isinstance(names, str) else names)]
        elif is_input and param.name in node.attributes:
            value = plain_attribute(param, node.attributes[param.name])
            attributes[index] = dtypes.parse(value) if param.kind == "dtype" else value
        elif not (is_input or param.saved or param.optional):
            values[index] = [next(spare)]  # The kernel writes it, though nothing reads it.
    return values, attributes


def _input(spec: Spec, number: int) -> tuple[str, int, str | None, list[int] | None, str]:
    sizes = None if spec.shape is None else list(_sizes(spec.shape))
    return spec.name, number, _dtype(spec), sizes, spec.shape_text()


def _dtype(spec: Spec) -> str | None:
    return None if spec.dtype is None else dtypes.parse(spec.dtype)


def _sizes(shape: tuple[int | str | None, ...]) -> tuple[int, ...]:
    return tuple(-1 if dim is None or isinstance(dim, str) else int(dim) for dim in shape)
