"""Arguments and results as dicts, in which a tensor is an array, a list of them or None."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.op_registry import dtypes
from oarlock.op_registry.schema import Param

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


def shapes_of(values: Mapping[str, Any]) -> Arguments:
    """The values, with each array replaced by its shape."""
    shapes = {name: [x.shape for x in xs] for name, xs in values.items() if _is_tensor_list(xs)}
    return {k: x.shape if isinstance(x, np.ndarray) else x for k, x in values.items()} | shapes


def on_floats(values: Mapping[str, Any], function: Callable[[Array], Any]) -> Arguments:
    """The values, with each floating-point array replaced by `function(array)`."""
    return transform(values, lambda _, x: function(x) if is_float(x.dtype) else x)


def wide(x: Array) -> Array:
    """The array in float64, or in complex128."""
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64, copy=False)


def widened(values: Mapping[str, Any]) -> Arguments:
    """The values, with their floating-point arrays in float64 or complex128."""
    return on_floats(values, wide)


def complex_labels(values: Mapping[str, Any]) -> set[str]:
    """The labels of the complex arrays."""
    return {label for label, x in flatten(values).items() if x.dtype.kind == "c"}


def as_pairs(values: Mapping[str, Any], labels: Collection[str]) -> Arguments:
    """The values, with these arrays as real ones, whose last axis has the two parts."""
    return transform(values, lambda k, x: np.stack([x.real, x.imag], -1) if k in labels else x)


def from_pairs(values: Mapping[str, Any], labels: Collection[str]) -> Arguments:
    """The inverse of `as_pairs`."""

    def joined(x: Array) -> Array:
        return np.ascontiguousarray(x).view(np.result_type(x, np.complex64))[..., 0]

    return transform(values, lambda label, x: joined(x) if label in labels else x)


def fingerprint(values: Mapping[str, Any]) -> int:
    """Within one process, a hash of the arrays' labels, shapes and bytes."""
    return hash(tuple((label, x.shape, x.tobytes()) for label, x in flatten(values).items()))


def span_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from the first of a tensor that isn't empty to its last, gaps included."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def offsets_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """Where each element is, in the unit of the strides."""
    offsets = np.zeros((), np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = np.add.outer(offsets, stride * np.arange(size))
    return offsets


def name_of(label: str) -> str:
    """The parameter that a label belongs to."""
    return label.partition("[")[0]


def by_source(params: Iterable[Param], role: str, values: Mapping[str, Any]) -> Tensors:
    """A gradient's tensors of one role, under the labels of the forward op's parameters."""
    names = {p.name: p.source[1] for p in params if p.source and p.source[0] == role}
    return {
        label.replace(name_of(label), names[name_of(label)], 1): array
        for label, array in flatten(values).items()
        if name_of(label) in names
    }


def is_float(dtype: np.dtype[Any]) -> bool:
    """Complex numbers count, and so do the floats that ml_dtypes adds to numpy."""
    return dtype.kind not in "iubO"


def precision(dtype: np.dtype[Any]) -> int:
    """The bytes of a number, or of each part of a complex one."""
    return dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize


@functools.cache
def finfo(dtype: np.dtype[Any]) -> Any:
    """`np.finfo`, for the floats of ml_dtypes too."""
    if not dtypes.extends_numpy(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def has_infinity(dtype: np.dtype[Any]) -> bool:
    """f8e4m3 has none."""
    return bool(np.isinf(np.array(np.inf).astype(dtype)))


def largest(*arrays: Array) -> float:
    """The largest finite magnitude, or 0."""
    magnitudes = (np.abs(wide(x)) for x in arrays)
    return max((float(np.max(x, where=np.isfinite(x), initial=0)) for x in magnitudes), default=0)
