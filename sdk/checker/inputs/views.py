"""The views that a `strided` argument is drawn as: their strides, and values that suit them."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping

import numpy as np

from oarlock.checker.arrays import Arguments, Array, flatten, name_of, offsets_of
from oarlock.op_registry.schema import Param, Schema

View = tuple[str, int]
"""A style, and the seed of its details."""
Strides = tuple[int, ...]
"""In elements."""

STYLES = ("padded", "sliced", "transposed", "broadcast", "windows")
"""As of `x[:, :n]`, `x[::2]`, `x.T`, `np.broadcast_to` and `sliding_window_view`."""
_OVERLAPPING = ("broadcast", "windows")


def strides_of(
    schema: Schema, arguments: Arguments, views: Mapping[str, View]
) -> dict[str, Strides]:
    """By label, the strides of the arguments that are not dense."""
    found = {}
    for label, x in flatten(arguments).items():
        param = schema.params[name_of(label)]
        if param.strided and x.size > 1:
            style, seed = views.get(param.name, ("dense", 0))
            strides = _strides(param, x, style, seed)
            if style in _OVERLAPPING and _through(x, strides).tobytes() != x.tobytes():
                strides = _strides(param, x, "padded", seed)  # Its values are not ours to repeat.
            if not np.array_equal(offsets_of(x.shape, strides).ravel(), np.arange(x.size)):
                found[label] = strides
    return found


def repeating(param: Param, x: Array, view: View | None) -> Array:
    """The tensor, with equal values wherever the view has two elements in one place."""
    if view and view[0] in _OVERLAPPING and param.strided and x.size > 1:
        return _through(x, _strides(param, x, *view))
    return x


def _through(x: Array, strides: Strides) -> Array:
    """What is read back, once the tensor is written with these strides."""
    offsets = offsets_of(x.shape, strides)
    memory = np.zeros(offsets.max() + 1, x.dtype)
    memory[offsets] = x
    return np.asarray(memory[offsets])


def _strides(param: Param, x: Array, style: str, seed: int) -> Strides:
    """Lays the axes out from the innermost. A style that the schema rules out becomes another."""
    rng, last = random.Random(seed), x.ndim - 1
    unit = max(1, param.alignment // x.itemsize)
    free = [axis for axis in range(last + (param.strided == "all")) if x.shape[axis] > 1]
    if (style in _OVERLAPPING and param.mut) or (style == "transposed" and len(free) < 2):
        style = rng.choice(("padded", "sliced"))
    some = rng.sample(free, rng.choice((1, rng.randint(1, len(free))))) if free else []

    order = list(range(x.ndim))
    if style == "transposed":
        moved = rng.sample(free, len(free))
        for place, axis in zip(free, moved[::-1] if moved == free else moved, strict=True):
            order[place] = axis
    strides, extent = [0] * x.ndim, 1
    for axis in reversed(order):
        multiple = 1 if axis == last else unit
        stride = math.ceil(extent / multiple) * multiple
        if style == "padded" and axis in (*some, *free[-2:]) and (axis < last or free == [last]):
            stride += multiple * rng.choice((1, 2, 3, 8) if extent > 1 else (1, 2))
        elif style == "sliced" and axis in some[:2]:
            stride *= rng.choice((2, 3))
        elif style == "broadcast" and axis in some:
            stride = 0
        elif style == "windows" and axis in some[:1]:
            stride = multiple
        strides[axis] = stride
        extent = max(stride * x.shape[axis], extent + stride * (x.shape[axis] - 1))
    return tuple(strides)
