"""The `.oarlock` file: safetensors, with the graph as JSON in its metadata.

docs/model-format.md describes it.
"""

from __future__ import annotations

import json
import math
import mmap
import os
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from oarlock.op_registry import dtypes
from oarlock.op_registry.schema import Schema
from oarlock.runtime.files import replacing
from oarlock.runtime.graph import Array, Graph, ModelError, Node, Spec, Values
from oarlock.runtime.loading import READERS
from oarlock.runtime.schemas import plain_attribute
from oarlock.runtime.validation import MOST_DIMS, validate

VERSION = 1
MOST_HEADER_BYTES = 100_000_000  # the limit of the safetensors library

_ALIGNMENT = 64
_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_STORED_DTYPES = {name.upper(): name for name in dtypes.NUMPY_NAMES}

T = TypeVar("T")


def write(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Saves a valid graph. A reader sees the old file or the new one."""
    # Else `rt.load(path).save(path)` would replace an ONNX model with a file that nothing reads.
    if (suffix := Path(path).suffix.lower()) in READERS.keys() - {".oarlock"}:
        raise ValueError(f"save: {path} ends in {suffix}, but a graph is saved as a .oarlock file")
    schemas = validate(graph)
    header: dict[str, Any] = {
        _METADATA: {
            "oarlock.version": str(VERSION),
            "oarlock.graph": _dumps(_encode_graph(graph, schemas)),
        }
    }
    # The format allows no gaps. With the sizes that are multiples of 64 first, then of 32 and so
    # on, each tensor still starts at a multiple of its element's size, and most at one of 64.
    names = sorted(graph.constants, key=lambda x: -math.gcd(graph.constants[x].nbytes, _ALIGNMENT))
    offset = 0
    for name in names:
        array = graph.constants[name]
        header[_key(name)] = {
            "dtype": dtypes.from_numpy(array.dtype).upper(),
            "shape": array.shape,
            "data_offsets": [offset, offset := offset + array.nbytes],
        }
    text = _dumps(header).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    if len(text) > MOST_HEADER_BYTES:
        raise ModelError(f"the graph takes {len(text)} bytes; the limit is {MOST_HEADER_BYTES}")
    with replacing(path) as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for array in map(graph.constants.__getitem__, names):
            dense = np.ascontiguousarray(array, dtypes.to_numpy(dtypes.from_numpy(array.dtype)))
            file.write(dense.reshape(-1).view(np.uint8).data)


def read(path: Path) -> Graph:
    """The graph, with its constants mapped from the file and read-only."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > MOST_HEADER_BYTES or _LENGTH_BYTES + length > size:
            raise ModelError(
                f"it is cut short, or no .oarlock file: its {size} bytes hold no header of {length}"
            )
        header = _parse(file.read(length), "the header")
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    metadata = _as(dict, header.pop(_METADATA, {}), "the metadata")
    version = metadata.get("oarlock.version")
    if version is None:
        raise ModelError("it is a safetensors file without an Oarlock graph")
    if version != str(VERSION):
        raise ModelError(
            f"it has format version {version!s:.20}, but this Oarlock reads {VERSION}: upgrade it"
        )
    fields = _parse(_field(str, metadata, "oarlock.graph"), "the graph")
    tensors = _map_tensors(header, np.frombuffer(mapping, np.uint8)[_LENGTH_BYTES + length :])
    graph = _decode_graph(fields, tensors)
    validate(graph)
    return graph


def _key(name: str) -> str:
    return f"{name}_" if name.startswith(_METADATA) else name


def _dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _encode_graph(graph: Graph, schemas: dict[str, Schema]) -> dict[str, Any]:
    params = {op: {param.name: param for param in schema.inputs} for op, schema in schemas.items()}
    return {
        "libraries": sorted({op.rpartition(".")[0] for op in schemas}),
        "inputs": [_encode_spec(spec) for spec in graph.inputs],
        "outputs": [_encode_spec(spec) for spec in graph.outputs],
        "constants": {name: _key(name) for name in graph.constants},
        "nodes": [
            {
                "name": node.name,
                "op": node.op,
                "inputs": node.inputs,
                "attributes": {
                    name: _encode_value(plain_attribute(params[node.op][name], value))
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


def _parse(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"it is damaged: {what} is not JSON: {error}") from None
    return _as(dict, parsed, what)


def _as(kind: type[T], value: Any, what: str) -> T:
    if type(value) is not kind:
        raise ModelError(f"it is damaged: {what} is {value!r:.60}, expected {kind.__name__}")
    if isinstance(value, str) and value.encode(errors="ignore").decode() != value:
        raise ModelError(f"it is damaged: {what} is not Unicode text")
    return value


def _field(kind: type[T], fields: Any, name: str) -> T:
    return _as(kind, _as(dict, fields, f"the owner of {name!r}").get(name), repr(name))


def _map_tensors(header: dict[str, Any], data: Array) -> dict[str, Array]:
    tensors = {}
    spans = []
    for key, fields in header.items():
        stored = _STORED_DTYPES.get(_field(str, fields, "dtype"))
        shape = [_as(int, dim, "a dim") for dim in _field(list, fields, "shape")]
        span = [_as(int, at, "an offset") for at in _field(list, fields, "data_offsets")]
        if not stored or len(span) != 2 or len(shape) > MOST_DIMS or min(shape + span) < 0:
            raise ModelError(f"it is damaged: the tensor {key!r} is {fields!r:.200}")
        if span[1] > data.size:
            raise ModelError(f"it is cut short: the tensor {key!r} ends past its last byte")
        try:
            tensors[key] = data[span[0] : span[1]].view(dtypes.to_numpy(stored)).reshape(shape)
        except ValueError:
            raise ModelError(f"it is damaged: the tensor {key!r} does not fill its bytes") from None
        spans.append(span)
    spans.sort()
    if [0, *(end for _, end in spans)] != [*(start for start, _ in spans), data.size]:
        raise ModelError("it is damaged: its tensors overlap, or leave bytes over")
    return tensors


def _decode_graph(fields: dict[str, Any], tensors: dict[str, Array]) -> Graph:
    constants = {}
    for name, key in _field(dict, fields, "constants").items():
        if _as(str, key, "a tensor's name") not in tensors:
            raise ModelError(f"it is damaged: it lacks the tensor {key!r}")
        constants[_as(str, name, "a constant's name")] = tensors[key]
    return Graph(
        [_decode_spec(spec) for spec in _field(list, fields, "inputs")],
        [_decode_spec(spec) for spec in _field(list, fields, "outputs")],
        [_decode_node(node) for node in _field(list, fields, "nodes")],
        constants,
    )


def _decode_spec(fields: Any) -> Spec:
    name, dtype, shape = _field(str, fields, "name"), None, None
    if fields.get("dtype") is not None:
        known = dtypes.parse(_field(str, fields, "dtype"))
        if known is None:
            raise ModelError(f"it is damaged: {name} has the dtype {fields['dtype']!r:.60}")
        dtype = dtypes.to_numpy(known)
    if fields.get("shape") is not None:
        shape = tuple(
            dim if dim is None or type(dim) is int else _as(str, dim, "a dim")
            for dim in _field(list, fields, "shape")
        )
    return Spec(name, dtype, shape)


def _decode_node(fields: Any) -> Node:
    attributes = {
        name: [*map(_decode_value, value)] if isinstance(value, list) else _decode_value(value)
        for name, value in _field(dict, fields, "attributes").items()
    }
    inputs, outputs = (_decode_values(_field(dict, fields, x)) for x in ("inputs", "outputs"))
    return Node(_field(str, fields, "op"), inputs, attributes, outputs, _field(str, fields, "name"))


def _decode_values(values: dict[str, Any]) -> Values:
    for names in values.values():
        for name in names if isinstance(names, list) else [names]:
            _as(str, name, "a value's name")
    return values


def _decode_value(value: Any) -> Any:
    if isinstance(value, dict) and value.get("float") in ("inf", "-inf", "nan"):
        return float(value["float"])
    return value
