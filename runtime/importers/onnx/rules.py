"""ONNX's operators on elements and shapes, as calls of built-in ops.

A rule takes the builder, a node's inputs in order, and its attributes by name, with ONNX's
defaults. So an attribute that a rule doesn't know is refused, and one that a later opset turned
into an input arrives in the same parameter.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from oarlock.runtime.importers.builder import ModelBuilder
from oarlock.runtime.importers.onnx.model_proto import dtype_of
from oarlock.runtime.ir.graph import Array, ModelError
from oarlock.runtime.ir.values import Value, is_float8, is_half

Rule: TypeAlias = Callable[..., Any]
Ints: TypeAlias = Value | list[int] | None

FAR = 2**63 - 1
"""As the end of a slice, it is that of any axis."""


class OnnxBuilder(ModelBuilder):
    """A builder, and what a rule may need to know besides its arguments."""

    opset: int
    output_count: int


def present(x: Value | None) -> Value | None:
    """Exporters also write an absent input as an empty vector."""
    return None if x is None or x.length == 0 else x


def rank_of(x: Value) -> int:
    """For the few rules that cannot do without."""
    if x.ndim is None:
        raise ModelError(f"the rank of {x.name!r} must be known; give the model's inputs shapes")
    return x.ndim


def check_axis(x: Value, axis: int, *, past_end: bool = False) -> None:
    """`flatten` takes a slice, which would clamp an axis that ONNX refuses."""
    if x.ndim is not None and not -x.ndim <= axis < x.ndim + past_end:
        raise ModelError(f"axis is {axis}, but {x.name!r} has {x.ndim} dims")


def _int64(g: OnnxBuilder, x: Ints) -> Ints:
    return g.converted(x, np.int64) if isinstance(x, Value) else x


def _scalar(g: OnnxBuilder, x: Value | float | None) -> Value | float | None:
    """Exporters also write a scalar as a vector of one element."""
    if not isinstance(x, Value) or x.ndim == 0:
        return x
    if x.array is not None and present(x):
        return g.constant(x.array.reshape(()), name=x.name)
    return present(x) and g.reshape(x, [])


def _vector(g: OnnxBuilder, x: Ints) -> Any:
    """Exporters also write a vector of one element as a scalar."""
    return g.expand_dims(x, [0]) if isinstance(x, Value) and x.ndim == 0 else x


def _same(op: str) -> Rule:
    """For an op that has the operator's inputs, attributes and defaults."""
    return lambda g, *inputs, **attributes: g.call(f"oarlock.{op}", *inputs, **attributes)


def _variadic(op: str) -> Rule:
    return lambda g, *xs: functools.reduce(getattr(g, op), xs)


def _constant(g: OnnxBuilder, **attributes: Any) -> Value:
    kinds = {"float": np.float32, "int": np.int64, "value": None, "sparse_value": None}
    [(name, data)] = attributes.items()
    kind = name.removeprefix("value_").removesuffix("s")
    if kind not in kinds:
        raise ModelError(f"{name} is not supported")
    return g.constant(data, kinds[kind] or data.dtype)


def _constant_of_shape(g: OnnxBuilder, shape: Value, *, value: Array | None = None) -> Any:
    return g.full(shape, np.zeros((), np.float32) if value is None else value.reshape(()))


def _as(g: OnnxBuilder, x: Value, dtype: np.dtype[Any], saturate: int) -> Any:
    if x.dtype is not None and x.dtype == dtype:
        return x
    if is_float8(dtype):
        return g.to_float8(x, dtype, saturate=bool(saturate))
    # In the runtimes, a float wraps round a small integer's range, where `cast` would saturate.
    is_float = x.dtype is not None and x.dtype.kind not in "biu"
    wraps = is_float and dtype.kind in "iu" and dtype.itemsize < 4
    return g.cast(g.cast(x, "int32") if wraps else x, dtype)


