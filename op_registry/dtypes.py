"""The dtypes that `include/oarlock/dtypes.h` lists, and their numpy forms."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from oarlock.op_registry import _native


class Info(NamedTuple):
    """A row of the list. The last three are that project's number for the dtype, or -1."""

    name: str
    kind: str
    fraction_bits: int
    numpy_name: str
    extends_numpy: bool
    safetensors_name: str
    onnx: int
    xla: int
    paddle: int


INFO: dict[str, Info] = {row[0]: Info(*row) for row in _native.DTYPES}
NUMPY_NAMES = {name: info.numpy_name for name, info in INFO.items()}
FLOATS = tuple(name for name, info in INFO.items() if info.kind == "f")
_SCHEMA_NAMES = {long: short for short, long in NUMPY_NAMES.items()}


def to_numpy(name: str) -> np.dtype[Any]:
    """The numpy dtype that a schema calls `name`."""
    if INFO[name].extends_numpy:
        importlib.import_module("ml_dtypes")  # Teaches numpy the name.
    return np.dtype(NUMPY_NAMES[name])


def from_numpy(dtype: np.dtype[Any]) -> str:
    """What a schema calls `dtype`."""
    return _SCHEMA_NAMES[dtype.name]


def extends_numpy(dtype: np.dtype[Any]) -> bool:
    """Whether another package defines it, as ml_dtypes does bfloat16. numpy can't export those."""
    return dtype.isbuiltin == 2


def parse(value: Any) -> str | None:
    """The schema's name for a `dtype[U]` argument: a dtype or its name. None if it is neither."""
    if isinstance(value, str):
        return value if value in NUMPY_NAMES else _SCHEMA_NAMES.get(value)
    if isinstance(value, np.dtype | type):
        return _SCHEMA_NAMES.get(np.dtype(value).name)
    # Frameworks print theirs as "torch.float32".
    return _SCHEMA_NAMES.get(str(value).rpartition(".")[2])
