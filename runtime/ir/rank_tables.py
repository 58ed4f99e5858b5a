"""The ranks of outputs whose sizes are not known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import zip_longest
from typing import Any

from oarlock.op_registry.schema import Expr, Param, Schema
from oarlock.runtime.ir.dtype_inference import Arguments
from oarlock.runtime.ir.values import MAX_RANK, Dims, Value


def output_shape(op: str, schema: Schema, output: Param, given: Arguments) -> Dims | None:
    """An output's shape, by the schema's dims or, for a built-in's `T[?]`, by the table below."""
    if output.dims is None:
        rule = _OPEN_SHAPES.get(op.removeprefix("oarlock."))
        defaults = {param.name: param.default for param in schema.inputs}
        return rule(**{**defaults, **given}) if rule else None
    groups: dict[str, Dims] = {}
    for param in schema.inputs:
        value = given.get(param.name)
        if param.dims and isinstance(value, Value) and value.shape is not None:
            places = [i for i, dim in enumerate(param.dims) if dim.op == "group"]
            if len(places) == 1:
                end = len(value.shape) - (len(param.dims) - 1 - places[0])
                groups[param.dims[places[0]].value] = value.shape[places[0] : end]
    parts = [_evaluate(dim, groups) for dim in output.dims]
    return None if None in parts else tuple(size for part in parts for size in part or ())


def _evaluate(dim: Expr, groups: Mapping[str, Dims]) -> Dims | None:
    if dim.op == "group":
        return groups.get(dim.value)
    if dim.op == "broadcast":
        return _broadcast(_evaluate(group, groups) for group in dim.args)
    return (None,)


def _broadcast(shapes: Iterable[Dims | None]) -> Dims | None:
    backwards = []
    for shape in shapes:
        if shape is None:
            return None
        backwards.append(shape[::-1])
    columns = [set(column) - {1} or {1} for column in zip_longest(*backwards, fillvalue=1)]
    return tuple(next(iter(sizes - {None}), None) for sizes in reversed(columns))


def _of_rank(*terms: int | None) -> Dims | None:
    """A shape of unknown sizes, whose rank is the sum of the terms."""
    if None in terms:
        return None
    rank = sum(term or 0 for term in terms)
    return (None,) * rank if 0 <= rank <= MAX_RANK else None


def _same_rank(x: Value, **_: Any) -> Dims | None:
    return _of_rank(x.ndim)


def _convolved(weight: Value, **_: Any) -> Dims | None:
    return _of_rank(weight.ndim)


def _reshaped(shape: Value, x: Value | None = None, **_: Any) -> Dims | None:
    return x.shape if x and x.ndim == shape.length == 1 else _of_rank(shape.length)


def _transposed(x: Value, perm: list[int] | None) -> Dims | None:
    return _of_rank(x.ndim if perm is None else len(perm))


def _reduced(x: Value, axes: list[int] | None, keepdims: bool, **_: Any) -> Dims | None:
    if keepdims:
        return _of_rank(x.ndim)
    return () if axes is None else _of_rank(x.ndim, -len(axes))


def _searched(x: Value, axis: int | None, keepdims: bool, **_: Any) -> Dims | None:
    return _reduced(x, None if axis is None else [axis], keepdims)


def _multiplied(a: Value, b: Value, **_: Any) -> Dims | None:
    if not a.ndim or not b.ndim:
        return None
    return _of_rank(max(a.ndim, b.ndim, 2), -(a.ndim == 1), -(b.ndim == 1))


def _gathered(x: Value, indices: Value, axis: int) -> Dims | None:
    return indices.shape if x.ndim == 1 else _of_rank(x.ndim, indices.ndim, -1)


def _sliced(x: Value, starts: Value, ends: Value, steps: Value | None, **_: Any) -> Dims | None:
    bounds = [bound.array for bound in (starts, ends, steps) if bound]
    sizes = [bound.item() for bound in bounds if bound is not None and bound.size == 1]
    if x.length is None or len(sizes) < len(bounds) or min(sizes[2:], default=1) < 1:
        return _of_rank(x.ndim)
    return (len(range(x.length)[slice(*sizes)]),)


def _joined(xs: list[Value], axis: int) -> Dims | None:
    rank = next((x.ndim for x in xs if x.ndim), None)
    lasts = [x.shape[-1] for x in xs if x.shape and x.shape[-1] is not None]
    if rank and len(lasts) == len(xs) and axis in (-1, rank - 1):
        return (*(None,) * (rank - 1), sum(lasts))
    return _of_rank(rank)


def _expanded(x: Value, axes: Value) -> Dims | None:
    shape = _of_rank(x.ndim, axes.length)
    listed = [] if axes.array is None else axes.array.ravel().tolist()
    ends_in_one = shape and (x.ndim == 0 or {-1, len(shape) - 1} & {*listed})
    return (*shape[:-1], 1) if shape and ends_in_one else shape


def _squeezed(x: Value, axes: Value | None) -> Dims | None:
    return _of_rank(x.ndim, -axes.length) if axes and axes.length is not None else None


def _flattened(x: Value, start: int, stop: int | None) -> Dims | None:
    return None if x.shape is None else _of_rank(x.ndim, 1, -len(x.shape[start:stop]))


def _broadcast_to(x: Value, shape: Value, **_: Any) -> Dims | None:
    return _broadcast([_of_rank(x.ndim), _of_rank(shape.length)])


def _shape_vector(x: Value, start: int, stop: int | None) -> Dims:
    return (None if x.shape is None else len(x.shape[start:stop]),)


_OPEN_SHAPES: dict[str, Callable[..., Dims | None]] = {
    **dict.fromkeys(("batch_norm", "pad", "resize", "split", "tile"), _same_rank),
    **dict.fromkeys(("average_pool", "max_pool", "argmax_pool"), _same_rank),
    **dict.fromkeys(("adaptive_average_pool", "adaptive_max_pool"), _same_rank),
    **dict.fromkeys(("conv", "conv_transpose"), _convolved),
    **dict.fromkeys(("full", "reshape"), _reshaped),
    **dict.fromkeys(("max", "mean", "min", "sum", "wrapping_sum"), _reduced),
    **dict.fromkeys(("argmax", "argmin"), _searched),
    "arange": lambda **_: (None,),
    "broadcast_to": _broadcast_to,
    "concat": _joined,
    "expand_dims": _expanded,
    "flatten": _flattened,
    "gather": _gathered,
    "matmul": _multiplied,
    "shape": _shape_vector,
    "slice": _sliced,
    "squeeze": _squeezed,
    "transpose": _transposed,
}
