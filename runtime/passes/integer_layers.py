"""Makes integer layers of products between `dequantize` and `quantize`.

A `dequantize` moves down the graph until a layer takes it in, and a `quantize` moves up until a
layer stores it. Neither changes a value: each rounding that the graph asks for still happens.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from oarlock.runtime.ir.graph import Array
from oarlock.runtime.ir.values import Operation, Value, listed
from oarlock.runtime.passes.editing import Editor, Rules
from oarlock.runtime.passes.qdq import (
    ONE,
    OPERANDS,
    Stored,
    is_bytes,
    is_one,
    stored,
    unsigned,
    weight_of,
)
from oarlock.runtime.passes.reshaping import MOST_STEPS, RESHAPES

MOST_TERMS = 32768
"""Of a sum in an integer layer."""
SEVEN_BITS = 64
"""The greatest magnitude that `weight_bits=7` allows."""

# These only select elements, so they give the same before and after a rounding that keeps order.
_PICKING = (*RESHAPES, "adaptive_max_pool", "gather", "max_pool", "slice", "tile", "transpose")


def _grid(call: Operation | None) -> tuple[float, int] | None:
    """The scale and the zero point of a conversion, if each is one constant and it keeps order."""
    if not call or any(x.array is None or x.array.size != 1 for x in _parameters(call)):
        return None
    scale, zero_point = call["scale"].array.item(), call["zero_point"]
    return (scale, zero_point.array.item() if zero_point else 0) if 0 < scale < np.inf else None


def _parameters(conversion: Operation) -> list[Value]:
    return [x for x in (conversion["scale"], conversion["zero_point"]) if x]


def _unpacked(g: Editor, x: Value | None, *, by_row: bool = False) -> tuple[Any, Any, Any] | None:
    """The uint8 that `x` is dequantised from, with its scale and zero point."""
    call = x.written_by("dequantize") if x else None
    if not call or not is_bytes(call["x"]):
        return None
    codes, scale, zero_point = call["x"], call["scale"], call["zero_point"]
    if not all(map(is_one, _parameters(call))):
        source = codes.written_by("dynamic_quantize")
        if not (by_row and source and source.writes == [codes, scale, zero_point]):
            return None
    if codes.dtype == np.int8:
        return unsigned(g, codes), scale, unsigned(g, zero_point)
    return codes, scale, zero_point or np.zeros((), np.uint8)


def _signed(weight: Stored) -> tuple[Array, Array]:
    """The codes and the zero point as int8, within 7 bits if their span allows."""
    codes, zero_point = weight.codes, weight.zero_point
    if codes.dtype == np.int8:
        return codes, zero_point
    is_narrow = max(codes.max(), zero_point.max()) <= 2 * SEVEN_BITS
    offset = SEVEN_BITS if is_narrow else 128
    codes, zero_point = (
        np.array(x.astype(np.int16) - offset, np.int8) for x in (codes, zero_point)
    )
    return codes, zero_point


def _product(g: Editor, call: Operation) -> Any:
    x, w = OPERANDS[call.builtin]
    if call.arguments.get("transpose_a") or not call[x].written_by("dequantize"):
        return None
    weight = weight_of(call)
    if not weight or not 0 < weight.codes.size <= MOST_TERMS * weight.codes.shape[-1]:
        return None
    if not (operand := _unpacked(g, call[x], by_row=call.builtin == "matmul")):
        return None
    codes, zero_point = _signed(weight)
    shared = call[w].writer["x"]
    residual = _unpacked(g, call["residual"]) or (call["residual"], None, None)
    return g.call(
        f"oarlock.quantized_{call.builtin}",
        *operand,
        shared if shared.array is codes else codes,
        weight.scale,
        zero_point if zero_point.any() else None,
        call["bias"],
        *residual,
        weight_bits=7 if codes.min() >= -SEVEN_BITS and codes.max() <= SEVEN_BITS else 8,
        **{name: value for name, value in call.attributes.items() if "transpose" not in name},
    )


def _before_dequantizing(g: Editor, call: Operation) -> Any:
    source = call["x"].written_by("dequantize")
    if not source or not _grid(source) or not is_bytes(source["x"]):
        return None
    made = g.again(call, x=source["x"])
    if call.builtin == "shape":
        return made
    return [g.again(source, x=y) for y in listed(made)]


def _table_rows(g: Editor, call: Operation) -> Any:
    """Only the rows that are looked up become floats, each by its own scale."""
    table = stored(call["x"])
    if not table or table.axis != 0 or call["axis"] != 0 or table.zero_point.any():
        return None
    rows = g.dequantize(g.again(call, x=call["x"].writer["x"]), ONE)
    scales = table.scale.reshape(-1, *[1] * (table.codes.ndim - 1))
    return g.multiply(rows, g.again(call, x=scales))


def _redone(g: Editor, call: Operation, **changes: Any) -> Any:
    """`again`, under the call's own name."""
    y = g.again(call, **changes)
    y.writer.name = call.name
    return y


def _as_bytes(g: Editor, x: Value, quantize: Operation, room: int = MOST_STEPS) -> Any:
    """`x` as `quantize` would give it, if that needs no conversion of its own."""
    store = {"y_scale": quantize["scale"], "y_zero_point": quantize["zero_point"]}
    if source := x.written_by("dequantize"):
        is_same = source["x"].dtype == np.uint8 and _grid(source) == _grid(quantize)
        return source["x"] if is_same else None
    if layer := x.only_from("quantized_conv", "quantized_matmul"):
        return _redone(g, layer, to="uint8", **store)
    if room and (step := x.only_from(*_PICKING)):
        inner = _as_bytes(g, step["x"], quantize, room - 1)
        return inner and _redone(g, step, x=inner)
    if room and (concat := x.only_from("concat")):
        made = [_as_bytes(g, part, quantize, room - 1) for part in concat["xs"]]
        if not any(made):
            return None
        parts = zip(made, concat["xs"], strict=True)
        return _redone(g, concat, xs=[y or g.again(quantize, x=part) for y, part in parts])
    relu = x.only_from("relu")
    add = (relu["x"] if relu else x).only_from("add")
    if add and add["a"].sizes is not None and add["a"].sizes == add["b"].sizes:
        a, b = (_unpacked(g, add[param]) for param in "ab")
        return a and b and g.quantized_add(*a, *b, **store, activation="relu" if relu else None)
    return None


def _stored_as_bytes(g: Editor, call: Operation) -> Any:
    is_plain = _grid(call) and call["zero_point"].dtype == np.uint8
    return _as_bytes(g, call["x"], call) if is_plain else None


RULES: Rules = {
    **dict.fromkeys((*_PICKING, "shape", "split"), (_before_dequantizing,)),
    "conv": [_product],
    "gather": [_before_dequantizing, _table_rows],
    "matmul": [_product],
    "quantize": [_stored_as_bytes],
}
