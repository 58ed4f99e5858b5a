"""Finds attention, and then the one projection that its queries, keys and values are cut from."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from oarlock.runtime.ir.values import Operation, Value
from oarlock.runtime.passes.editing import Editor
from oarlock.runtime.passes.operands import (
    from_front,
    is_bare,
    is_float,
    operand_pairs,
    permutation,
    scalar,
)
from oarlock.runtime.passes.qdq import side_by_side
from oarlock.runtime.passes.reshaping import MOST_STEPS, RESHAPES
from oarlock.runtime.passes.strides import View, dense
from oarlock.sizes import Sizes, broadcast

_MOST_MASKS = 3
_MASKING = -1e30
"""To fill scores with this or less is to mask them."""
_MOST_SCALE = 4096
"""A greater factor, or one below its inverse, may be what keeps a product in the dtype's range."""


class _Scores(NamedTuple):
    product: Operation
    scale: float
    masks: list[tuple[Operation, str]]
    """Each `add` or `where` in run order, with the parameter that takes the scores."""


def _scaling(call: Operation | None, scale: float) -> tuple[Value, float] | None:
    """The tensor of a multiplication or a division by a number, and `scale` times that factor."""
    if call and call.builtin in ("multiply", "divide"):
        for x, other in operand_pairs(call):
            if number := scalar(other, x):
                total = scale * number if call.builtin == "multiply" else scale / number
                return (x, total) if 1 / _MOST_SCALE <= abs(total) <= _MOST_SCALE else None
    return None


def _unscaled(x: Value, scale: float = 1.0) -> tuple[Value, float]:
    for _ in range(MOST_STEPS):
        if not (scaling := _scaling(x.only_from("multiply", "divide"), scale)):
            break
        x, scale = scaling
    return x, scale


def _only_multiplies(product: Operation) -> bool:
    """Whether a matmul only multiplies, and its operands are matrices that a run computes."""
    are_matrices = all((x.ndim or 0) >= 2 and x.array is None for x in product.reads)
    return is_bare(product) and are_matrices and not product["transpose_a"]


def _scores(x: Value, room: int = _MOST_MASKS) -> _Scores | None:
    unscaled, scale = _unscaled(x)
    if product := unscaled.only_from("matmul"):
        return _Scores(product, scale, []) if _only_multiplies(product) else None
    masking = x.only_from("add", "where")
    if not masking or not room:
        return None
    first, second = (param.name for param in masking.schema.inputs[-2:])
    for own, other in ((first, second), (second, first)):
        fill = scalar(masking[other], x)
        if masking.builtin == "where" and not (fill and fill <= _MASKING):
            continue
        if found := _scores(masking[own], room - 1):
            return found._replace(masks=[*found.masks, (masking, own)])
    return None


def _may_enlarge(mask: Value, scores: Sizes) -> bool:
    if mask.sizes is None or len(mask.sizes) > len(scores):
        return True
    return any(n == 1 and m != 1 for n, m in zip(scores[::-1], mask.sizes[::-1], strict=False))


def _softmax_of(weights: Value) -> Operation | None:
    """PyTorch's exporters put zeros in place of its NaNs."""
    if not (guard := weights.only_from("where")):
        return weights.only_from("softmax")
    test, fill, kept = (guard[param.name] for param in guard.schema.inputs)
    is_nan = test.only_from("isnan")
    is_guard = is_nan and is_nan["x"] is kept and scalar(fill, kept) == 0 and kept.readers == 2
    softmax: Operation | None = kept.written_by("softmax") if is_guard else None
    return softmax


def _masks(g: Editor, steps: list[tuple[Operation, str]], dtype: Any) -> tuple[Any, Any]:
    """What the steps make of scores of 0, and where no `where` has replaced the scores."""
    mask, conditions = None, []
    for step, own in steps:
        if step.builtin == "where":
            conditions += [step["condition"] if own == "a" else g.logical_not(step["condition"])]
        if mask is None and step.builtin == "add":
            mask = step["b" if own == "a" else "a"]
        else:
            mask = g.again(step, **{own: mask or np.zeros((), dtype)})
    return mask, functools.reduce(g.logical_and, conditions) if conditions else None


def decomposed(g: Editor, call: Operation) -> Any:
    """At the matmul that ends `softmax(q @ k.mT * scale + mask) @ v`."""
    weights = call["a"]
    softmax = _softmax_of(weights)
    if not softmax or not is_float(weights) or not _only_multiplies(call) or call["transpose_b"]:
        return None
    scores = _scores(softmax["x"])
    if not scores or from_front([softmax["axis"]], weights.ndim) != [weights.ndim - 1]:
        return None
    product, sizes = scores.product, scores.product.writes[0].sizes
    operands = [x for step, own in scores.masks for x in step.reads if x is not step[own]]
    if sizes is None or any(_may_enlarge(x, sizes) for x in operands):
        return None

    q, scale = _unscaled(product["a"], scores.scale)
    k, scale = _unscaled(product["b"], scale)
    if not product["transpose_b"]:
        rank = k.ndim or 0
        k = g.transpose(k, [*range(rank - 2), rank - 1, rank - 2])
    mask, scored = _masks(g, scores.masks, weights.dtype)
    return g.attention(
        q,
        k,
        call["b"],
        mask,
        scale=scale,
        scored=scored,
        nan_rows="keep" if weights.writer is softmax else "zero",
        broadcast=broadcast(sizes, *(x.sizes or () for x in operands)) != sizes,
    )


