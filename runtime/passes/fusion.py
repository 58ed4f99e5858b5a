"""Moves work into the convolution, product or normalisation next to it.

A product computes `activation(product + bias + residual)`, which a convolution may scale and shift.
Each rule fills one of those slots, and only while the slots after it are empty.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.builtin_ops import catalog
from oarlock.runtime.ir.graph import Array
from oarlock.runtime.ir.values import Operation, Value
from oarlock.runtime.passes.editing import Editor, Rules
from oarlock.runtime.passes.operands import (
    from_front,
    is_float,
    is_repeated,
    operand_pairs,
    per_axis,
    permutation,
    scalar,
)
from oarlock.runtime.passes.reshaping import product_of_rows

_PRODUCTS = ("conv", "conv_transpose", "matmul")

# (x + shift) * w keeps the digits of an x that is near -shift, and x * w + shift * w does not. No
# pass sees x, so a shift is scaled or added to only while it is small, as an image's mean is beside
# its deviation. These bound it, and the shift that it makes in the result.
_MOST_SHIFT, _MOST_RESULT_SHIFT = 16, 256


def _is_within(shift: Array | float, bound: float) -> bool:
    return bool((np.abs(shift) <= bound).all())


def _is_in_range(product: Array, *factors: Array) -> bool:
    """Whether a product has neither overflowed nor lost digits of its largest element."""
    largest, limits = max(product.max(initial=0), -product.min(initial=0)), np.finfo(product.dtype)
    if largest == 0:
        return not all(factor.any() for factor in factors)
    return bool(limits.tiny / limits.eps <= largest <= limits.max)


def _open_product(x: Value) -> Operation | None:
    """The product that writes `x`, if what reads `x` may still go before its activation."""
    product = x.only_from(*_PRODUCTS)
    if not product or not is_float(x) or product["activation"] != "none":
        return None
    is_open = product.arguments.get("scale", 1) == 1 and not product.arguments.get("shift")
    return product if is_open else None


def _per_channel(constant: Value, x: Value) -> Array | None:
    """A constant as a vector along the last axis of `x`, if broadcasting makes it that."""
    array, channels = constant.array, x.shape[-1] if x.shape else None
    if array is None or channels is None or array.dtype != x.dtype or array.ndim > (x.ndim or 0):
        return None
    if array.size not in (1, channels) or array.shape[-1:] not in ((), (array.size,)):
        return None
    return np.broadcast_to(array.reshape(-1), channels)


def _has_columns(product: Operation) -> bool:
    """A product with a vector drops the axis that a bias runs along."""
    return product.builtin != "matmul" or (product["b"].ndim or 0) >= 2


def _affine(g: Editor, x: Value, scale: Array | None, shift: Array | None) -> Any:
    """`x * scale + shift`, by a change to the weight and the bias that `x` comes from."""
    product = _open_product(x)
    if not product or product["residual"] or not _has_columns(product):
        return None
    changes, bias = {}, product["bias"] and product["bias"].array
    if product["bias"] and (bias is None or bias.shape != (x.shape or ())[-1:]):
        return None
    if scale is not None:
        param = "b" if product.builtin == "matmul" else "weight"
        weight, is_transposed = product[param].array, product.builtin == "conv_transpose"
        if weight is None or (is_transposed and product["groups"] != 1):
            return None
        has_output_rows = is_transposed or product.arguments.get("transpose_b")
        changes[param] = weight * (scale[:, None] if has_output_rows else scale)
        if not _is_in_range(changes[param], weight, scale):
            return None
        bias = None if bias is None else bias * scale
    if shift is not None:
        bias = shift.copy() if bias is None else bias + shift
    if bias is None:
        return g.again(product, **changes)
    is_as_given = scale is None and not product["bias"]
    is_safe = np.isfinite(bias).all() if is_as_given else _is_within(bias, _MOST_RESULT_SHIFT)
    return g.again(product, **changes, bias=bias) if is_safe else None


def _in_store(g: Editor, x: Value, scale: float, shift: float) -> Any:
    """`x * scale + shift`, as the last thing that the convolution does which `x` comes from."""
    conv = x.only_from("conv", "conv_transpose")
    if not conv or not is_float(x) or "scale" not in conv.arguments:
        return None
    if not _is_within(conv["shift"] * scale, _MOST_SHIFT):
        return None
    scale, shift = conv["scale"] * scale, conv["shift"] * scale + shift
    fits = _is_in_range(np.array(scale, x.dtype), np.array(scale))
    fits = fits and np.isfinite(np.array(shift, x.dtype))
    return g.again(conv, scale=scale, shift=shift) if fits else None


def _normalising(call: Operation) -> tuple[Value, Array, Array] | None:
    """The input, the scale and the shift of a batch norm along the last axis."""
    x = call["x"]
    parts = [_per_channel(call[param], x) for param in ("weight", "bias", "mean", "variance")]
    known = [part.astype(np.float64) for part in parts if part is not None]
    if len(known) < len(parts) or from_front([call["axis"]], x.ndim) != [x.ndim - 1]:
        return None
    weight, bias, mean, variance = known
    scale = weight / np.sqrt(variance + call["eps"])
    return x, scale.astype(x.dtype), (bias - mean * scale).astype(x.dtype)


def _batch_norm(g: Editor, call: Operation) -> Any:
    found = _normalising(call)
    return found and _affine(g, *found)


_SCALE_AND_SHIFT: dict[str | None, Callable[[Array], tuple[Array | None, Array | None]]] = {
    "add": lambda c: (None, c),
    "subtract": lambda c: (None, -c),
    "multiply": lambda c: (c, None),
    "divide": lambda c: (1 / c, None),
}


def _constant_operand(g: Editor, call: Operation) -> Any:
    split = _SCALE_AND_SHIFT[call.builtin]
    for x, other in operand_pairs(call):
        made = None
        if _open_product(x) and (vector := _per_channel(other, x)) is not None:
            made = _affine(g, x, *split(vector))
        if made is None and (number := scalar(other, x)) is not None:
            scale, shift = split(np.array(number))
            made = _in_store(g, x, 1.0 if scale is None else float(scale), float(shift or 0))
        if made:
            return made
    return None


def _gated_residual(g: Editor, call: Operation) -> Any:
    """`x + x * gate` is `x * (gate + 1)`, where squeeze-and-excite has a gate for each channel."""
    for x, gated in operand_pairs(call):
        product = gated.only_from("multiply")
        for same, gate in operand_pairs(product) if product and is_float(x) else ():
            if same is x and is_repeated(gate, gated):
                return g.multiply(x, _in_store(g, gate, 1, 1) or g.add(gate, np.ones((), x.dtype)))
    return None


def _residual(g: Editor, call: Operation) -> Any:
    for x, other in operand_pairs(call):
        product = _open_product(x)
        if product and not product["residual"] and x.sizes is not None and x.sizes == other.sizes:
            return g.again(product, residual=other)
    return None


def _norm_parameter(g: Editor, call: Operation) -> Any:
    """A weight or a bias, which needn't be a constant."""
    param = "weight" if call.builtin == "multiply" else "bias"
    for x, other in operand_pairs(call):
        norm = x.only_from("layer_norm", "rms_norm")
        if not norm or param not in norm.arguments or {param, "bias"} & norm.inputs.keys():
            continue
        if x.sizes and other.sizes == x.sizes[-1:]:
            return g.again(norm, **{param: other})
    return None


