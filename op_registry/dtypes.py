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
COMPLEX = tuple(name for name, info in INFO.items() if info.kind == "c")
DIFFERENTIABLE = FLOATS + COMPLEX
_SCHEMA_NAMES = {long: short for short, long in NUMPY_NAMES.items()}

# By DLDataTypeCode. The braces stand for the number of bits.
_DLPACK_NAMES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    3: "handle{}",
    4: "bfloat{}",
    5: "complex{}",
    6: "bool{}",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
    15: "float6_e2m3fn",
    16: "float6_e3m2fn",
    17: "float4_e2m1fn",
    18: "bcomplex{}",
}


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


def widened(name: str) -> str:
    """`wide(T)`: i64 for every dtype of whole numbers that it can hold."""
    return name if name == "u64" or name in DIFFERENTIABLE else "i64"


def dlpack_name(code: int, bits: int, lanes: int) -> str:
    """What numpy or a framework would call a DLPack dtype, whether or not an op can take it."""
    name = _DLPACK_NAMES.get(code, "unknown{}").format(bits)
    return name if lanes == 1 else f"{name}_x{lanes}"


def parse(value: Any) -> str | None:
    """The schema's name for a `dtype[U]` argument: a dtype or its name. None if it is neither."""
    if isinstance(value, str):
        return value if value in NUMPY_NAMES else _SCHEMA_NAMES.get(value)
    if isinstance(value, np.dtype | type):
        return _SCHEMA_NAMES.get(np.dtype(value).name)
    # Frameworks print theirs as "torch.float32". But Paddle prints its UINT16 as bfloat16.
    if getattr(value, "name", None) == "UINT16":
        return "u16"
    return _SCHEMA_NAMES.get(str(value).rpartition(".")[2])