class _Part(NamedTuple):
    """Queries, keys or values: `scale` times a view of `whole`."""

    whole: Value
    view: View
    scale: float
    is_private: bool
    """Whether nothing else reads `whole`, or anything on the way."""


def _part(x: Value) -> _Part | None:
    steps: list[tuple[Operation, Value]] = []
    scale, is_private = 1.0, x.readers == 1
    for _ in range(MOST_STEPS):
        if scaling := _scaling(x.writer, scale):
            x, scale = scaling
        elif step := x.written_by(*RESHAPES, "gather", "slice", "split", "transpose"):
            steps.append((step, x))
            x = step["x"]
        else:
            break
        is_private &= x.readers == 1
    view = None if x.sizes is None else dense(x.sizes)
    for step, y in steps[::-1]:
        view = view and _viewed(view, step, y)
    return view and _Part(x, view, scale, is_private)


def _viewed(view: View, step: Operation, y: Value) -> View | None:
    """The view that is the step's output `y`, given that of its input."""
    if y.sizes is None:
        return None
    if step.builtin in RESHAPES:
        return view.reshaped(y.sizes)
    if step.builtin == "transpose":
        return view.transposed(perm) if (perm := permutation(step)) else None
    if step.builtin == "slice":
        axes = step["axes"].integers() if step["axes"] else [0]
        starts = step["starts"].integers()
        starts = starts if not step["steps"] or step["steps"].integers() == [1] else None
    elif step.builtin == "gather":
        axes, starts = [step["axis"]], step["indices"].integers()
    else:
        axes = [step["axis"]]
        before = [
            part.shape and part.shape[axes[0]] for part in step.writes[: step.writes.index(y)]
        ]
        starts = [sum(n or 0 for n in before)] if all(before) else None
    axes = from_front(axes, len(view.axes))
    if not axes or not starts or len(axes) != 1 or len(starts) != 1 or starts[0] < 0:
        return None
    part = view.narrowed(axes[0], starts[0], 1 if step.builtin == "gather" else y.sizes[axes[0]])
    return part and part.reshaped(y.sizes)


def _joined(g: Editor, parts: list[_Part]) -> Any:
    """One matmul that gives what three of the same input do, side by side."""
    products = [call for part in parts if (call := part.whole.written_by("matmul"))]
    if len(products) < len(parts) or not all(part.is_private for part in parts):
        return None
    weights, biases = [], []
    for product in products:
        b, bias = product["b"], product["bias"]
        if product["a"] is not products[0]["a"] or product["transpose_a"] or product["residual"]:
            return None
        if b.ndim != 2 or (bias and bias.array is None) or product["activation"] != "none":
            return None
        width = b.shape[0 if product["transpose_b"] else 1]
        biases.append(bias.array if bias else np.zeros(width or 0, b.dtype))
        if not biases[-1].shape == biases[0].shape == (width,):
            return None
        if b.array is not None:
            weights.append(b.array.T if product["transpose_b"] else b.array)
    is_float_weight = len(weights) == len(products) and len({w.shape for w in weights}) == 1
    weight = np.concatenate(weights, 1) if is_float_weight else side_by_side(g, products)
    return None if weight is None else g.matmul(products[0]["a"], weight, np.concatenate(biases))


def of_one_projection(g: Editor, call: Operation) -> Any:
    """Heads are read and written where they lie, so the transposes on both sides can go."""
    sizes = call["q"].sizes
    if not sizes or len(sizes) != 4 or not sizes == call["k"].sizes == call["v"].sizes:
        return None
    batch, heads, length, depth = sizes
    parts = [part for param in "qkv" if (part := _part(call[param]))]
    if len(parts) < 3 or parts[2].scale != 1 or type(heads) is not int or type(depth) is not int:
        return None
    is_packed, width = len({part.whole for part in parts}) == 1, heads * depth
    count = 3 if is_packed else 1
    # PyTorch's own layers have the length before the batch.
    for rows, order in (((batch, length), [0, 2, 1, 3]), ((length, batch), [1, 2, 0, 3])):
        outer, inner, _, *head = dense((*rows, count, heads, depth)).axes
        axes = View([outer, inner, *head]).transposed(order).axes
        if width and all(
            part.whole.sizes == (*rows, count * width)
            and part.view == (axes, i * width * is_packed)
            for i, part in enumerate(parts)
        ):
            break
    else:
        return None
    qkv = parts[0].whole if is_packed else _joined(g, parts)
    if qkv is None:
        return None
    scale = depth**-0.5 if call["scale"] is None else call["scale"]
    y = g.self_attention(
        g.transpose(qkv, [1, 0, 2]) if order[0] else qkv,
        call["mask"],
        heads,
        call["causal"],
        scale * parts[0].scale * parts[1].scale,
        **{param: call[param] for param in ("scored", "nan_rows", "broadcast")},
    )
    return g.transpose(g.reshape(y, [0, 0, heads, depth], False), [0, 2, 1, 3])