def _clip(call: Operation) -> dict[str, Any] | None:
    bounds = {"alpha": -math.inf, "beta": math.inf}
    for name, bound in (("alpha", call["min"]), ("beta", call["max"])):
        if bound and (bound.array is None or bound.ndim):
            return None
        bounds[name] = bound.array.item() if bound else bounds[name]
    return bounds if bounds["alpha"] <= bounds["beta"] else None


def _attributes(call: Operation) -> dict[str, Any]:
    return {name: value for name, value in call.arguments.items() if name != "x"}


_ACTIVATIONS: dict[str, Callable[[Operation], dict[str, Any] | None]] = {
    **dict.fromkeys(catalog.activations(), _attributes),
    "clip": _clip,
    "gelu": lambda call: {"activation": "gelu_tanh"} if call["approximate"] == "tanh" else {},
}


def _activation(g: Editor, call: Operation) -> Any:
    product = _open_product(call["x"])
    if not product or (attributes := _ACTIVATIONS[call.builtin or ""](call)) is None:
        return None
    return g.again(
        product, **{"activation": call.builtin, "alpha": None, "beta": None} | attributes
    )


def _zero_border(g: Editor, conv: Operation) -> Any:
    """A convolution pads with zeros by itself."""
    moved, rank = conv["x"].only_from("transpose"), conv["x"].ndim
    pad = (moved or conv)["x"].only_from("pad")
    perm = permutation(moved) if moved else range(rank or 0)
    if not pad or not rank or not perm or pad["mode"] != "constant" or conv["auto_pad"] != "none":
        return None
    if pad["value"] and (pad["value"].array is None or pad["value"].array.any()):
        return None
    if conv["weight"].array is not None and not np.isfinite(conv["weight"].array).all():
        return None  # A convolution skips its own padding, where 0 times such a weight is NaN.
    axes = from_front(pad["axes"].integers() if pad["axes"] else range(rank), rank)
    widths, own = pad["pads"].integers(), per_axis(conv["pads"], 2 * (rank - 2))
    if not axes or not widths or (len(widths), len(own)) != (2 * len(axes), 2 * (rank - 2)):
        return None
    for i, width in enumerate(widths):
        side, axis = i // len(axes), perm.index(axes[i % len(axes)])
        if width < 0 or (width and axis in (0, rank - 1)):
            return None
        if width:
            own[side * (rank - 2) + axis - 1] += width
    return g.again(conv, x=g.again(moved, x=pad["x"]) if moved else pad["x"], pads=own)


