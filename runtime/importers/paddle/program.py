"""A Paddle inference model as plain data, whichever format it came in, and its weights' file."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from oarlock.op_registry import dtypes
from oarlock.runtime.importers import protobuf
from oarlock.runtime.ir.graph import Array, ModelError, Spec

_DTYPES = {info.paddle: info.numpy_name for info in dtypes.INFO.values() if info.paddle >= 0}
_MOST_DESCRIPTION_BYTES = 1024


class Slot(NamedTuple):
    """One input or output of an operator. Only `.pdmodel` names them."""

    name: str
    keys: list[Hashable]
    is_list: bool


Inputs: TypeAlias = list[tuple[str, Any]]
"""Each input slot's name, with its value, its list of values, or None."""


class Operator(NamedTuple):
    """A node of the model."""

    type: str
    inputs: list[Slot]
    attributes: dict[str, Any]
    outputs: list[Slot]
    name: str
    may_be_custom: bool


@dataclass
class Program:
    """Values go by keys, which a later operator may write again."""

    is_legacy: bool
    """Whether its operators have the names and the arguments of `.pdmodel`."""
    declared: dict[Hashable, Spec] = field(default_factory=dict)
    inputs: list[Hashable] = field(default_factory=list)
    parameters: list[Hashable] = field(default_factory=list)
    trained: set[Hashable] = field(default_factory=set)
    """The parameters that the file marks as weights. A `.pdmodel` marks none."""
    operators: list[Operator] = field(default_factory=list)
    outputs: list[tuple[str, Hashable]] = field(default_factory=list)


def dtype_of(code: int | str) -> np.dtype[Any]:
    """The dtype of Paddle's number or name for it."""
    name = _DTYPES.get(code) if isinstance(code, int) else code
    if name not in _DTYPES.values():
        raise ModelError(f"the dtype {code!r} is not supported, only {', '.join(_DTYPES.values())}")
    return dtypes.to_numpy(str(dtypes.parse(name)))


def message(data: memoryview) -> dict[int, list[Any]]:
    """A protobuf's fields by number: a signed int for each varint, and the bytes of all others."""
    found: dict[int, list[Any]] = {}
    for number, wire_type, _, start, end in protobuf.fields(data, 0, len(data)):
        payload = data[start:end]
        is_varint = wire_type == protobuf.VARINT
        found.setdefault(number, []).append(next(_varints(payload)) if is_varint else payload)
    return found


def integers(parts: list[Any]) -> list[int]:
    """A repeated integer field, packed or not."""
    return [n for part in parts for n in ([part] if isinstance(part, int) else _varints(part))]


def _varints(data: memoryview) -> Iterator[int]:
    at = 0
    while at < len(data):
        number, at = protobuf.read_varint(data, at, len(data))
        yield (number + 2**63) % 2**64 - 2**63


def tensor_spec(name: str, description: memoryview) -> Spec:
    """From a `TensorDesc`. A dtype that no op takes is left open."""
    fields = message(description)
    dtype = dtype_of(fields[1][-1]) if fields[1][-1] in _DTYPES else None
    return Spec(name, dtype, tuple(n if n >= 0 else None for n in integers(fields.get(2, []))))


def read_parameters(path: Path, specs: Mapping[Hashable, Spec]) -> dict[Hashable, Array]:
    """A `.pdiparams` file holds the tensors without their names, in the order of those names."""
    arrays = {}
    try:
        with path.open("rb") as file:
            for key, spec in sorted(specs.items(), key=lambda item: item[1].name):
                try:
                    arrays[key] = _tensor(file, spec)
                except (LookupError, TypeError, ValueError) as error:
                    problem = f"is damaged, or another model's: at {spec.name!r}, {error}"
                    raise ModelError(f"{path} {problem}") from None
            if file.read(1):
                raise ModelError(f"{path} holds more than the model's {len(specs)} parameters")
    except OSError as error:
        raise ModelError(f"its weights cannot be read from {path}: {error.strerror}") from None
    return arrays


def _tensor(file: BinaryIO, spec: Spec) -> Array:
    def require(count: int) -> int:
        if count > (left := os.fstat(file.fileno()).st_size - file.tell()):
            raise ValueError(f"{count} bytes are due, but {left} are left")
        return count

    def number(size: int) -> int:
        return int.from_bytes(file.read(require(size)), "little")

    # Each version is a u32. Between them are the levels of detail, which weights don't have.
    if (head := (number(4), number(8), number(4))) != (0, 0, 0):
        raise ValueError(f"the versions and levels are {head}, expected zeros")
    if (size := number(4)) > _MOST_DESCRIPTION_BYTES:
        raise ValueError(f"the description takes {size} bytes")
    stored = tensor_spec(spec.name, memoryview(file.read(require(size))))
    shape = [n for n in stored.shape or () if isinstance(n, int)]
    if stored.dtype is None or stored.dtype != spec.dtype or tuple(shape) != spec.shape:
        raise ValueError(f"it has {stored.type_text()}, expected {spec.type_text()}")
    data = np.fromfile(file, np.uint8, require(math.prod(shape) * stored.dtype.itemsize))
    return data.view(stored.dtype).reshape(shape)
