"""Reads an ONNX file and its tensors. Large tensors never pass through protobuf, which copies."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import math
import mmap
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.op_registry import dtypes
from oarlock.runtime.formats.snapshots import snapshot
from oarlock.runtime.importers import protobuf
from oarlock.runtime.ir.graph import Array, ModelError

if TYPE_CHECKING:
    import onnx


def _import_messages() -> Any:
    """onnx's protobuf classes alone. The package itself takes longer to import than most models."""
    package = importlib.util.find_spec("onnx")
    folders = package.submodule_search_locations if package else None
    spec = folders and importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders)
    if not spec or not spec.loader:
        raise ModelError("ONNX models need the onnx package: pip install 'oarlock[onnx]'")
    module = sys.modules.get(spec.name)
    if module is None:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


messages = _import_messages()

_DTYPES = {info.onnx: name for name, info in dtypes.INFO.items() if info.onnx >= 0}
# The field that stands in for raw_data. Elements of under 4 bytes are in int32_data.
_FIELDS = {
    "float32": "float_data",
    "float64": "double_data",
    "complex64": "float_data",
    "complex128": "double_data",
    "int32": "int32_data",
    "int64": "int64_data",
    "uint32": "uint64_data",
    "uint64": "uint64_data",
}
# The way from a model to its tensors, by onnx.proto's field numbers.
_CHILDREN = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor"},
}
# float_data, raw_data and double_data: each is the elements, little-endian and back to back.
_DATA_FIELDS = (4, 9, 10)
_LARGE_BYTES = 4096
_SPAN_KEY = "oarlock.span"


def dtype_of(code: int) -> np.dtype[Any]:
    """The dtype that ONNX's `TensorProto.DataType` stands for."""
    if code not in _DTYPES:
        names = {number: name.lower() for name, number in messages.TensorProto.DataType.items()}
        known = ", ".join(dtypes.NUMPY_NAMES.values())
        raise ModelError(f"the dtype {names.get(code, code)} is not supported, only {known}")
    return dtypes.to_numpy(_DTYPES[code])


class Storage:
    """Where a model's tensors are. Without a path, they are all in its message."""

    def __init__(self, path: Path | None = None, *, mmap: bool = False) -> None:
        self._path, self._mmap = path, mmap
        self._own = snapshot(path, mmap=mmap) if path else memoryview(b"")
        self._own_bytes = np.frombuffer(self._own, np.uint8)
        self._external: dict[Path, memoryview] = {}
        self._links: dict[Path, None] = {}

    def files(self) -> list[Path]:
        """Those that have been read so far."""
        return [*filter(None, [self._path]), *self._links]

    def model(self) -> onnx.ModelProto:
        """The file's message, in which each large tensor only says where its data is."""
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

        model: onnx.ModelProto = messages.ModelProto()
        try:
            model.ParseFromString(_without_data(self._own, 0, len(self._own), "model"))
        except (DecodeError, ValueError) as error:
            raise ModelError(f"it is truncated, garbled or not an ONNX model: {error}") from None
        return model

    def array(self, tensor: onnx.TensorProto) -> Array:
        """A tensor's contents, which may be a view of a file until it is `kept`."""
        try:
            dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
            if min(shape, default=0) < 0:
                raise ModelError(f"its shape is {shape}")
            entries = {entry.key: entry.value for entry in tensor.external_data}
            size = math.prod(shape) * dtype.itemsize
            if _SPAN_KEY in entries:
                data = self._own[slice(*map(int, entries[_SPAN_KEY].split()))]
            elif tensor.data_location == tensor.EXTERNAL:
                offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
                data = self._external_data(entries.get("location", ""), offset, length)
            else:
                data = memoryview(tensor.raw_data or _listed_data(tensor, dtype))
            if len(data) != size:
                raise ModelError(f"it has {len(data)} bytes, but {dtype} {shape} takes {size}")
            return np.frombuffer(data, dtype).reshape(shape)
        except (ModelError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from None

    def sparse_array(self, tensor: onnx.SparseTensorProto) -> Array:
        """A sparse tensor's contents, with its zeros."""
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        (dense.reshape(-1) if indices.ndim == 1 else dense)[tuple(np.atleast_2d(indices.T))] = (
            values
        )
        return dense

    def kept(self, array: Array) -> Array:
        """The array as a graph keeps it: dense, aligned, and free of the model file.

        External data stays in its snapshot where it can.
        """
        is_own = np.may_share_memory(array, self._own_bytes)
        if array.flags.c_contiguous and array.flags.aligned and not is_own:
            return array
        copy = np.array(array, order="C")
        for data in (self._own, *self._external.values()):
            if copy.nbytes >= _LARGE_BYTES and isinstance(data.obj, mmap.mmap):
                data.obj.madvise(mmap.MADV_DONTNEED)  # Pages that were read count as our memory.
        return copy

    def _external_data(self, location: str, offset: int, length: int) -> memoryview:
        if self._path is None:
            raise ModelError(f"its data is in {location!r}; load the model by its path")
        path = (self._path.parent / location).resolve()
        # A model hub's cache links a model and its data into one folder elsewhere.
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        is_plain = not Path(location).is_absolute() and ".." not in Path(location).parts
        if not is_plain or not any(map(path.is_relative_to, folders)):
            raise ModelError(f"its data is in {location!r}, which is outside the model's folder")
        if not path.is_file():
            raise ModelError(f"its data is in {location!r}, but there is no file {path}")
        self._links[self._path.parent / location] = None
        if path not in self._external:
            self._external[path] = snapshot(path, mmap=self._mmap)
        data = self._external[path]
        if not 0 <= offset <= offset + length <= len(data):
            raise ModelError(
                f"its data is {length} bytes from byte {offset} of {location!r},"
                f" which has {len(data)}"
            )
        return data[offset : offset + length]


def _listed_data(tensor: onnx.TensorProto, dtype: np.dtype[Any]) -> bytes:
    """A narrow element is listed as an int32, which for a float holds its bits."""
    field = "int32_data" if dtype.itemsize < 4 else _FIELDS[dtype.name]
    numbers = getattr(tensor, field)[:]
    if field != "int32_data":
        part = np.empty(0, dtype).real.dtype  # A complex number is listed as two.
        return np.array(numbers, part).tobytes()
    return np.array(numbers, np.int32).astype(f"i{dtype.itemsize}").tobytes()


def _without_data(data: memoryview, start: int, end: int, kind: str) -> bytes:
    """The message in `data[start:end]`, with a span in place of each large tensor's data."""
    fields = [
        field for field in protobuf.fields(data, start, end) if field.wire_type == protobuf.BYTES
    ]
    if kind == "tensor":
        parts = [field for field in fields if field.number in _DATA_FIELDS]
        if len(parts) != 1:
            return bytes(data[start:end])
        span = messages.StringStringEntryProto(
            key=_SPAN_KEY, value=f"{parts[0].start} {parts[0].end}"
        )
        note = messages.TensorProto(external_data=[span]).SerializeToString()
        return b"".join([data[start : parts[0].head], data[parts[0].end : end], note])
    pieces: list[bytes | memoryview] = []
    for field in fields:
        child = _CHILDREN[kind].get(field.number)
        if child and field.end - field.start >= _LARGE_BYTES:
            inner = _without_data(data, field.start, field.end, child)
            tag = protobuf.varint(field.number << 3 | protobuf.BYTES)
            pieces += [data[start : field.head], tag, protobuf.varint(len(inner)), inner]
            start = field.end
    return b"".join([*pieces, data[start:end]])