def _is_padded(conv: Operation) -> bool:
    return bool(conv["auto_pad"] != "none" or any(conv["pads"]))


def _weights(conv: Operation) -> tuple[Array, Array] | None:
    """The weight and the bias, if both are constants of the right shapes."""
    weight, bias, x = conv["weight"].array, conv["bias"], conv["x"]
    if weight is None or weight.ndim < 3 or not is_float(x) or weight.dtype != x.dtype:
        return None
    inputs, outputs, groups = weight.shape[-2], weight.shape[-1], conv["groups"]
    vector = bias.array if bias else np.zeros(outputs, weight.dtype)
    fits = groups > 0 and outputs % groups == 0 and (x.shape or ())[-1:] == (inputs * groups,)
    return (weight, vector) if fits and np.shape(vector) == (outputs,) else None


def _affine_map(x: Value) -> tuple[Value, Array | None, Array | None] | None:
    """What `x` is a scale and a shift of, by channel, if nothing else reads `x`."""
    if norm := x.only_from("batch_norm"):
        return _normalising(norm)
    call = x.only_from("add", "divide", "multiply", "subtract")
    for source, other in operand_pairs(call) if call else ():
        if call and (vector := _per_channel(other, source)) is not None:
            return source, *_SCALE_AND_SHIFT[call.builtin](vector)
    return None


def _shifted_bias(weight: Array, bias: Array, shift: Array) -> Array | None:
    """The bias that stands for a shift of each of the weight's inputs, if digits allow one."""
    terms = (weight * shift).reshape(math.prod(weight.shape[:-1]), bias.size)
    if not _is_within(np.linalg.norm(terms, axis=0), _MOST_RESULT_SHIFT):
        return None
    return np.asarray(bias + terms.sum(0, np.float64), bias.dtype)


def _affine_input(g: Editor, conv: Operation) -> Any:
    """A scale goes into the weight, and a small shift into the bias unless padding would get it.

    Only a scale says how widely the data spreads, so a shift without one is not known to be small.
    """
    x, groups = conv["x"], conv["groups"]
    if not _affine_map(x) or not (known := _weights(conv)):
        return None
    weight, bias = known

    def by_weight(vector: Array) -> Array:
        return np.repeat(vector.reshape(groups, -1).T, bias.size // groups, axis=1)

    # The convolution's input is `x * scale + shift`.
    scale = np.ones(weight.shape[-2] * groups)
    shift, changes = np.zeros_like(scale), {}
    while (found := _affine_map(x)) and (found[2] is None or not _is_padded(conv)):
        x, factor, term = found
        shift = shift if term is None else shift + term * scale
        scale = scale if factor is None else scale * factor
        scaled = weight * by_weight(scale.astype(weight.dtype))
        shifted = _shifted_bias(weight, bias, by_weight(shift)) if shift.any() else bias
        is_safe = _is_within(shift, _MOST_SHIFT) and _is_in_range(scaled, weight, scale)
        if shifted is None or not is_safe:
            break
        if (scale != 1).any() or not shift.any():
            changes = {"x": x, "weight": scaled, "bias": shifted}
    return g.again(conv, **changes) if changes else None


def _is_pointwise(conv: Operation) -> bool:
    has_one_tap = {*(conv["weight"].shape or ())[:-2]} == {1} == {*conv["strides"]}
    return has_one_tap and conv["groups"] == 1 and not _is_padded(conv)


def _two_projections(g: Editor, conv: Operation) -> Any:
    """Pointwise convolutions with nothing between them are one, unless that is more work."""
    first = _open_product(conv["x"])
    if not first or first.builtin != "conv" or first["residual"]:
        return None
    if not (_is_pointwise(first) and _is_pointwise(conv)):
        return None
    inner, outer = _weights(first), _weights(conv)
    if not inner or not outer or inner[0].shape[-2] * outer[1].size > inner[0].size + outer[0].size:
        return None
    weight, bias = inner[0] @ outer[0], _shifted_bias(*outer, inner[1][:, None])
    is_safe = _is_within(inner[1], _MOST_SHIFT) and _is_in_range(weight, inner[0], outer[0])
    if bias is None or not is_safe:
        return None
    return g.again(conv, x=first["x"], weight=weight, bias=bias)


RULES: Rules = {
    **dict.fromkeys(_ACTIVATIONS, (_activation,)),
    "add": [_constant_operand, _norm_parameter, _gated_residual, _residual],
    "batch_norm": [_batch_norm],
    "conv": [_zero_border, _affine_input, _two_projections],
    "divide": [_constant_operand],
    "multiply": [_constant_operand, _norm_parameter],
    "reshape": [product_of_rows],
    "subtract": [_constant_operand],
}
