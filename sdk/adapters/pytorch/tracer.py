"""Lets TorchScript's tracer follow a size into an op's argument.

While it traces, a size is a tensor. It follows those into PyTorch's own operators, but any other
gets the example's value as a constant, which is wrong for every other input. The ONNX exporter
then has to tell the sizes that are fixed, which may be attributes, from those that are dynamic.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from oarlock.adapters import onnx_nodes, shapes
from oarlock.adapters.pytorch import private, signatures
from oarlock.adapters.shapes import Shape, Spec, Values
from oarlock.op_registry.schema import Param, Schema

# The operator that makes each type of number out of a tensor.
_NUMBERS = {"int": "aten::Int", "float": "aten::Float", "bool": "aten::Bool"}


def following_sizes(dispatch: Callable[..., Any], name: str, schema: Schema) -> Callable[..., Any]:
    """Wraps the call itself: by the time that a kernel runs, the tensors have become numbers."""
    return functools.partial(_record, dispatch, name, schema)


def _record(
    dispatch: Callable[..., Any], name: str, schema: Schema, /, *given: Any, **kwargs: Any
) -> Any:
    """Traces the call with numbers, and replaces those constants with what they came from.

    The node keeps the numbers as JSON, in its attribute `examples`.
    """
    args, computed, values = [*given], {}, {}
    for index, param in enumerate(schema.inputs):
        argument: Any = args[index] if index < len(args) else kwargs.get(param.name)
        if (number_type := signatures.number_type(schema, param)) is None:
            continue
        kind, is_list = number_type
        if is_list and isinstance(argument, torch.Tensor) and not argument.dim():
            argument = [argument]  # One number counts as a list of one.
        items = argument if isinstance(argument, list | tuple) else [argument]
        takes_numbers = is_list == (items is argument)
        if not (takes_numbers and any(isinstance(x, torch.Tensor) for x in items)):
            continue
        computed[index] = kind, argument
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            numbers = [x.item() if isinstance(x, torch.Tensor) else x for x in items]
        values[param.name] = numbers if is_list else numbers[0]
        if index < len(args):
            args[index] = values[param.name]
        else:
            kwargs[param.name] = values[param.name]
    returned = dispatch(*args, **kwargs)
    if computed:
        graph = private.traced_graph()
        node = graph.insertPoint()
        while (node := node.prev()).kind() != name:  # A list's unpacking may follow.
            assert node.kind() != "prim::Param", "the tracer records every call"
        node.s_("examples", json.dumps(values))
        with graph.insert_point_guard(node):
            for index, (kind, argument) in computed.items():
                node.replaceInput(index, _traced(graph, kind, argument, node.inputsAt(index)))
    return returned


def _traced(graph: Any, kind: str, argument: Any, constant: Any) -> Any:
    if isinstance(argument, list | tuple):
        pairs = zip(argument, constant.node().inputs(), strict=True)
        node = graph.create("prim::ListConstruct", [_traced(graph, kind, *x) for x in pairs])
        return graph.insertNode(node).output().setType(constant.type())
    if not isinstance(argument, torch.Tensor):
        return constant
    tensor = argument.double() if kind == "float" else argument
    return graph.insert(_NUMBERS[kind], [private.traced_value(tensor)])


def is_fixed(argument: Any, exported: Mapping[Any, Any]) -> bool:
    """Whether it comes from constants and fixed sizes alone. `exported` has the ONNX values."""
    pending, seen = [argument], set[Any]()
    while pending:
        node = (value := pending.pop()).node()
        if value in seen or exported[value].node().kind() == "onnx::Constant":
            continue
        seen.add(value)
        if node.kind() == "prim::Param":
            return False
        if node.kind() != "aten::size" or node.inputsSize() != 2:
            pending += node.inputs()
            continue
        tensor, dim = (exported[x] for x in node.inputs())
        sizes = _sizes(tensor) if dim.node().kind() == "onnx::Constant" else None
        if not sizes or sizes[dim.node().t("value").item()] is None:
            return False
    return True


def output_sizes(schema: Schema, arguments: Values) -> dict[str, list[int | None]]:
    """What the schema tells of the shapes of an ONNX node's outputs. A dynamic size is None."""

    def stand_in(param: Param, value: Any) -> Any:  # NaN stays NaN in a dim's arithmetic.
        if isinstance(value, list):
            return [stand_in(param, item) for item in value]
        if not isinstance(value, torch.Value):
            return "f32" if param.kind == "dtype" else value
        if param.kind == "shape":
            return math.nan
        return Spec(tuple(math.nan if n is None else n for n in _sizes(value) or ()), "f32")

    if any(_sizes(value) is None for _, value in shapes.leaves(arguments, torch.Value)):
        return {}
    specs = {param.name: stand_in(param, arguments[param.name]) for param in schema.inputs}
    symbols = shapes.Symbols(schema, specs, shapes.Algebra(np.minimum, np.maximum, _broadcast))
    return {
        param.name: [None if math.isnan(size) else int(size) for size in spec.shape]
        for param in onnx_nodes.node_outputs(schema)
        if param.dims is not None and not param.bounded
        if isinstance(spec := symbols.output(param), Spec)
    }


def _broadcast(a: Shape, b: Shape) -> Shape:
    pairs = itertools.zip_longest(reversed(a), reversed(b), fillvalue=1)
    return tuple(n if m == 1 else m for m, n in pairs)[::-1]


def _sizes(value: Any) -> list[int | None] | None:
    return value.type().varyingSizes() if isinstance(value.type(), torch.TensorType) else None
