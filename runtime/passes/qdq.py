"""Canonicalises quantised layers to QDQ form: a float product of dequantised operands.

The other passes know that form, so they fuse its bias, residual and activation as they do in
float. `integer_layers` then makes it a product of integers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.runtime.ir.graph import Array
from oarlock.runtime.ir.values import Operation, Value
from oarlock.runtime.passes.editing import Editor, Rule, Rules
from oarlock.runtime.passes.operands import from_front, is_bare, operand_pairs, permutation

OPERANDS: dict[str | None, tuple[str, str]] = {"conv": ("x", "weight"), "matmul": ("a", "b")}
"""Each product's input and weight."""
ONE = np.ones((), np.float32)


class Stored(NamedTuple):
    """A constant `(codes - zero_point) * scale`, with one scale or one for each index of `axis`."""

    codes: Array
    scale: Array
    zero_point: Array
    axis: int | None

    def transposed(self, perm: Sequence[int]) -> Stored:
        axis = None if self.axis is None else perm.index(self.axis)
        return self._replace(codes=np.ascontiguousarray(self.codes.transpose(perm)), axis=axis)


def is_bytes(x: Value) -> bool:
    """Whether it is known to be uint8 or int8."""
    return x.dtype is not None and x.dtype.name in ("uint8", "int8")


def is_one(x: Value) -> bool:
    """Whether a scale or a zero point is known to have one value."""
    if source := x.written_by("dynamic_quantize"):
        return x is not source.writes[0] and not source["per_row"]
    return x.shape is not None and all(n == 1 for n in x.shape)


def stored(x: Value) -> Stored | None:
    """What `x` is dequantised from, if that is a constant of bytes."""
    call = x.written_by("dequantize")
    if not call or not is_bytes(call["x"]) or any(part.array is None for part in call.reads):
        return None
    codes, scale = call["x"].array, call["scale"].array
    zero_point = call["zero_point"].array if call["zero_point"] else np.zeros((), codes.dtype)
    if zero_point.dtype != codes.dtype or (
        zero_point.size != 1 and zero_point.shape != scale.shape
    ):
        return None
    if scale.size == 1:
        return Stored(codes, scale.reshape(()), zero_point.reshape(()), None)
    axes = from_front([call["axis"]], codes.ndim)
    is_by_axis = axes and not call["block_size"] and scale.shape == (codes.shape[axes[0]],)
    return Stored(codes, scale, zero_point, axes[0]) if axes and is_by_axis else None


def weight_of(product: Operation) -> Stored | None:
    """A product's stored weight with its outputs last, if each output has one scale."""
    weight = stored(product[OPERANDS[product.builtin][1]])
    if (
        not weight
        or weight.codes.ndim < 2
        or (product.builtin == "matmul") != (weight.codes.ndim == 2)
    ):
        return None
    if product.arguments.get("transpose_b"):
        weight = weight.transposed([1, 0])
    return weight if weight.axis in (None, weight.codes.ndim - 1) else None


def side_by_side(g: Editor, products: Sequence[Operation]) -> Any:
    """The stored weights of some matmuls of one input, as one."""
    weights = [weight for product in products if (weight := weight_of(product))]
    if len(weights) < len(products) or len({(w.codes.dtype, len(w.codes)) for w in weights}) != 1:
        return None
    return g.dequantize(
        np.concatenate([w.codes for w in weights], 1),
        np.concatenate([np.broadcast_to(w.scale, w.codes.shape[1]) for w in weights]),
        np.concatenate([np.broadcast_to(w.zero_point, w.codes.shape[1]) for w in weights]),
    )


def except_weights(fold: Rule) -> Rule:
    """Keeps constant folding from making floats of 8-bit weights."""

    def rule(g: Editor, call: Operation) -> Any:
        is_weight = call.builtin == "dequantize" and (call["x"].ndim or 0) >= 2
        return None if is_weight and is_bytes(call["x"]) else fold(g, call)

    return rule


def _transposed_weight(g: Editor, call: Operation) -> Any:
    weight, perm = stored(call["x"]), permutation(call)
    return g.dequantize(*weight.transposed(perm)) if weight and perm else None


