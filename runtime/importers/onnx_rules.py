"""ONNX's operators on elements and shapes, as calls of built-in ops.

A rule takes the builder, a node's inputs in order, and its attributes by name, with ONNX's
defaults. So an attribute that a rule doesn't know is refused, and one that a later opset turned
into an input arrives in the same parameter.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from oarlock.builtin_ops import catalog
from oarlock.runtime.graph import Array, ModelError
from oarlock.runtime.importers.building import Builder
from oarlock.runtime.importers.onnx_file import dtype_of
from oarlock.runtime.importers.values import Value
from oarlock.runtime.schemas import builtin_name

Rule: TypeAlias = Callable[..., Any]
Ints: TypeAlias = Value | list[int] | None

_MOVING = ("cast", "movement", "shapes", "transpose")


class OnnxBuilder(Builder):
    """A builder, and what a rule may need to know besides its arguments."""

    opset: int
    output_count: int

    def call(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        """The built-ins only move and cast 16-bit floats, so the rest is done in float32."""
        given = [*args, *kwargs.values()]
        halves = [x.dtype for x in given if _is_half(x)]
        name = builtin_name(op) if halves else None
        if not name or (catalog.entries()[name].family in _MOVING and name != "arange"):
            return super().call(op, *args, **kwargs)
        wide = [self.cast(x, "float32") if _is_half(x) else x for x in given]
        y = super().call(
            op, *wide[: len(args)], **dict(zip(kwargs, wide[len(args) :], strict=True))
        )
        is_exponent_alone = name == "power" and wide[0] is given[0]
        return y if y.dtype != np.float32 or is_exponent_alone else self.cast(y, halves[0])


def _is_half(x: Any) -> bool:
    dtype = x.dtype if isinstance(x, Value) else None
    return dtype is not None and dtype.itemsize == 2 and dtype.kind != "i"


def converted(g: Builder, x: Value, dtype: Any) -> Value:
    """`x` in a dtype, with no node if it has it already."""
    return x if x.dtype == dtype else g.cast(x, np.dtype(dtype))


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


def _int64(g: Builder, x: Ints) -> Ints:
    return converted(g, x, np.int64) if isinstance(x, Value) else x


def _scalar(g: Builder, x: Value | float | None) -> Value | float | None:
    """Exporters also write a scalar as a vector of one element."""
    if not isinstance(x, Value) or x.ndim == 0:
        return x
    if x.array is not None and present(x):
        return g.constant(x.array.reshape(()), name=x.name)
    return present(x) and g.reshape(x, [])


def _vector(g: Builder, x: Ints) -> Ints:
    """Exporters also write a vector of one element as a scalar."""
    return g.expand_dims(x, [0]) if isinstance(x, Value) and x.ndim == 0 else x


def _same(op: str) -> Rule:
    """For an op that has the operator's inputs, attributes and defaults."""
    return lambda g, *inputs, **attributes: g.call(f"oarlock.{op}", *inputs, **attributes)


def _variadic(op: str) -> Rule:
    return lambda g, *xs: functools.reduce(getattr(g, op), xs)


def _constant(g: Builder, **attributes: Any) -> Value:
    kinds = {"float": np.float32, "int": np.int64, "value": None, "sparse_value": None}
    [(name, data)] = attributes.items()
    kind = name.removeprefix("value_").removesuffix("s")
    if kind not in kinds:
        raise ModelError(f"{name} is not supported")
    return g.constant(data, kinds[kind] or data.dtype)


def _constant_of_shape(g: Builder, shape: Value, *, value: Array | None = None) -> Any:
    return g.full(shape, np.zeros((), np.float32) if value is None else value.reshape(()))


