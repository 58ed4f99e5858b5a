"""What is known of a call's outputs without running it. Each rule may give up at any point."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from oarlock.op_registry.schema import Expr, Param
from oarlock.runtime.ir.dtype_inference import param_dtype
from oarlock.runtime.ir.operands import BROADCASTING, ELEMENTWISE, from_front, per_axis, permutation
from oarlock.runtime.ir.rank_tables import output_shape
from oarlock.runtime.ir.sizes import (
    Size,
    Sizes,
    Unknown,
    broadcast,
    exact_quotient,
    quotient,
    scaled,
)
from oarlock.runtime.ir.values import MAX_RANK, Operation, Value, flat

# What a rule meets when a rank is None, or when a node is wrong. The executor reports the latter.
_GIVING_UP = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def infer(call: Operation) -> None:
    """Fills in the dtype, the shape, the sizes and the items of each output."""
    given = {**call.attributes, **call.inputs}
    for param in call.schema.outputs:
        for index, y in enumerate(flat({"": call.outputs.get(param.name, [])})):
            y.dtype = param_dtype(call.schema, param, given)
            rule = _SIZES.get(call.builtin or "")
            if call.builtin == "split":
                sizes = _attempt(_part, call, index)
            else:
                sizes = _attempt(rule, call) if rule else _attempt(_by_schema, call, param)
            if sizes is None:
                shape = _attempt(output_shape, call.op, call.schema, param, given)
                sizes = shape and [Unknown() if n is None else n for n in shape]
            y.sizes = None if sizes is None else tuple(sizes)
            if call.builtin in _ITEMS and y.ndim in (0, 1):
                items = _attempt(_ITEMS[call.builtin], call)
                y.items = items if items is not None and len(items) <= 2 * MAX_RANK else None


def _attempt(rule: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return rule(*arguments)
    except _GIVING_UP:
        return None


def _by_schema(call: Operation, output: Param) -> Sizes | None:
    if output.dims is None or output.bounded:
        return None
    bound: dict[str, Sizes] = {}
    for param in call.schema.inputs:
        x = call.inputs.get(param.name)
        groups = [i for i, dim in enumerate(param.dims or ()) if dim.op == "group"]
        if param.dims and isinstance(x, Value) and x.sizes is not None and len(groups) <= 1:
            at = 0
            for dim in param.dims:
                width = len(x.sizes) - len(param.dims) + 1 if dim.op == "group" else 1
                if dim.op in ("dim", "group"):
                    bound.setdefault(dim.value, x.sizes[at : at + width])
                at += width

    def evaluate(dim: Expr) -> Sizes:
        if dim.op == "broadcast":
            return broadcast(map(evaluate, dim.args))
        if dim.op == "group" or (dim.op == "dim" and dim.value in bound):
            return bound[dim.value]
        return (dim.value if dim.op == "const" else Unknown(),)

    return tuple(size for dim in output.dims for size in evaluate(dim))


def _axes(axes: Any, rank: int) -> list[int]:
    counted = from_front(axes, rank)
    if counted is None:
        raise ValueError
    return counted


def _windowed(call: Operation, kernel: Any, channels: Size) -> Sizes:
    batch, *spatial, _ = call["x"].sizes
    count = len(spatial)
    strides = per_axis(call["strides"], count)
    dilations = per_axis(call.arguments.get("dilations", [1]), count)
    pads = per_axis(call["pads"], 2 * count)
    for i, (size, taps, stride) in enumerate(zip(spatial, kernel, strides, strict=True)):
        reach = (taps - 1) * dilations[i] + 1
        slack = pads[i] + pads[count + i] - reach if call["auto_pad"] == "none" else -1
        is_plain = stride > 0 and not call.arguments.get("ceil_mode")
        is_plain &= call.arguments.get("convention") != "onnxruntime"
        if call.arguments.get("convention") == "paddle":  # It differs where no window fits.
            is_plain &= (size if isinstance(size, int) else 1) + slack >= 0
        spatial[i] = scaled(size, slack + stride, stride) if is_plain else Unknown()
    return (batch, *spatial, channels)


def _conv(call: Operation) -> Sizes:
    *kernel, _, channels = call["weight"].sizes
    return _windowed(call, kernel, channels)


def _conv_transpose(call: Operation) -> Sizes:
    *kernel, channels, _ = call["weight"].sizes
    return (call["x"].sizes[0], *(Unknown() for _ in kernel), channels * call["groups"])


def _pool(call: Operation) -> Sizes:
    sizes = call["x"].sizes
    return _windowed(call, per_axis(call["kernel"], len(sizes) - 2), sizes[-1])


def _adaptive_pool(call: Operation) -> Sizes:
    batch, *spatial, channels = call["x"].sizes
    return (batch, *per_axis(call["sizes"], len(spatial)), channels)


def _matmul(call: Operation) -> Sizes:
    a, b = call["a"].sizes, call["b"].sizes
    rows = [a[-1 if call["transpose_a"] else -2]] if len(a) > 1 else []
    columns = [b[-2 if call["transpose_b"] else -1]] if len(b) > 1 else []
    return (*broadcast([a[:-2], b[:-2]]), *rows, *columns)


def _reduction(call: Operation) -> Sizes:
    sizes = call["x"].sizes
    axes = range(len(sizes)) if call["axes"] is None else _axes(call["axes"], len(sizes))
    kept = [(i, size) for i, size in enumerate(sizes) if call["keepdims"] or i not in axes]
    return tuple(1 if i in axes else size for i, size in kept)


def _reshape(call: Operation) -> Sizes:
    old = call["x"].sizes
    is_copied = not call["allowzero"]
    new = [old[i] if n == 0 and is_copied else n for i, n in enumerate(call["shape"].items)]
    rest = Unknown() if old is None else quotient(old, [n for n in new if n != -1])
    return tuple(rest if n == -1 else n for n in new)


def _flatten(call: Operation) -> Sizes:
    sizes = call["x"].sizes
    start, stop, _ = slice(call["start"], call["stop"]).indices(len(sizes))
    return (*sizes[:start], quotient(sizes[start:stop]), *sizes[max(start, stop) :])


def _expand_dims(call: Operation) -> Sizes:
    sizes, axes = list(call["x"].sizes), call["axes"].integers()
    for axis in sorted(_axes(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return tuple(sizes)


def _squeeze(call: Operation) -> Sizes:
    axes = _axes(call["axes"].integers(), call["x"].ndim)
    return tuple(size for i, size in enumerate(call["x"].sizes) if i not in axes)


def _changing(x: Value, axes: Any) -> Sizes:
    """The sizes of `x`, but for these axes."""
    changed = _axes(axes, x.ndim or 0)
    return tuple(Unknown() if i in changed else size for i, size in enumerate(x.sizes or ()))


def _concat(call: Operation) -> Sizes:
    columns = list(zip(*(x.sizes for x in call["xs"]), strict=True))
    sizes = [next((n for n in column if isinstance(n, int)), column[0]) for column in columns]
    parts = columns[call["axis"]]
    sizes[call["axis"]] = sum(parts) if all(isinstance(n, int) for n in parts) else Unknown()
    return tuple(sizes)


def _part(call: Operation, index: int) -> Sizes:
    x, axis = call["x"], call["axis"]
    sizes, listed = list(_changing(x, [axis])), call["sizes"] and call["sizes"].integers()
    if listed:
        sizes[axis] = listed[index]
    elif not call["sizes"] and isinstance(x.sizes[axis], int):
        sizes[axis] = quotient([x.sizes[axis]], [call["parts"] or len(call.writes)])
    return tuple(sizes)


def _broadcast_to(call: Operation) -> Sizes:
    wanted = tuple(call["shape"].items)
    return broadcast([call["x"].sizes, wanted]) if call["multidirectional"] else wanted


def _masked(call: Operation, rows: Sizes) -> Sizes:
    """The sizes of an attention's scores but for the keys, once its masks have enlarged them."""
    masks = [call[param] for param in ("mask", "scored") if call["broadcast"] and call[param]]
    return broadcast([rows, *(mask.sizes[:-1] for mask in masks)])


