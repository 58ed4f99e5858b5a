"""Where the tuner's copies of tensors lie. Strides and alignment change which kernel is fastest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from oarlock.checker.arrays import Arguments, Array, flatten, span_of, transform
from oarlock.op_registry.schema import Param

# A page, and the most that a schema's `aligned` may ask for.
_ALIGNMENT = 4096


class Layout(NamedTuple):
    """What a pickle of an array loses."""

    address: int
    """Only its place in a page is kept."""
    strides: tuple[int, ...]
    """In elements."""


def layout_of(x: Array) -> Layout:
    """That of an array which `laid_out` made."""
    return Layout(x.ctypes.data, tuple(stride // x.itemsize for stride in x.strides))


def layouts_of(arguments: Arguments) -> dict[str, Layout]:
    """By label."""
    return {label: layout_of(x) for label, x in flatten(arguments).items()}


def strides_of(arguments: Arguments) -> dict[str, tuple[int, ...]]:
    """By label, for the tensors that are not dense."""
    tensors = flatten(arguments).items()
    return {label: layout_of(x).strides for label, x in tensors if not x.flags.c_contiguous}


def laid_out(x: Array, layout: Layout) -> Array:
    """A copy with this layout."""
    if not x.size:
        return x.copy()
    block = np.empty(span_of(x.shape, layout.strides) * x.itemsize + _ALIGNMENT, np.uint8)
    start = (layout.address - block.ctypes.data) % _ALIGNMENT
    in_bytes = tuple(step * x.itemsize for step in layout.strides)
    copy: Array = np.ndarray(x.shape, x.dtype, block, start, in_bytes)
    copy[...] = x
    return copy


def restored(arguments: Arguments, layouts: Mapping[str, Layout]) -> Arguments:
    """Arguments that came from another process, as they lay there."""
    return transform(arguments, lambda label, x: laid_out(x, layouts[label]))


def fitting(param: Param, x: Array, gap: int = 0, step: int = 1) -> Layout:
    """A layout that the parameter takes as it is, with at least `gap` elements after each row."""
    unit = max(param.alignment // x.itemsize, 1) if param.strided else 1
    strides = [step][: x.ndim]
    for size in x.shape[:0:-1]:
        strides.insert(0, -(-(size * strides[0] + gap) // unit) * unit)
    return Layout(0, tuple(strides))


def with_gaps(param: Param, x: Array, model: Array) -> Array:
    """A copy of a `strided` tensor with gaps, which shares the records of the model."""
    has_strided_rows = model.ndim and model.shape[-1] > 1 and model.strides[-1] != model.itemsize
    return laid_out(x, fitting(param, x, gap=3, step=2 if has_strided_rows else 1))
