"""Moves work into the convolution, product or normalisation next to it.

The first three compute `activation(product + bias + residual)`. Each rule fills one of those slots,
and only while the slots after it are empty.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oarlock.runtime.graph import Array
from oarlock.runtime.passes.calls import Call, Tensor, from_front, per_axis
from oarlock.runtime.passes.editing import Editor, Rules
from oarlock.runtime.passes.simplifying import is_float

_PRODUCTS = ("conv", "conv_transpose", "matmul")


def _open_product(x: Tensor) -> Call | None:
    """The product that writes `x`, if what reads `x` may still go before its activation."""
    product = x.only_from(*_PRODUCTS)
    return product if product and is_float(x) and product["activation"] == "none" else None


def _either_way(call: Call) -> Iterator[tuple[Tensor, Tensor]]:
    yield call["a"], call["b"]
    if call.builtin in ("add", "multiply"):
        yield call["b"], call["a"]


def _per_channel(constant: Tensor, x: Tensor) -> Array | None:
    """A constant as a vector along the last axis of `x`, if broadcasting makes it that."""
    array, channels = constant.array, x.shape[-1] if x.shape else None
    if array is None or channels is None or array.dtype != x.dtype or array.ndim > (x.ndim or 0):
        return None
    if array.size not in (1, channels) or array.shape[-1:] not in ((), (array.size,)):
        return None
    return np.broadcast_to(array.reshape(-1), channels)


def _has_columns(product: Call) -> bool:
    """A product with a vector drops the axis that a bias runs along."""
    return product.builtin != "matmul" or (product["b"].ndim or 0) >= 2


def _affine(g: Editor, x: Tensor, scale: Array | None, shift: Array | None) -> Any:
    """`x * scale + shift`, by a change to the weight and the bias that `x` comes from."""
    product = _open_product(x)
    if not product or product["residual"] or not _has_columns(product):
        return None
    changes, bias = {}, product["bias"] and product["bias"].array
    if product["bias"] and (bias is None or bias.shape != (x.shape or ())[-1:]):
        return None
    if scale is not None:
        # A matmul's weight is large beside its result, and may be mapped from a file.
        weight = None if product.builtin == "matmul" else product["weight"].array
        if weight is None or (product.builtin != "conv" and product["groups"] != 1):
            return None
        changes["weight"] = weight * (scale if product.builtin == "conv" else scale[:, None])
        bias = None if bias is None else bias * scale
    if shift is not None:
        bias = shift.copy() if bias is None else bias + shift
    changes |= {} if bias is None else {"bias": bias}
    if not all(np.isfinite(array).all() for array in changes.values()):
        return None
    return g.again(product, **changes)


def _batch_norm(g: Editor, call: Call) -> Any:
    x = call["x"]
    parts = [_per_channel(call[param], x) for param in ("weight", "bias", "mean", "variance")]
    known = [part.astype(np.float64) for part in parts if part is not None]
    if len(known) < len(parts) or from_front([call["axis"]], x.ndim) != [x.ndim - 1]:
        return None
    weight, bias, mean, variance = known
    scale = weight / np.sqrt(variance + call["eps"])
    return _affine(g, x, scale.astype(x.dtype), (bias - mean * scale).astype(x.dtype))


_SCALE_AND_SHIFT: dict[str | None, Callable[[Array], tuple[Array | None, Array | None]]] = {
    "add": lambda c: (None, c),
    "subtract": lambda c: (None, -c),
    "multiply": lambda c: (c, None),
    "divide": lambda c: (1 / c, None),
}


def _constant_operand(g: Editor, call: Call) -> Any:
    for x, other in _either_way(call):
        if _open_product(x) and (vector := _per_channel(other, x)) is not None:
            return _affine(g, x, *_SCALE_AND_SHIFT[call.builtin](vector))
    return None


def _residual(g: Editor, call: Call) -> Any:
    for x, other in _either_way(call):
        product = _open_product(x)
        if product and not product["residual"] and x.sizes is not None and x.sizes == other.sizes:
            return g.again(product, residual=other)
    return None


def _norm_parameter(g: Editor, call: Call) -> Any:
    """A weight or a bias, which needn't be a constant."""
    param = "weight" if call.builtin == "multiply" else "bias"
    for x, other in _either_way(call):
        norm = x.only_from("layer_norm", "rms_norm")
        if not norm or param not in norm.arguments or {param, "bias"} & norm.inputs.keys():
            continue
        if x.sizes and other.sizes == x.sizes[-1:]:
            return g.again(norm, **{param: other})
    return None


def _clip(call: Call) -> dict[str, Any] | None:
    bounds = {"alpha": -math.inf, "beta": math.inf}
    for name, bound in (("alpha", call["min"]), ("beta", call["max"])):
        if bound and (bound.array is None or bound.ndim):
            return None
        bounds[name] = bound.array.item() if bound else bounds[name]
    return bounds if bounds["alpha"] <= bounds["beta"] else None


_ACTIVATIONS: dict[str, Callable[[Call], dict[str, Any] | None]] = {
    **dict.fromkeys(("hard_swish", "relu", "sigmoid", "silu", "tanh"), lambda call: {}),
    **dict.fromkeys(("hard_sigmoid", "leaky_relu"), lambda call: _attributes(call)),
    "clip": _clip,
    "gelu": lambda call: {"activation": "gelu_tanh"} if call["approximate"] == "tanh" else {},
}


def _attributes(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.arguments.items() if name != "x"}


def _activation(g: Editor, call: Call) -> Any:
    product = _open_product(call["x"])
    if not product or (attributes := _ACTIVATIONS[call.builtin or ""](call)) is None:
        return None
    return g.again(
        product, **{"activation": call.builtin, "alpha": None, "beta": None} | attributes
    )


def _zero_border(g: Editor, conv: Call) -> Any:
    """A convolution pads with zeros by itself."""
    pad, rank = conv["x"].only_from("pad"), conv["x"].ndim
    if not pad or not rank or pad["mode"] != "constant" or conv["auto_pad"] != "none":
        return None
    if pad["value"] and (pad["value"].array is None or pad["value"].array.any()):
        return None
    axes = from_front(pad["axes"].integers() if pad["axes"] else range(rank), rank)
    widths, own = pad["pads"].integers(), per_axis(conv["pads"], 2 * (rank - 2))
    if not axes or not widths or (len(widths), len(own)) != (2 * len(axes), 2 * (rank - 2)):
        return None
    for i, width in enumerate(widths):
        side, axis = i // len(axes), axes[i % len(axes)]
        if width < 0 or (width and axis in (0, rank - 1)):
            return None
        if width:
            own[side * (rank - 2) + axis - 1] += width
    return g.again(conv, x=pad["x"], pads=own)


RULES: Rules = {
    **dict.fromkeys(_ACTIVATIONS, (_activation,)),
    "add": [_constant_operand, _norm_parameter, _residual],
    "batch_norm": [_batch_norm],
    "conv": [_zero_border],
    "divide": [_constant_operand],
    "multiply": [_constant_operand, _norm_parameter],
    "subtract": [_constant_operand],
}