def _attention(call: Operation) -> Sizes:
    q, k, v = (call[param].sizes for param in "qkv")
    return (*_masked(call, (*broadcast([q[:-2], k[:-2], v[:-2]]), q[-2])), v[-1])


def _self_attention(call: Operation) -> Sizes:
    *batch, length, width = call["qkv"].sizes
    *batch, _, length = _masked(call, (*batch, call["heads"], length))
    return (*batch, length, quotient([width], [3]))


def _gather(call: Operation) -> Sizes:
    sizes = call["x"].sizes
    [axis] = _axes([call["axis"]], len(sizes))
    return (*sizes[:axis], *call["indices"].sizes, *sizes[axis + 1 :])


def _slice(call: Operation) -> Sizes:
    x = call["x"]
    axes = call["axes"].integers() if call["axes"] else range(call["starts"].length)
    sizes = list(_changing(x, axes))
    for i, axis in enumerate(axes):
        if isinstance(x.sizes[axis], int) and (bounds := _attempt(_bounds, call, i)):
            sizes[axis] = len(range(x.sizes[axis])[bounds])
        elif isinstance(end := _attempt(_prefix, call, i), Unknown) and (x.shape[axis] or 0) > 1:
            # min(end, size) broadcasts with `end` only where the two are equal.
            sizes[axis] = Unknown(end.parts)
    return tuple(sizes)


