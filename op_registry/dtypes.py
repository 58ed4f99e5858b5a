"""The schema's dtypes, as numpy knows them."""

import importlib
from typing import Any

import numpy as np

NUMPY_NAMES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "i8": "int8",
    "u8": "uint8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "bool": "bool",
}
FLOATS = ("f16", "bf16", "f32", "f64")
_SCHEMA_NAMES = {long: short for short, long in NUMPY_NAMES.items()}


def to_numpy(name: str) -> np.dtype[Any]:
    """The numpy dtype that a schema calls `name`."""
    if name == "bf16":
        importlib.import_module("ml_dtypes")  # Teaches numpy the name.
    return np.dtype(NUMPY_NAMES[name])


def from_numpy(dtype: np.dtype[Any]) -> str:
    """What a schema calls `dtype`."""
    return _SCHEMA_NAMES[dtype.name]


def parse(value: Any) -> str | None:
    """The schema's name for a `dtype[U]` argument: a dtype or its name. None if it is neither."""
    if isinstance(value, str):
        return value if value in NUMPY_NAMES else _SCHEMA_NAMES.get(value)
    if isinstance(value, np.dtype | type):
        return _SCHEMA_NAMES.get(np.dtype(value).name)
    # Frameworks print theirs as "torch.float32".
    return _SCHEMA_NAMES.get(str(value).rpartition(".")[2])
