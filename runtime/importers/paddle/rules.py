"""Paddle's operators on elements and shapes, as calls of built-in ops.

A rule takes the builder, then an operator's inputs in the order and with the names of `.json`. What
is an input in one format is often an attribute in the other, and arrives in the same parameter.
Operators carry many attributes for training and for other backends, so a rule gets only those that
it names. It returns the first output, which is the only one that inference reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from oarlock.runtime.importers.builder import ModelBuilder
from oarlock.runtime.importers.paddle.program import dtype_of
from oarlock.runtime.ir.builder import Builder
from oarlock.runtime.ir.graph import ModelError
from oarlock.runtime.ir.values import Value, is_float8, is_half, listed

Rule: TypeAlias = Callable[..., Any]
Ints: TypeAlias = Value | list[Value] | list[int] | int | None
Number: TypeAlias = Value | float
_T = TypeVar("_T")

_MOST_LISTED = 64
_BEYOND_ANY_SIZE = 2**62
_SUMMED_AS_THEY_ARE = {*map(np.dtype, ("int8", "uint8", "int16"))}  # Paddle widens only the rest.


def one_of(choices: Mapping[str, _T], key: str, what: str) -> _T:
    """The choice that an attribute names."""
    if key not in choices:
        raise ModelError(f"{what} is {key!r}, expected one of {', '.join(choices)}")
    return choices[key]


def known(g: Builder, x: Ints, what: str) -> list[int]:
    """Integers that must not depend on the model's inputs."""
    arrays = [g.contents(part, what) if isinstance(part, Value) else part for part in listed(x)]
    return [int(number) for array in arrays for number in np.ravel(array)]


def vector(g: Builder, x: Ints) -> Any:
    """Integers as one int64 vector. Paddle gives a list, a tensor, or a list of tensors."""
    parts = listed(x)
    if not any(isinstance(part, Value) and part.array is None for part in parts):
        return g.constant(known(g, x, "a size"), np.int64)
    pieces = [vector(g, y) if y.array is not None else _int64_vector(g, y) for y in parts]
    return pieces[0] if len(pieces) == 1 else g.concat(pieces)


def _int64_vector(g: Builder, x: Value) -> Value:
    x = x if x.dtype == np.int64 else g.cast(x, "int64")
    return x if x.ndim == 1 else g.expand_dims(x, [0]) if x.ndim == 0 else g.flatten(x)


def _scalar(g: Builder, x: Number, dtype: Any) -> Any:
    if isinstance(x, Value) and x.array is None:
        return g.cast(g.reshape(x, []), dtype)
    return g.constant(np.asarray(x.array if isinstance(x, Value) else x).astype(dtype).reshape(()))


def operand(g: Builder, number: Number, x: Value) -> Any:
    """A scalar to compute with `x`. 16-bit floats are computed in float32, so it isn't rounded."""
    return _scalar(g, number, np.float32 if is_half(x.dtype) else x.dtype)


def _rounding(op: str) -> Rule:
    return lambda g, x: x if _is_integer(x) else getattr(g, op)(x)


def _is_integer(x: Value) -> bool:
    return x.dtype is not None and x.dtype.kind in "biu"


def _unary(op: str) -> Rule:
    return lambda g, x: getattr(g, op)(x)


def _binary(op: str, g: Builder, x: Value, y: Value, *, axis: int = -1) -> Any:
    """`axis` is where the dims of the shorter operand start among the other's."""
    operands = [x, y]
    if axis != -1 and x.ndim is not None and y.ndim is not None:
        shorter = int(y.ndim < x.ndim)
        if (missing := abs(x.ndim - y.ndim) - axis) > 0:
            operands[shorter] = g.expand_dims(operands[shorter], list(range(-missing, 0)))
    return getattr(g, op)(*operands)


def _scale(
    g: Builder, x: Value, scale: Number = 1.0, *, bias: float = 0.0, bias_after_scale: bool = True
) -> Value:
    steps = [(g.multiply, scale, 1), (g.add, bias, 0)]
    for op, number, neutral in steps if bias_after_scale else steps[::-1]:
        other = operand(g, number, x)
        x = x if other.array == neutral else op(x, other)
    return x