def unsigned(g: Editor, zero_point: Value | None) -> Any:
    """The uint8 that is 128 more than an int8 zero point."""
    if zero_point and zero_point.array is None:
        return g.quantize(g.dequantize(zero_point, ONE), ONE, np.array(128, np.uint8))
    signed = zero_point.array if zero_point else 0
    return np.array(np.asarray(signed, np.int16) + 128, np.uint8)


def _unsigned_pair(g: Editor, call: Operation) -> Any:
    """The integer layers take uint8, and int8 between two conversions is the same less 128."""
    source = call["x"].written_by("quantize")
    if not source or call["x"].dtype != np.int8 or source["x"].array is not None:
        return None
    x = g.again(source, zero_point=unsigned(g, source["zero_point"]))
    return g.again(call, x=x, zero_point=unsigned(g, call["zero_point"]))


def _uncentered(x: Value) -> tuple[Value, Value | None] | None:
    """The bytes and the zero point of `cast(bytes) - cast(zero_point)`."""
    difference = x.written_by("subtract")
    casts = [
        part.written_by("cast")
        for part in ([difference["a"], difference["b"]] if difference else [x])
    ]
    if x.dtype is None or x.dtype.name not in ("int32", "float64"):
        return None
    parts = [cast["x"] for cast in casts if cast and is_bytes(cast["x"])]
    if len(parts) < len(casts) or parts[0].dtype != parts[-1].dtype:
        return None
    return parts[0], parts[1] if difference else None


def _integer_product(g: Editor, call: Operation) -> Any:
    """MatMulInteger or ConvInteger, and then a cast to float32."""
    moved = call["x"].only_from("transpose")
    sums = (moved or call)["x"]
    if call["to"] != "float32" or sums.dtype != np.int32:
        return None
    narrowing = sums.only_from("cast")
    product = narrowing["x"].only_from("conv") if narrowing else sums.only_from("matmul")
    if not product or not is_bare(product):
        return None
    params = OPERANDS[product.builtin]
    left, right = (_uncentered(product[param]) for param in params)
    if not left or not right or (left[1] and not (is_one(left[1]) and (left[1].ndim or 0) <= 1)):
        return None
    if right[0].array is None or right[0].array.ndim < 2:
        return None
    zero_shape = right[1].shape if right[1] else ()
    if zero_shape not in ((), (1,), right[0].array.shape[-1:]):
        return None
    x = g.dequantize(left[0], ONE, left[1])
    weight = g.dequantize(right[0], np.ones(zero_shape, np.float32), right[1])
    y = g.again(product, **dict(zip(params, (x, weight), strict=True)))
    return g.again(moved, x=y) if moved else y


def _scaled_product(g: Editor, call: Operation) -> Any:
    """The factors after such a product are the scales of its operands."""
    for x, factor in operand_pairs(call):
        moved = x.only_from("transpose")
        product = (moved["x"] if moved else x).only_from(*map(str, OPERANDS))
        if not product or not is_bare(product) or product.arguments.get("transpose_b"):
            continue
        params = OPERANDS[product.builtin]
        source, weight = product[params[0]].written_by("dequantize"), weight_of(product)
        if not source or not weight or not np.array_equal(source["scale"].array, ONE):
            continue
        both, one = factor.written_by("multiply"), g.constant(ONE)
        shapes = ((), (1,)) if moved else ((), (1,), weight.codes.shape[-1:])
        for own, constant in [*(operand_pairs(both) if both else ()), (one, factor), (factor, one)]:
            is_scalar = is_one(own) and (own.ndim or 0) <= 1
            if is_scalar and constant.array is not None and constant.shape in shapes:
                scale = np.asarray(weight.scale * constant.array)
                operands = (
                    g.again(source, scale=own),
                    g.again(product[params[1]].writer, scale=scale, axis=-1),
                )
                y = g.again(product, **dict(zip(params, operands, strict=True)))
                return g.again(moved, x=y) if moved else y
    return None


RULES: Rules = {
    "cast": [_integer_product],
    "dequantize": [_unsigned_pair],
    "multiply": [_scaled_product],
}
"""For a sweep before any folding, which would widen the weights of MatMulInteger."""
WEIGHTS: Rules = {"transpose": [_transposed_weight]}
