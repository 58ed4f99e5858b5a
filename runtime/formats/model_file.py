"""The `.oarlock` file: safetensors, with the graph as JSON in its metadata.

docs/model-format.md describes it.
"""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

from oarlock.op_registry import dtypes
from oarlock.op_registry.schema import Schema
from oarlock.runtime.formats import SUFFIXES, tensor_file
from oarlock.runtime.formats.tensor_file import METADATA, checked, compact_json, field, parse_json
from oarlock.runtime.ir.graph import Array, Graph, ModelError, Node, Spec, Values
from oarlock.runtime.ir.schemas import plain_attribute
from oarlock.runtime.ir.validation import validate

# A name in a file never changes its meaning, so these ops are stored under another than their own.
# runtime/capi/model.cc has the same table.
_STORED_AS = {"oarlock.sum": "oarlock.widening_sum", "oarlock.wrapping_sum": "oarlock.sum"}
_READ_AS = {stored: op for op, stored in _STORED_AS.items()}


def write(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Saves a valid graph. A reader sees the old file or the new one."""
    # Else `rt.load(path).save(path)` would replace an ONNX model with a file that nothing reads.
    if (suffix := Path(path).suffix.lower()) in SUFFIXES.keys() - {".oarlock"}:
        raise ValueError(f"save: {path} ends in {suffix}, but a graph is saved as a .oarlock file")
    text = compact_json(_encode_graph(graph, validate(graph)))
    tensors = {_key(name): array for name, array in graph.constants.items()}
    version = tensor_file.version_for(tensors)
    tensor_file.write(path, tensors, {"oarlock.version": version, "oarlock.graph": text})


def decode(data: memoryview) -> Graph:
    """The graph of a file's contents, of which its constants are views."""
    file = tensor_file.TensorFile(data)
    file.require_version("oarlock.version", "graph")
    fields = parse_json(field(str, file.metadata, "oarlock.graph"), "the graph")
    graph = _decode_graph(fields, file.tensors())
    validate(graph)
    return graph


def _key(name: str) -> str:
    return f"{name}_" if name.startswith(METADATA) else name


def _encode_graph(graph: Graph, schemas: dict[str, Schema]) -> dict[str, Any]:
    return {
        "libraries": sorted({op.rpartition(".")[0] for op in schemas}),
        "inputs": [_encode_spec(spec) for spec in graph.inputs],
        "outputs": [_encode_spec(spec) for spec in graph.outputs],
        "constants": {name: _key(name) for name in graph.constants},
        **({"trainable": graph.trainable} if graph.trainable else {}),
        "nodes": [
            {
                "name": node.name,
                "op": _STORED_AS.get(node.op, node.op),
                "inputs": node.inputs,
                "attributes": {
                    name: _encode_value(plain_attribute(schemas[node.op].params[name], value))
                    for name, value in node.attributes.items()
                },
                "outputs": node.outputs,
            }
            for node in graph.nodes
        ],
    }


def _encode_spec(spec: Spec) -> dict[str, Any]:
    dims = [dim if dim is None or isinstance(dim, str) else int(dim) for dim in spec.shape or ()]
    return {
        "name": spec.name,
        "dtype": None if spec.dtype is None else dtypes.NUMPY_NAMES[str(dtypes.parse(spec.dtype))],
        "shape": None if spec.shape is None else dims,
    }


def _encode_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_encode_value(item) for item in value]
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _decode_graph(fields: dict[str, Any], tensors: dict[str, Array]) -> Graph:
    constants = {}
    for name, key in field(dict, fields, "constants").items():
        if checked(str, key, "a tensor's name") not in tensors:
            raise ModelError(f"it is damaged: it lacks the tensor {key!r}")
        constants[checked(str, name, "a constant's name")] = tensors[key]
    marks = checked(dict, fields.get("trainable", {}), "'trainable'")
    return Graph(
        [_decode_spec(spec) for spec in field(list, fields, "inputs")],
        [_decode_spec(spec) for spec in field(list, fields, "outputs")],
        [_decode_node(node) for node in field(list, fields, "nodes")],
        constants,
        {name: checked(bool, mark, f"whether {name} is trainable") for name, mark in marks.items()},
    )


def _decode_spec(fields: Any) -> Spec:
    name, dtype, shape = field(str, fields, "name"), None, None
    if fields.get("dtype") is not None:
        known = dtypes.parse(field(str, fields, "dtype"))
        if known is None:
            raise ModelError(f"it is damaged: {name} has the dtype {fields['dtype']!r:.60}")
        dtype = dtypes.to_numpy(known)
    if fields.get("shape") is not None:
        shape = tuple(
            dim if dim is None or type(dim) is int else checked(str, dim, "a dim")
            for dim in field(list, fields, "shape")
        )
    return Spec(name, dtype, shape)


def _decode_node(fields: Any) -> Node:
    attributes = {
        name: [*map(_decode_value, value)] if isinstance(value, list) else _decode_value(value)
        for name, value in field(dict, fields, "attributes").items()
    }
    inputs, outputs = (_decode_values(field(dict, fields, x)) for x in ("inputs", "outputs"))
    op = field(str, fields, "op")
    return Node(_READ_AS.get(op, op), inputs, attributes, outputs, field(str, fields, "name"))


def _decode_values(values: dict[str, Any]) -> Values:
    for names in values.values():
        for name in names if isinstance(names, list) else [names]:
            checked(str, name, "a value's name")
    return values


def _decode_value(value: Any) -> Any:
    if isinstance(value, dict) and value.get("float") in ("inf", "-inf", "nan"):
        return float(value["float"])
    return value