# `saturate` and `round_mode` are about 8-bit floats alone.
def _cast(g: Builder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return converted(g, x, dtype_of(to))


def _cast_like(
    g: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    if like.dtype is None:
        raise ModelError(f"the dtype of {like.name!r} is not known")
    return converted(g, x, like.dtype)


def _clip(g: Builder, x: Value, min: Value | None = None, max: Value | None = None) -> Any:
    return g.clip(x, _scalar(g, min), _scalar(g, max))


def _dropout(
    g: OnnxBuilder, x: Value, ratio: Any = None, training: Value | None = None, *, seed: int = 0
) -> Any:
    if training and g.contents(training, "training_mode").any():
        raise ModelError("training_mode is not supported")
    return x if g.output_count == 1 else (x, g.full(g.shape(x), np.array(True)))


def _flatten(g: Builder, x: Value, *, axis: int = 1) -> Any:
    check_axis(x, axis, past_end=True)
    return g.flatten(x if axis == 1 else g.flatten(x, 0, axis), 1)


def _mod(g: Builder, a: Value, b: Value, *, fmod: int = 0) -> Any:
    """The remainder has the sign of `a` with `fmod`, and that of `b` without."""
    if a.dtype is None or a.dtype.kind not in "iu":
        raise ModelError(f"the dtype {a.dtype} is not supported, only integers")
    left = g.subtract(a, g.multiply(g.divide(a, b), b))
    if fmod:
        return left
    is_opposite = g.where(g.less(b, 0), g.greater(left, 0), g.less(left, 0))
    return g.where(is_opposite, g.add(left, b), left)


def _pad(
    g: Builder,
    x: Value,
    pads: Ints,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Any:
    return g.pad(x, pads, mode, _scalar(g, value), _int64(g, axes))


def _range(g: Builder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Any:
    return g.arange(*(_scalar(g, bound) for bound in (start, limit, delta)))


def _size(g: Builder, x: Value) -> Any:
    """The size of a shape is ONNX's way to say a rank, from which constant axes are worked out."""
    return g.size(x) if x.length is None else g.constant(x.length, np.int64)


def _slice(
    g: Builder, x: Value, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None
) -> Any:
    return g.slice(x, *(_int64(g, vector) for vector in (starts, ends, axes, steps)))


def _split(
    g: OnnxBuilder, x: Value, split: Ints = None, *, axis: int = 0, num_outputs: int | None = None
) -> Any:
    if num_outputs not in (None, g.output_count):
        raise ModelError(f"num_outputs is {num_outputs}, but it has {g.output_count}")
    parts = None if split else g.output_count
    return g.split(x, split or None, axis, parts, list_size=g.output_count)


def _search(op: str) -> Rule:
    def rule(
        g: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Any:
        return getattr(g, op)(x, axis, keepdims, select_last_index)

    return rule


def _reduction(op: str) -> Rule:
    def rule(
        g: Builder, x: Value, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        if op == "mean" and x.dtype is not None and x.dtype.kind in "iu":
            options = {"keepdims": keepdims, "noop_with_empty_axes": noop_with_empty_axes}
            return g.cast(rule(g, g.cast(x, "float64"), axes, **options), x.dtype)
        if isinstance(axes, Value) and present(axes) and not g.is_constant(axes):
            return _reduce_by_tensor(g, getattr(g, op), x, axes, keepdims)
        if isinstance(axes, Value):
            axes = present(axes) and g.contents(axes, "axes").ravel().tolist()
        if not axes and noop_with_empty_axes:
            return x
        return getattr(g, op)(x, axes or None, keepdims)

    return rule


def _reduce_by_tensor(g: Builder, reduce: Rule, x: Value, axes: Value, keepdims: int) -> Any:
    """For axes that only a run knows. Each dim becomes a pair (reduced, kept), with one 1."""
    rank = rank_of(x)
    if axes.length is None:
        raise ModelError(f"the axes {axes.name!r} must be a constant, or have a fixed length")
    is_reduced = g.max(g.gather(np.eye(rank, dtype=bool), axes), [0])
    shape = g.shape(x)
    pairs = g.where(
        g.equal(g.expand_dims(is_reduced, [1]), [True, False]), g.expand_dims(shape, [1]), 1
    )
    y = reduce(g.reshape(x, g.reshape(pairs, [2 * rank])), list(range(0, 2 * rank, 2)))
    y.shape = (None,) * rank
    return y if keepdims else g.squeeze(y, axes)


_SAME = {
    "Abs": "abs",
    "Add": "add",
    "And": "logical_and",
    "Ceil": "ceil",
    "Div": "divide",
    "Equal": "equal",
    "Erf": "erf",
    "Exp": "exp",
    "Floor": "floor",
    "Gather": "gather",
    "Gelu": "gelu",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "HardSigmoid": "hard_sigmoid",
    "HardSwish": "hard_swish",
    "IsNaN": "isnan",
    "LeakyRelu": "leaky_relu",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Log": "log",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Pow": "power",
    "Reciprocal": "reciprocal",
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Sqrt": "sqrt",
    "Squeeze": "squeeze",
    "Sub": "subtract",
    "Tanh": "tanh",
    "Tile": "tile",
    "Transpose": "transpose",
    "Where": "where",
    "Xor": "logical_xor",
}


def _size_of(g: Builder, x: Value, axis: int) -> Any:
    return g.gather(g.shape(x), np.array(axis))


def _at(g: Builder, x: Value, coordinates: list[Value]) -> Any:
    """`x[*coordinates]`, as one gather along its first axes, flattened."""
    flat = None
    for axis, coordinate in enumerate(coordinates):
        size = _size_of(g, x, axis)
        # This gather counts negative indices from the end, and refuses those out of range.
        index = g.gather(g.arange(0, size), coordinate)
        flat = index if flat is None else g.add(g.multiply(flat, size), index)
    return g.gather(g.flatten(x, 0, len(coordinates)), flat)


def _positions(g: Builder, x: Value, axis: int, rank: int) -> Any:
    """0, 1, 2 and so on along an axis of `x`, in a tensor of this rank."""
    return g.expand_dims(g.arange(0, _size_of(g, x, axis)), [i for i in range(rank) if i != axis])


def _gather_elements(g: Builder, x: Value, indices: Value, *, axis: int = 0) -> Any:
    rank = rank_of(x)
    check_axis(x, axis)
    parts = [indices if i == axis % rank else _positions(g, indices, i, rank) for i in range(rank)]
    return _at(g, x, parts)


def _gather_nd(g: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Any:
    count, rank = (indices.shape or [None])[-1], rank_of(indices) - 1
    if count is None or not 1 <= count <= rank_of(x) - batch_dims or not 0 <= batch_dims <= rank:
        raise ModelError(
            f"indices has shape {indices.shape}, expected a last dim that is known and fits"
        )
    batch = [_positions(g, indices, axis, rank) for axis in range(batch_dims)]
    return _at(g, x, [*batch, *(g.gather(indices, np.array(i), -1) for i in range(count))])


RULES: dict[str, Rule] = {
    **{operator: _same(op) for operator, op in _SAME.items()},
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
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda g, x: x,
    "Max": _variadic("maximum"),
    "Min": _variadic("minimum"),
    "Mod": _mod,
    "Pad": _pad,
    "Range": _range,
    "ReduceMax": _reduction("max"),
    "ReduceMean": _reduction("mean"),
    "ReduceMin": _reduction("min"),
    "ReduceSum": _reduction("sum"),
    "Reshape": lambda g, x, shape, *, allowzero=0: g.reshape(x, shape, allowzero),
    "Shape": lambda g, x, *, start=0, end=None: g.shape(x, start, end),
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "Sum": _variadic("add"),
    "Unsqueeze": lambda g, x, axes: g.expand_dims(x, _vector(g, axes)),
}
