"""The safetensors format, which models and checkpoints are stored in."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from oarlock.op_registry import dtypes
from oarlock.op_registry.files import replacing
from oarlock.runtime.ir.graph import Array, ModelError
from oarlock.runtime.ir.validation import MOST_DIMS

VERSIONS = ("1", "2")
"""Of models and of checkpoints. The second is for files with a dtype that the first lacked."""
MOST_HEADER_BYTES = 100_000_000  # the limit of the safetensors library

_ALIGNMENT = 64
_LENGTH_BYTES = 8
METADATA = "__metadata__"
_STORED_DTYPES = {
    info.safetensors_name: name for name, info in dtypes.INFO.items() if info.safetensors_name
}
_SINCE_VERSION_2 = {"u16", "u32", "u64", "f8e4m3", "f8e5m2", "c64", "c128"}
# safetensors has no complex128. This key of the metadata lists the tensors that are stored as
# float64 instead, with a last dim of 2.
_COMPLEX128 = "oarlock.complex128"

T = TypeVar("T")


def version_for(tensors: Mapping[str, Array]) -> str:
    """The earliest that can hold them, so that older releases read what they can."""
    return VERSIONS[any(dtypes.from_numpy(x.dtype) in _SINCE_VERSION_2 for x in tensors.values())]


def write(
    path: str | os.PathLike[str], tensors: Mapping[str, Array], metadata: dict[str, str]
) -> None:
    """A reader sees the old file or the new one."""
    stored = {name: dtypes.from_numpy(array.dtype) for name, array in tensors.items()}
    if paired := [name for name in tensors if stored[name] == "c128"]:
        metadata = metadata | {_COMPLEX128: compact_json({"tensors": paired})}
    header: dict[str, Any] = {METADATA: metadata}
    # The format allows no gaps. With the sizes that are multiples of 64 first, then of 32 and so
    # on, each tensor still starts at a multiple of its element's size, and most at one of 64.
    names = sorted(tensors, key=lambda x: -math.gcd(tensors[x].nbytes, _ALIGNMENT))
    offset = 0
    for name in names:
        array, is_paired = tensors[name], stored[name] == "c128"
        header[name] = {
            "dtype": dtypes.INFO["f64" if is_paired else stored[name]].safetensors_name,
            "shape": (*array.shape, 2) if is_paired else array.shape,
            "data_offsets": [offset, offset := offset + array.nbytes],
        }
    text = compact_json(header).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    if len(text) > MOST_HEADER_BYTES:
        raise ModelError(f"the header takes {len(text)} bytes; the limit is {MOST_HEADER_BYTES}")
    with replacing(path) as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in names:
            dense = np.ascontiguousarray(tensors[name], dtypes.to_numpy(stored[name]))
            file.write(dense.reshape(-1).view(np.uint8).data)


class TensorFile:
    """The contents of a file, whose header has been read."""

    def __init__(self, data: memoryview) -> None:
        length = int.from_bytes(data[:_LENGTH_BYTES], "little")
        if length > MOST_HEADER_BYTES or _LENGTH_BYTES + length > len(data):
            raise ModelError(
                f"it is cut short, or no .oarlock file or checkpoint: its {len(data)} bytes hold "
                f"no header of {length}"
            )
        self._header = parse_json(bytes(data[_LENGTH_BYTES:][:length]), "the header")
        self._data = np.frombuffer(data, np.uint8)[_LENGTH_BYTES + length :]
        self.metadata = checked(dict, self._header.pop(METADATA, {}), "the metadata")

    def require_version(self, key: str, contents: str) -> None:
        """The metadata's `key` says that the file holds such contents, and in which version."""
        version = self.metadata.get(key)
        if version is None:
            raise ModelError(f"it is a safetensors file without an Oarlock {contents}")
        if version not in VERSIONS:
            raise ModelError(
                f"it has format version {version!s:.20}, but this Oarlock reads {VERSIONS[-1]}: "
                "upgrade it"
            )

    def tensors(self) -> dict[str, Array]:
        """Read-only views of the contents."""
        paired = []
        if _COMPLEX128 in self.metadata:
            listing = parse_json(field(str, self.metadata, _COMPLEX128), "a list of keys")
            paired = [checked(str, x, "a tensor's name") for x in field(list, listing, "tensors")]
        return _map_tensors(self._header, {*paired}, self._data)


def compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"it is damaged: {what} is not JSON: {error}") from None
    return checked(dict, parsed, what)


def checked(kind: type[T], value: Any, what: str) -> T:
    if type(value) is not kind:
        raise ModelError(f"it is damaged: {what} is {value!r:.60}, expected {kind.__name__}")
    if isinstance(value, str) and value.encode(errors="ignore").decode() != value:
        raise ModelError(f"it is damaged: {what} is not Unicode text")
    return value


def field(kind: type[T], fields: Any, name: str) -> T:
    return checked(kind, checked(dict, fields, f"the owner of {name!r}").get(name), repr(name))


def _map_tensors(header: dict[str, Any], paired: set[str], data: Array) -> dict[str, Array]:
    tensors = {}
    spans = []
    for key, fields in header.items():
        stored = _STORED_DTYPES.get(field(str, fields, "dtype"))
        shape = [checked(int, dim, "a dim") for dim in field(list, fields, "shape")]
        span = [checked(int, at, "an offset") for at in field(list, fields, "data_offsets")]
        if key in paired:
            stored, shape = "c128" if (stored, shape[-1:]) == ("f64", [2]) else None, shape[:-1]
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