# `round_mode` is about float8e8m0 alone.
def _cast(g: OnnxBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    return _as(g, x, dtype_of(to), saturate)


def _cast_like(
    g: OnnxBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Any:
    if like.dtype is None:
        raise ModelError(f"the dtype of {like.name!r} is not known")
    return _as(g, x, like.dtype, saturate)


def _clip(g: OnnxBuilder, x: Value, min: Value | None = None, max: Value | None = None) -> Any:
    """An absent bound is the last finite number, so an infinity doesn't pass."""
    low, high = _scalar(g, min), _scalar(g, max)
    if x.dtype is not None and x.dtype.kind not in "iu":
        is_own = x.dtype == np.float64 or (x.dtype == np.float16 and g.is_rounded(x))
        last = float(np.finfo(x.dtype if is_own else np.float32).max)
        low, high = -last if low is None else low, last if high is None else high
    return g.clip(x, low, high)


def _dropout(
    g: OnnxBuilder, x: Value, ratio: Any = None, training: Value | None = None, *, seed: int = 0
) -> Any:
    if training and g.contents(training, "training_mode").any():
        raise ModelError("training_mode is not supported")
    return x if g.output_count == 1 else (x, g.full(g.shape(x), np.array(True)))


def _flatten(g: OnnxBuilder, x: Value, *, axis: int = 1) -> Any:
    check_axis(x, axis, past_end=True)
    return g.flatten(x if axis == 1 else g.flatten(x, 0, axis), 1)


def _is_inf(g: OnnxBuilder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    """Models ask this to catch an overflow, so it is asked of the value in the model's dtype."""
    if is_half(x.dtype):
        x = g.rounded(x, x.dtype)
    if detect_negative and detect_positive:
        return g.equal(g.abs(x), np.inf)
    return g.equal(x, np.inf if detect_positive else -np.inf if detect_negative else np.nan)


def _mod(g: OnnxBuilder, a: Value, b: Value, *, fmod: int = 0) -> Any:
    """The remainder has the sign of `a` with `fmod`, and that of `b` without."""
    if a.dtype is None or a.dtype.kind not in "iu":
        return g.remainder(a, b, fmod)
    left = g.subtract(a, g.multiply(g.divide(a, b), b))
    if fmod:
        return left
    is_opposite = g.where(g.less(b, 0), g.greater(left, 0), g.less(left, 0))
    return g.where(is_opposite, g.add(left, b), left)


def _pad(
    g: OnnxBuilder,
    x: Value,
    pads: Ints,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Any:
    return g.pad(x, pads, mode, _scalar(g, value), _int64(g, axes))


def _pow(g: OnnxBuilder, a: Value, b: Value) -> Any:
    """A negative power of an integer is rounded toward zero, where `power` would refuse it."""
    are_integers = all(x.dtype is not None and x.dtype.kind == "i" for x in (a, b))
    if not are_integers or (b.array is not None and b.array.min(initial=0) >= 0):
        return g.power(a, b)
    is_fraction = g.logical_and(g.less(b, 0), g.logical_not(g.equal(g.abs(a), 1)))
    return g.where(is_fraction, 0, g.power(a, g.abs(g.maximum(b, -np.iinfo(b.dtype).max))))


def _range(g: OnnxBuilder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Any:
    return g.arange(*(_scalar(g, bound) for bound in (start, limit, delta)))


def _size(g: OnnxBuilder, x: Value) -> Any:
    """The size of a shape is ONNX's way to say a rank, from which constant axes are worked out."""
    return g.size(x) if x.length is None else g.constant(x.length, np.int64)


def _slice(
    g: OnnxBuilder, x: Value, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None
) -> Any:
    may_go_back = isinstance(steps, Value) and (
        not steps.is_constant or (g.contents(steps, "steps") < 0).any()
    )
    known_ends = ends.array if isinstance(ends, Value) else None
    may_be_far = known_ends is None or (known_ends >= 2**31 - 1).any()
    starts, ends, axes, steps = (_int64(g, vector) for vector in (starts, ends, axes, steps))
    if may_go_back and may_be_far:
        # To ONNX Runtime, the largest int32 or int64 is the far end in either direction.
        is_far = g.logical_or(g.equal(ends, 2**31 - 1), g.equal(ends, FAR))
        ends = g.where(g.logical_and(is_far, g.less(steps, 0)), -FAR, ends)
    return g.slice(x, starts, ends, axes, steps)


def _squeeze(g: OnnxBuilder, x: Value, axes: Ints = None) -> Any:
    """Empty axes are as good as none, and an axis may be named twice."""
    if isinstance(axes, Value) and axes.array is not None:
        axes = axes.array.ravel().tolist()
    if not isinstance(axes, Value):
        distinct = {axis + (x.ndim or 0) * (axis < 0): axis for axis in axes or ()}
        return g.squeeze(x, [*distinct.values()] or None)
    axes = _vector(g, axes)
    if axes.length is not None:
        return g.squeeze(x, present(axes))
    is_empty = _is_empty(g, axes)
    squeezed = _kept_if(g, is_empty, g.shape(g.squeeze(x)))
    shape = g.concat([squeezed, _kept_if(g, g.logical_not(is_empty), g.shape(x))])
    return g.squeeze(g.reshape(x, shape), axes)


def _is_empty(g: OnnxBuilder, vector: Value) -> Any:
    return g.equal(g.shape(vector), 0)


def _kept_if(g: OnnxBuilder, condition: Value, vector: Any) -> Any:
    """The vector, or none of it."""
    return g.slice(vector, [0], g.where(condition, np.array([FAR]), 0))


def _split(
    g: OnnxBuilder, x: Value, split: Ints = None, *, axis: int = 0, num_outputs: int | None = None
) -> Any:
    if num_outputs not in (None, g.output_count):
        raise ModelError(f"num_outputs is {num_outputs}, but it has {g.output_count}")
    parts = None if split else g.output_count
    return g.split(x, split or None, axis, parts, _list_size=g.output_count)


def _search(op: str) -> Rule:
    def rule(
        g: OnnxBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Any:
        return getattr(g, op)(x, axis, keepdims, select_last_index)

    return rule


def _reduction(
    reduce: Rule,
    g: OnnxBuilder,
    x: Value,
    axes: Ints = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Any:
    if isinstance(axes, Value) and (not present(axes) or axes.is_constant):
        axes = g.contents(axes, "axes").ravel().tolist() if present(axes) else None
    if not axes and noop_with_empty_axes:
        return x
    if isinstance(axes, Value):
        if axes.length is None and not noop_with_empty_axes:
            axes = g.concat([axes, _kept_if(g, _is_empty(g, axes), np.arange(rank_of(x)))])
        return _reduce_by_tensor(g, reduce, x, axes, keepdims)
    return reduce(g, x, axes or None, keepdims)


def _sum(g: OnnxBuilder, x: Value, *along: Any) -> Any:
    """The sums of int32 and int64 saturate in ONNX Runtime, which has none of smaller integers."""
    if x.dtype == np.int32:
        return g.cast(g.clip(g.sum(x, *along), -(2**31), 2**31 - 1), x.dtype)
    if x.dtype == np.int64:
        rough = g.sum(g.cast(x, "float64"), *along)
        return g.where(g.less(g.abs(rough), 2.0**63), g.sum(x, *along), g.cast(rough, x.dtype))
    is_float = x.dtype is not None and x.dtype.kind not in "iu"
    return g.sum(x, *along) if is_float else g.wrapping_sum(x, *along)


def _mean(g: OnnxBuilder, x: Value, *along: Any) -> Any:
    if x.dtype is not None and x.dtype.kind in "iu":
        return g.cast(g.mean(g.cast(x, "float64"), *along), x.dtype)
    return g.mean(x, *along, zero_if_empty=True)


def _reduce_by_tensor(g: OnnxBuilder, reduce: Rule, x: Value, axes: Value, keepdims: int) -> Any:
    """For axes that only a run knows. Each dim becomes a pair (reduced, kept), with one 1."""
    rank = rank_of(x)
    is_reduced = g.max(g.gather(np.eye(rank, dtype=bool), axes), [0])
    shape = g.shape(x)
    pairs = g.where(
        g.equal(g.expand_dims(is_reduced, [1]), [True, False]), g.expand_dims(shape, [1]), 1
    )
    y = reduce(g, g.reshape(x, g.reshape(pairs, [2 * rank])), list(range(0, 2 * rank, 2)))
    y.set_shape([None] * rank)
    return y if keepdims else g.squeeze(y, axes)


# Each of these is the op that has its name in snake case.
_SAME = (
    *("Abs", "Add", "Ceil", "Equal", "Erf", "Exp", "Floor", "Gather", "Gelu", "Greater"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "Less", "Log", "Reciprocal", "Relu"),
    *("Sigmoid", "Sqrt", "Tanh", "Tile", "Transpose", "Where"),
)
_RENAMED = {
    "And": "logical_and",
    "Div": "divide",
    "GreaterOrEqual": "greater_equal",
    "IsNaN": "isnan",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Sub": "subtract",
    "Xor": "logical_xor",
}

RULES: dict[str, Rule] = {
    **{operator: _same(re.sub(r"\B([A-Z])", r"_\1", operator).lower()) for operator in _SAME},
    **{operator: _same(op) for operator, op in _RENAMED.items()},
    "ArgMax": _search("argmax"),
    "ArgMin": _search("argmin"),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Clip": _clip,
    "Concat": lambda g, *xs, axis: g.concat(xs, axis),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "Expand": lambda g, x, shape: g.broadcast_to(x, _vector(g, shape), multidirectional=True),
    "Flatten": _flatten,
    "Identity": lambda g, x: x,
    "IsInf": _is_inf,
    "Max": _variadic("maximum"),
    "Min": _variadic("minimum"),
    "Mod": _mod,
    "Pad": _pad,
    "Pow": _pow,
    "Range": _range,
    "ReduceMax": functools.partial(_reduction, _same("max")),
    "ReduceMean": functools.partial(_reduction, _mean),
    "ReduceMin": functools.partial(_reduction, _same("min")),
    "ReduceSum": functools.partial(_reduction, _sum),
    "Reshape": lambda g, x, shape, *, allowzero=0: g.reshape(x, shape, allowzero),
    "Shape": lambda g, x, *, start=0, end=None: g.shape(x, start, end),
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Sum": _variadic("add"),
    "Unsqueeze": lambda g, x, axes: g.expand_dims(x, _vector(g, axes)),
}