def _prefix(call: Operation, i: int) -> Any:
    """`end`, if the slice is `[:end]`."""
    step = call["steps"].items[i] if call["steps"] else 1
    return call["ends"].items[i] if (call["starts"].items[i], step) == (0, 1) else None


def _arange(call: Operation) -> Any:
    [stop], step = call["stop"].items, call["step"].items if call["step"] else (1,)
    is_count = isinstance(stop, Unknown) and (call["start"].items, step) == ((0,), (1,))
    return (stop,) if is_count else None


def _bounds(call: Operation, i: int) -> slice:
    step = call["steps"].integers()[i] if call["steps"] else 1
    if step < 1:
        raise ValueError
    return slice(call["starts"].integers()[i], call["ends"].integers()[i], step)


def _pad(call: Operation) -> Sizes:
    sizes, pads = list(call["x"].sizes), call["pads"].integers()
    axes = _axes(call["axes"].integers(), len(sizes)) if call["axes"] else range(len(sizes))
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        sizes[axis] = scaled(sizes[axis], before + after, 1)
    return tuple(sizes)


def _resize(call: Operation) -> Sizes:
    x = call["x"]
    axes = range(x.ndim) if call["axes"] is None else call["axes"]
    if call["scales"] and not call["roi"]:
        axes = [axis for axis, scale in zip(axes, call["scales"].array, strict=True) if scale != 1]
    return _changing(x, axes)


def _cast_items(call: Operation) -> Any:
    fits = all(isinstance(n, Unknown) or abs(n) < 2**31 for n in call["x"].items)
    return call["x"].items if fits and call["to"] in ("int32", "int64") else None


def _lined_up(call: Operation) -> Any:
    """The items of a call's inputs, broadcast against each other."""
    count = max(len(x.items or ()) for x in call.reads)
    parts: list[Any] = [call[param.name].items for param in call.schema.inputs]
    return zip(*(items * count if len(items) == 1 else items for items in parts), strict=True)


def _product_items(call: Operation) -> Any:
    items = tuple(exact_quotient(pair, ()) for pair in _lined_up(call))
    fits = all(isinstance(n, Unknown) or (n is not None and n < 2**31) for n in items)
    return items if fits else None


def _is_equal(a: Size, b: Size) -> int:
    """Exporters ask whether a size is -1, which none is."""
    known = [n for n in (a, b) if isinstance(n, int)]
    if a is not b and len(known) < 2 and min(known, default=0) >= 0:
        raise ValueError
    return int(a == b)


def _where_items(call: Operation) -> Any:
    return tuple(a if operator.index(condition) else b for condition, a, b in _lined_up(call))


def _shape_items(call: Operation) -> Any:
    return call["x"].sizes[call["start"] : call["stop"]]


_SIZES: dict[str, Callable[[Operation], Any]] = {
    **dict.fromkeys(("adaptive_average_pool", "adaptive_max_pool"), _adaptive_pool),
    **dict.fromkeys(("average_pool", "max_pool"), _pool),
    **dict.fromkeys(("max", "mean", "min", "sum", "wrapping_sum"), _reduction),
    **dict.fromkeys(ELEMENTWISE, lambda call: call["x"].sizes),
    **dict.fromkeys(
        BROADCASTING, lambda call: broadcast([call[param].sizes for param in call.inputs])
    ),
    "arange": _arange,
    "attention": _attention,
    "batch_norm": lambda call: call["x"].sizes,
    "broadcast_to": _broadcast_to,
    "concat": _concat,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "elementwise": lambda call: broadcast([x.sizes for x in (call["x"], *call["others"])]),
    "expand_dims": _expand_dims,
    "flatten": _flatten,
    "full": lambda call: call["shape"].items,
    "gather": _gather,
    "matmul": _matmul,
    "pad": _pad,
    "pointwise_depthwise_conv": _conv,
    "quantized_conv": _conv,
    "reshape": _reshape,
    "resize": _resize,
    "self_attention": _self_attention,
    "shape": lambda call: (len(_shape_items(call)),),
    "slice": _slice,
    "squeeze": _squeeze,
    "transpose": lambda call: (perm := permutation(call)) and [call["x"].sizes[i] for i in perm],
}

_ITEMS: dict[str | None, Callable[[Operation], Any]] = {
    **dict.fromkeys(("expand_dims", "reshape", "squeeze"), lambda call: call["x"].items),
    "cast": _cast_items,
    "concat": lambda call: tuple(item for x in call["xs"] for item in x.items),
    "equal": lambda call: tuple(_is_equal(*pair) for pair in _lined_up(call)),
    "gather": lambda call: tuple(call["x"].items[i] for i in call["indices"].integers()),
    "multiply": _product_items,
    "shape": _shape_items,
    "slice": lambda call: call["x"].items[_bounds(call, 0)],
    "where": _where_items,
}