def _dropout(
    g: Builder,
    x: Value,
    seed: Value | None = None,
    p: Number = 0.5,
    *,
    is_test: bool = True,
    mode: str = "downgrade_in_infer",
) -> Any:
    if not is_test:
        raise ModelError("it drops values at random; export the model after eval()")
    is_scaled = one_of({"downgrade_in_infer": True, "upscale_in_train": False}, mode, "mode")
    return g.multiply(x, g.subtract(1, operand(g, p, x))) if is_scaled else x


def _hard_swish(
    g: Builder, x: Value, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Any:
    if (threshold, scale, offset) == (6, 6, 3):
        return g.hard_swish(x)
    return g.divide(g.multiply(x, g.clip(g.add(x, offset), 0, threshold)), scale)


def _swish(g: Builder, x: Value, *, beta: float = 1.0) -> Any:
    return g.silu(x) if beta == 1 else g.multiply(x, g.sigmoid(g.multiply(x, beta)))


def _clip(g: Builder, x: Value, min: Number, max: Number) -> Any:
    return g.clip(x, operand(g, min, x), operand(g, max, x))


def _full(g: Builder, value: Number, shape: Ints, *, dtype: int | str, str_value: str = "") -> Any:
    """`.pdmodel` also has the value as text, which a float32 attribute may have rounded."""
    if str_value and not isinstance(value, Value):
        value = int(str_value) if str_value.lstrip("-").isdigit() else float(str_value)
    fill, sizes = _scalar(g, value, dtype_of(dtype)), vector(g, shape)
    is_known = fill.array is not None and sizes.array is not None
    if is_known and 0 < math.prod(sizes.array.tolist()) <= _MOST_LISTED:
        return g.constant(np.full(sizes.array, fill.array))
    return g.full(sizes, fill)


def _assign_value(
    g: Builder, target: Any = None, *, shape: list[int], dtype: int | str, values: list[float]
) -> Value:
    return g.constant(np.array(values).astype(dtype_of(dtype)).reshape(shape))


def _cast(g: ModelBuilder, x: Value, *, dtype: int | str) -> Any:
    to = dtype_of(dtype)
    return g.to_float8(x, to, saturate=True) if is_float8(to) else g.cast(x, to)


def _flatten(g: Builder, x: Value, *, start_axis: int = 1, stop_axis: int = 1) -> Any:
    return g.flatten(x, start_axis, stop_axis + 1 or None) if x.ndim != 0 else g.reshape(x, [1])


def _squeeze(g: Builder, x: Value, axis: Ints = None) -> Any:
    """Paddle leaves alone an axis whose size is not 1."""
    if not (axes := known(g, axis, "axis")) or x.ndim == 0:
        return g.squeeze(x)
    return g.squeeze(x, [i for i in axes if not x.shape or x.shape[i] in (None, 1)])


def _unsqueeze(g: Builder, x: Value, axis: Ints) -> Value:
    """Each axis counts the dims that those before it have added."""
    for place in known(g, axis, "axis"):
        x = g.expand_dims(x, [place])
    return x


def _expand(g: Builder, x: Value, shape: Ints) -> Any:
    """-1 keeps a size, which is what 1 does in a broadcast."""
    return g.broadcast_to(x, g.abs(vector(g, shape)), multidirectional=True)


def _slice(
    g: Builder,
    x: Value,
    starts: Ints,
    ends: Ints,
    strides: Ints = None,
    *,
    axes: list[int],
    decrease_axis: list[int] | None = None,
) -> Any:
    steps, starts, ends = known(g, strides, "strides"), vector(g, starts), vector(g, ends)
    is_index, is_backward = np.isin(axes, decrease_axis or []), np.array(steps or [1]) < 0
    if is_index.any() and (starts.array is None or -1 in starts.array[is_index]):
        # An index ends at the next, which for -1 is 0.
        ends = g.where(is_index, g.where(g.equal(starts, -1), _BEYOND_ANY_SIZE, ends), ends)
    if is_backward.any():  # From before the axis, `slice` would go back from its first element.
        is_before = g.less(g.add(g.minimum(starts, 0), g.gather(g.shape(x), np.array(axes))), 0)
        ends = g.where(is_backward, g.where(is_before, 0, ends), ends)
    y = g.slice(x, starts, ends, axes, steps or None)
    return g.squeeze(y, decrease_axis) if decrease_axis else y


def _split(g: Builder, x: Value, sections: Ints = None, axis: Ints = 0, *, num: int = 0) -> Any:
    [place] = known(g, axis, "axis")
    if num:
        return g.split(x, None, place, num, _list_size=min(num, 1 << 16))
    sizes = vector(g, sections)
    count = sizes.length
    if sizes.array is None or (sizes.array < 0).any():
        rest = g.subtract(g.gather(g.shape(x), np.array(place)), g.sum(g.maximum(sizes, 0)))
        sizes = g.where(g.less(sizes, 0), rest, sizes)
    return g.split(x, sizes, place, _list_size=count)


def _reduction(
    op: str,
    g: Builder,
    x: Value,
    axis: Ints = None,
    *,
    keepdim: bool = False,
    reduce_all: bool = False,
    dtype: int | str = -1,
) -> Any:
    axes = None if reduce_all or x.ndim == 0 else known(g, axis, "axis") or None
    if op == "sum" and dtype not in (-1, "Undefined(ALL_DTYPE)"):
        return g.wrapping_sum(g.cast(x, dtype_of(dtype)), axes, keepdim)
    if op == "sum" and x.dtype in _SUMMED_AS_THEY_ARE:
        return g.wrapping_sum(x, axes, keepdim)
    if op == "mean" and _is_integer(x):
        return g.cast(g.mean(g.cast(x, "float32"), axes, keepdim), x.dtype)
    return getattr(g, op)(x, axes, keepdim)


def _search(
    op: str,
    g: Builder,
    x: Value,
    axis: Ints,
    *,
    keepdims: bool = False,
    flatten: bool = False,
    dtype: int | str = -1,
) -> Any:
    x = g.reshape(x, [1]) if x.ndim == 0 and not flatten else x
    index = getattr(g, op)(x, None if flatten else known(g, axis, "axis")[0], keepdims)
    return index if dtype in (-1, 3, "int64") else g.cast(index, dtype_of(dtype))


UNARY = ("abs", "erf", "exp", "log", "relu", "sigmoid", "silu", "sqrt", "tanh")
_BINARY = ("add", "divide", "maximum", "minimum", "multiply", "subtract")
ROUNDING = ("ceil", "floor")

RULES: dict[str, Rule] = {
    **{op: _unary(op) for op in UNARY},
    **{op: _rounding(op) for op in ROUNDING},
    **{op: partial(_binary, op) for op in _BINARY},
    **{op: partial(_reduction, op) for op in ("max", "mean", "min", "sum")},
    **{op: partial(_search, op) for op in ("argmax", "argmin")},
    "0.slice": lambda g, xs, *, index: xs[index],
    "0.split": lambda g, xs: tuple(xs),
    "assign": lambda g, x: x,
    "assign_value": _assign_value,
    "cast": _cast,
    "clip": _clip,
    "concat": lambda g, xs, axis=0: g.concat(listed(xs), *known(g, axis, "axis")),
    "dropout": _dropout,
    "expand": _expand,
    "flatten": _flatten,
    "full": _full,
    "full_int_array": lambda g, *, value, dtype: g.constant(value, dtype_of(dtype)),
    "full_with_tensor": _full,
    "gelu": lambda g, x, *, approximate=False: g.gelu(x, "tanh" if approximate else "none"),
    "hardsigmoid": lambda g, x, *, slope=0.2, offset=0.5: g.hard_sigmoid(x, slope, offset),
    "hardswish": _hard_swish,
    "leaky_relu": lambda g, x, *, negative_slope=0.02: g.leaky_relu(x, negative_slope),
    "pow": lambda g, x, y=1.0: g.power(x, operand(g, y, x)),
    "relu6": lambda g, x, *, threshold=6.0: g.clip(x, 0, threshold),
    "reshape": lambda g, x, shape: g.reshape(x, vector(g, shape), allowzero=False),
    "scale": _scale,
    "shape": lambda g, x: g.cast(g.shape(x), "int32"),
    "shape64": _unary("shape"),
    "slice": _slice,
    "split": _split,
    "split_with_num": lambda g, x, axis, *, num: _split(g, x, None, axis, num=num),
    "squeeze": _squeeze,
    "stack": lambda g, xs, *, axis=0: g.concat(
        [g.expand_dims(x, [axis]) for x in listed(xs)], axis
    ),
    "strided_slice": _slice,
    "swish": _swish,
    "transpose": lambda g, x, *, perm: g.transpose(x, perm),
    "unsqueeze": _unsqueeze,
}
