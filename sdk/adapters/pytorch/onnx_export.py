"""Teaches both of PyTorch's ONNX exporters an op of `ol.to_torch`, as the node `library.op`."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oarlock.adapters import onnx_nodes
from oarlock.adapters.pytorch import private, tracer
from oarlock.adapters.pytorch.kernels import DTYPES
from oarlock.op_registry import dtypes
from oarlock.op_registry.introspection import library_of, name_of, schema_of
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Param

Attribute = tuple[str, str, Any]
"""A name, "int", "float" or "str", and one such value or a list."""

Emit = Callable[[str, str, Sequence[Any], Sequence[Attribute], int], Sequence[Any]]
"""Adds a node, given its domain, operator, inputs, attributes and number of outputs."""

_OLDEST_OPSET = 9


def register(overload: Any, op: Op) -> None:
    """Makes the TorchScript exporter write a node for each call of this overload."""
    # That exporter is deprecated, and the operator must outlive it.
    if add := getattr(torch.onnx, "register_custom_op_symbolic", None):
        add(overload.name(), functools.partial(_from_torchscript, op), _OLDEST_OPSET)


def notice_export(overload: Any, op: Op) -> None:
    """The same for the default exporter, if it is at work. It runs each call on fake tensors."""
    if torch.onnx.is_in_onnx_export():
        private.teach_onnx_exporter(overload, functools.partial(_from_fx, op))


def _add_node(emit: Emit, op: Op, arguments: dict[str, Any], count: int) -> Sequence[Any]:
    schema = schema_of(op)
    if why := onnx_nodes.obstacle(schema):
        raise ValueError(f"{op.name} cannot be exported to ONNX: {why}")
    inputs = []
    for param in onnx_nodes.node_inputs(schema):
        value = arguments.get(param.name)
        items = (value or []) if param.is_list else [value]
        inputs += [_as_tensor(emit, param, item) for item in items]
    while inputs and inputs[-1] is None:
        inputs.pop()
    attributes = [
        (param.name, param.kind if param.kind in ("float", "str") else "int", value)
        for param, value in onnx_nodes.node_attributes(op, arguments)
    ]
    return emit(name_of(library_of(op)), op.__name__, inputs, attributes, count)


def _as_tensor(emit: Emit, param: Param, value: Any) -> Any:
    """A `host` vector and a shape come as lists of sizes. A node takes a tensor for either."""

    def standard(operator: str, *inputs: Any, **ints: Any) -> Any:
        return emit("", operator, inputs, [(name, "int", x) for name, x in ints.items()], 1)[0]

    def vector(sizes: list[Any]) -> Any:
        if all(isinstance(size, int) for size in sizes):
            return standard("Constant", value_ints=sizes)
        if len(sizes) == 1:
            return standard("Reshape", sizes[0], vector([1]))
        return standard("Concat", *(vector([size]) for size in sizes), axis=0)

    if not isinstance(value, list):
        return value
    return standard("ConstantOfShape", vector(value)) if param.kind == "shape" else vector(value)


def _returns_a_list(op: Op) -> bool:
    outputs = onnx_nodes.node_outputs(schema_of(op))
    if len(outputs) > 1 and any(param.is_list for param in outputs):
        raise ValueError(f"{op.name}: PyTorch cannot export a list that is one of several results")
    return any(param.is_list for param in outputs)


def _refuse_complex(op: Op, fx_node: Any) -> None:
    """The exporter makes a complex tensor a real one with a last dim of 2."""
    values = [node.meta.get("val") for node in (*fx_node.all_input_nodes, fx_node)]
    for value in values:
        for x in value if isinstance(value, list | tuple) else [value]:
            if isinstance(x, torch.Tensor) and x.is_complex():
                raise ValueError(f"{op.name} cannot be exported to ONNX with a {x.dtype} tensor")


def _from_fx(op: Op, fx_node: Any, /, *args: Any, **kwargs: Any) -> Any:
    from onnxscript import ir

    def emit(
        domain: str, name: str, inputs: Sequence[Any], given: Sequence[Attribute], count: int
    ) -> Sequence[Any]:
        types = {"int": "INT", "float": "FLOAT", "str": "STRING"}
        attributes = [
            ir.Attr(key, ir.AttributeType[types[kind] + "S" * isinstance(value, list)], value)
            for key, kind, value in given
        ]
        version = 1 if domain else None
        node = ir.Node(domain, name, inputs, attributes, num_outputs=count, version=version)
        private.add_onnx_node(node)
        return list(node.outputs)

    _refuse_complex(op, fx_node)
    schema = schema_of(op)
    arguments = dict(zip((param.name for param in schema.inputs), args, strict=False)) | kwargs
    if _returns_a_list(op):
        return _add_node(emit, op, arguments, len(fx_node.meta["val"]))
    outputs = _add_node(emit, op, arguments, len(onnx_nodes.node_outputs(schema)))
    return outputs if len(outputs) > 1 else outputs[0]


def _from_torchscript(op: Op, g: Any, /, *args: Any, examples: str = "{}") -> Any:
    def emit(
        domain: str, name: str, inputs: Sequence[Any], given: Sequence[Attribute], count: int
    ) -> Sequence[Any]:
        attributes = {f"{key}_{kind[0]}": value for key, kind, value in given}
        if not domain and name == "Constant":
            attributes = {"value_t": torch.tensor(given[0][2], dtype=torch.int64)}
        inputs = [absent() if value is None else value for value in inputs]
        outputs = g.op(f"{domain or 'onnx'}::{name}", *inputs, outputs=count, **attributes)
        return outputs if count > 1 else [outputs]

    def absent() -> Any:
        value = g.op("prim::Constant")
        value.setType(torch.OptionalType.ofTensor())
        return value

    schema = schema_of(op)
    arguments = {x.name: _unwrap(x, value) for x, value in zip(schema.inputs, args, strict=True)}
    for name, example in json.loads(examples).items():
        if tracer.is_fixed(g.original_node.inputsAt([*arguments].index(name)), g.env):
            arguments[name] = example
    traced = list(g.original_node.outputs())
    if is_list := _returns_a_list(op):
        traced = list(traced[0].uses()[0].user.outputs())  # The tracer unpacks it at once.
    outputs = _add_node(emit, op, arguments, len(traced))
    sizes = tracer.output_sizes(schema, arguments)
    names = [param.name for param in onnx_nodes.node_outputs(schema)]
    for name, output, example in zip(itertools.cycle(names), outputs, traced):
        if isinstance(known := example.type(), torch.TensorType) and known.dim() is not None:
            output.setType(known.with_sizes(sizes.get(name, [None] * known.dim())))
    if is_list:
        return g.op("prim::ListConstruct", *outputs)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _unwrap(param: Param, value: Any) -> Any:
    """A TorchScript argument as the other exporter gives it: plain data, but for tensors."""
    node = value.node()
    if node.mustBeNone():
        return None
    if node.kind() == "prim::ListConstruct":
        return [_unwrap(param, item) for item in node.inputs()]
    if param.kind == "tensor" or node.kind() not in ("prim::Constant", "onnx::Constant"):
        return value
    constant = getattr(node, node.kindOf("value"))("value")
    plain = constant.tolist() if isinstance(constant, torch.Tensor) else constant
    return _onnx_dtypes()[plain] if param.kind == "dtype" else plain


@functools.cache
def _onnx_dtypes() -> dict[int, int]:
    """ONNX's number for each of TorchScript's."""
    return {
        torch.ops.prim.dtype(torch.empty(0, dtype=dtype)): dtypes.INFO[name].onnx
        for name, dtype in DTYPES.items()
    }
