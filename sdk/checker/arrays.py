"""Arguments and results as dicts, in which a tensor is an array, a list of them or None."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arguments = dict[str, Any]
Tensors = dict[str, Array]
"""Arrays by label: `x`, or `xs[0]` for an item of a list."""


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], np.ndarray)


def flatten(values: Mapping[str, Any]) -> Tensors:
    """The arrays among the values."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            flat[name] = value
        elif _is_tensor_list(value):
            flat.update({f"{name}[{i}]": item for i, item in enumerate(value)})
    return flat


def transform(values: Mapping[str, Any], function: Callable[[str, Array], Any]) -> Arguments:
    """The values, with each array replaced by `function(label, array)`."""
    result = dict(values)
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            result[name] = np.asarray(function(name, value))
        elif _is_tensor_list(value):
            result[name] = [np.asarray(function(f"{name}[{i}]", x)) for i, x in enumerate(value)]
    return result


def on_floats(values: Mapping[str, Any], function: Callable[[Array], Any]) -> Arguments:
    """The values, with each floating-point array replaced by `function(array)`."""
    return transform(values, lambda _, x: function(x) if is_float(x.dtype) else x)


def widened(values: Mapping[str, Any]) -> Arguments:
    """The values, with their floating-point arrays in float64."""
    return on_floats(values, lambda x: x.astype(np.float64, copy=False))


def fingerprint(values: Mapping[str, Any]) -> int:
    """Within one process, a hash of the arrays' labels, shapes and bytes."""
    return hash(tuple((label, x.shape, x.tobytes()) for label, x in flatten(values).items()))


def name_of(label: str) -> str:
    """The parameter that a label belongs to."""
    return label.partition("[")[0]


def is_float(dtype: np.dtype[Any]) -> bool:
    """bfloat16 counts, though its kind is not numpy's "f"."""
    return dtype.kind not in "iubO"


@functools.cache
def finfo(dtype: np.dtype[Any]) -> Any:
    """`np.finfo`, for bfloat16 too."""
    if dtype.kind == "f":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def largest(*arrays: Array) -> float:
    """The largest finite magnitude, or 0."""
    magnitudes = (np.abs(x.astype(np.float64, copy=False)) for x in arrays)
    return max((float(np.max(x, where=np.isfinite(x), initial=0)) for x in magnitudes), default=0)
