"""Finds all that is wrong with a graph, without building or running anything."""

from __future__ import annotations

import contextlib
import functools
import graphlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from oarlock import plugins
from oarlock.builtin_ops import catalog
from oarlock.op_registry import dtypes
from oarlock.op_registry.registry import why_absent
from oarlock.op_registry.schema import Param, Schema
from oarlock.runtime.ir.graph import Graph, ModelError, Node, Spec, Values
from oarlock.runtime.ir.schemas import plain_attribute, schema_of

MOST_DIMS = 32
_MOST_SHOWN = 30


def validate(graph: Graph) -> dict[str, Schema]:
    """The schemas of the graph's ops, by name. Raises one ModelError that lists every problem."""
    uses = Counter(node.op for node in graph.nodes)
    schemas = {}
    for op in uses:
        with contextlib.suppress(KeyError):
            schemas[op] = schema_of(op)
    problems = [*_unknown_ops({op: n for op, n in uses.items() if op not in schemas})]
    problems += [*_tensors(graph), *_values(graph)]
    forms = {op: _Form(schema) for op, schema in schemas.items()}
    for index, node in enumerate(graph.nodes):
        if node.op in forms:
            problems += [f"{_node(graph, index)}: {x}" for x in _arguments(node, forms[node.op])]
    if len(problems) > 1:
        rest = [f"and {len(problems) - _MOST_SHOWN} more"] * (len(problems) > _MOST_SHOWN)
        head = f"the graph has {len(problems)} problems:"
        raise ModelError("\n  ".join([head, *problems[:_MOST_SHOWN], *rest]))
    if problems:
        raise ModelError(problems[0])
    return schemas


def node_name(graph: Graph, index: int) -> str:
    """What messages and tables call a node."""
    return graph.nodes[index].name or f"#{index}"


def _node(graph: Graph, index: int) -> str:
    return f"node {node_name(graph, index)} ({graph.nodes[index].op})"


def _unknown_ops(uses: dict[str, int]) -> Iterator[str]:
    by_library: dict[str, list[str]] = {}
    for op, count in uses.items():
        if reason := why_absent(op):
            yield reason
            continue
        text = f"{op} ({count} node{'s' * (count > 1)})"
        by_library.setdefault(op.rpartition(".")[0], []).append(text)
    for library, ops in by_library.items():
        remedy = (
            "this version of Oarlock has no such built-in"
            if library == catalog.LIBRARY
            else f"first load the op library {library!r}, with ol.load or --ops, or install it"
        )
        if library in plugins.failures:
            remedy = f"the plugin {library} failed to load: {plugins.failures[library]}"
        yield f"the registry lacks {', '.join(ops)}: {remedy}"


def _tensors(graph: Graph) -> Iterator[str]:
    for side, specs in (("input", graph.inputs), ("output", graph.outputs)):
        for spec in specs:
            yield from (f"the {side} {spec.name} {problem}" for problem in _spec(spec))
    for name, array in graph.constants.items():
        if not isinstance(array, np.ndarray | np.generic):
            yield f"the constant {name} is of type {type(array).__name__}, expected a numpy array"
        elif not _is_known(array.dtype):
            yield f"the constant {name} has dtype {array.dtype}, which no op takes"
        elif array.ndim > MOST_DIMS:
            yield f"the constant {name} has {array.ndim} dims, expected at most {MOST_DIMS}"


@functools.lru_cache(maxsize=64)
def _is_known(dtype: np.dtype[Any]) -> bool:
    """numpy works out a dtype's name each time, which costs more than the rest of a node."""
    return dtype.name in dtypes.NUMPY_NAMES.values()


def _spec(spec: Spec) -> Iterator[str]:
    if spec.dtype is not None and dtypes.parse(spec.dtype) is None:
        yield f"has dtype {spec.dtype}, which no op takes"
    sizes = [dim for dim in spec.shape or () if dim is not None and not isinstance(dim, str)]
    if not all(isinstance(size, int | np.integer) and 0 <= size < 2**63 for size in sizes):
        yield f"has the shape {spec.shape}, expected sizes, names and None"
    elif len(spec.shape or ()) > MOST_DIMS:
        yield f"has {len(spec.shape or ())} dims, expected at most {MOST_DIMS}"


def _values(graph: Graph) -> Iterator[str]:
    given = [*(spec.name for spec in graph.inputs), *graph.constants]
    written = [(name, index) for index, node in enumerate(graph.nodes) for name in node.writes()]
    names = Counter([*given, *(name for name, _ in written)])
    yield from (f"the value {name} is defined {n} times" for name, n in names.items() if n > 1)
    for name, count in Counter(spec.name for spec in graph.outputs).items():
        if name not in names:
            yield f"nothing defines the output {name}"
        elif count > 1:
            yield f"the output {name} is listed {count} times"
    writer = dict(written)
    early = []
    for index, node in enumerate(graph.nodes):
        for name in node.reads():
            if name not in names:
                yield f"{_node(graph, index)} reads {name}, which nothing defines"
            elif writer.get(name, -1) >= index and names[name] == 1:
                early.append(f"{_node(graph, index)} reads {name} before the node that writes it")
    if early:
        yield from _cycle(graph, writer) or early


def _cycle(graph: Graph, writer: dict[str, int]) -> list[str]:
    needs = {
        index: [writer[name] for name in node.reads() if name in writer]
        for index, node in enumerate(graph.nodes)
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        path = [node_name(graph, index) for index in error.args[1]]
        shown = path if len(path) <= 10 else [*path[:8], "...", path[-1]]
        return [f"these nodes form a cycle: {' -> '.join(shown)}"]
    return []


class _Form:
    """A schema's parameters, sorted once for all of an op's nodes."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.tensors = {k: x for k, x in schema.params.items() if x.kind in ("tensor", "shape")}
        self.needed = {k: x for k, x in schema.params.items() if x.mut or not _may_lack(x)}
        self.outputs = {param.name: param for param in schema.outputs}


def _arguments(node: Node, form: _Form) -> Iterator[str]:
    schema = form.schema
    yield from _connections(node.inputs, form.tensors, "tensor input")
    yield from _connections(node.outputs, form.outputs, "output")
    for name, value in node.attributes.items():
        param = schema.params.get(name)
        if param is None or param.kind == "tensor" or (param.kind == "shape" and param.is_list):
            yield f"there is no attribute {name}: {schema.text}"
            continue
        try:
            plain_attribute(param, value)
        except TypeError as error:
            yield str(error)
    for name, param in form.needed.items():
        if param.mut:
            yield f"it changes {name} in place, which no node of a graph may"
        elif name not in node.inputs and name not in node.attributes:
            yield f"{name} is missing, expected {param.text}"
    for param in schema.outputs:
        if param.is_list and param.name not in node.outputs and not _may_lack(param):
            yield f"the output {param.name} is a list, so the node must name its values"


def _may_lack(param: Param) -> bool:
    return param.has_default or param.optional or param.saved


def _connections(values: Values, params: dict[str, Param], kind: str) -> Iterator[str]:
    for name, connected in values.items():
        if name not in params:
            yield f"there is no {kind} {name}; there are: {', '.join(params) or 'none'}"
        elif params[name].is_list == isinstance(connected, str):
            yield f"{name} takes {'a list of names' if params[name].is_list else 'one name'}"
