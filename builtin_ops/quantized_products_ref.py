"""References for quantized_products.cc: the float ops on whole numbers, summed in float64."""

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from numpy.typing import DTypeLike

import oarlock as ol
from oarlock.builtin_ops.activation_ref import ACTIVATIONS, fused
from oarlock.builtin_ops.convolution_ref import conv, convolutions
from oarlock.builtin_ops.quantization_ref import GENERATORS, rounded, scaled_bytes
from oarlock.builtin_ops.ref_types import Arguments, Array, Ints, Shape


def _centred(q: Array, zero_point: Array | None) -> Array:
    return np.asarray(q.astype(np.float64) - (0 if zero_point is None else zero_point.ravel()))


def _added(
    y: Array,
    bias: Array | None,
    residual: Array | None,
    scale: Array | None,
    zero_point: Array | None,
) -> Array:
    if residual is not None:
        y = y + _centred(residual, zero_point) * (1 if scale is None else scale.item())
    return y if bias is None else y + bias


def _result(y: Array, scale: Array | None, zero_point: Array | None, to: DTypeLike) -> Array:
    if np.dtype(to) == np.uint8:
        zero = np.zeros((), np.uint8) if zero_point is None else zero_point.reshape(())
        return rounded(y / (1 if scale is None else scale.item()), zero)
    if scale is not None or zero_point is not None:
        raise ValueError("a float32 result has no scale and no zero point")
    return y


def _check_bits(weight: Array, bits: int) -> None:
    if bits == 7 and (np.abs(weight.astype(int)) > 64).any():
        raise ValueError("the weight has more than 7 bits")


@st.composite
def _weights(draw: st.DrawFn, name: str, shape: Shape) -> Arguments:
    """Bell-shaped, flat, or all at the ends of their range, with scales for results near 1."""
    rng, bits = draw(GENERATORS), draw(st.sampled_from([7, 8]))
    low, high = (-64, 64) if bits == 7 else (-128, 127)
    spread = draw(st.sampled_from([0.3, 0.6, 100]))
    each = st.sampled_from([shape[-1:], ()])
    size = 1 / (high * np.sqrt(np.prod(shape[:-1]) + 1))
    zero_point = np.asarray(rng.integers(-128, 128, draw(each)), np.int8)
    return {
        name: np.clip(rng.normal(0, spread * high, shape), low, high).astype(np.int8),
        f"{name}_scale": np.asarray(rng.uniform(0.5, 1.5, draw(each)) * size, np.float32),
        f"{name}_zero_point": draw(st.sampled_from([None, zero_point, zero_point // 16])),
        "weight_bits": bits,
    }


@st.composite
def _endings(draw: st.DrawFn, y: Shape) -> Arguments:
    rng = draw(GENERATORS)
    residuals: list[Arguments] = [{"residual": None}, scaled_bytes(rng, "residual", y)]
    residual = draw(st.sampled_from([*residuals, {"residual": rng.standard_normal(y, np.float32)}]))
    result = draw(st.sampled_from([{"to": "f32"}, {"to": "u8", **scaled_bytes(rng, "y")}]))
    return {"bias": draw(st.sampled_from([y[-1:], None])), **residual, **result}


# Thin sides, the edges of words, tiles and chunks, and sizes of several blocks.
_SIZES = st.one_of(st.integers(1, 9), st.integers(0, 70), st.sampled_from([16, 64, 131, 300]))


@st.composite
def _products(draw: st.DrawFn) -> Arguments:
    m, n, k = draw(_SIZES), draw(_SIZES), draw(_SIZES | st.sampled_from([530, 1100]))
    rows, rng = draw(st.sampled_from([(m,), (m,), (2, m), ()])), draw(GENERATORS)
    a = scaled_bytes(rng, "a", (*rows, k))
    if draw(st.booleans()):
        a["a_scale"] = rng.uniform(0.01, 0.03, (*rows, 1)).astype(np.float32)
    if draw(st.booleans()):
        a["a_zero_point"] = rng.integers(0, 256, (*rows, 1), np.uint8)
    return a | draw(_weights("b", (k, n))) | draw(_endings((*rows, n))) | draw(ACTIVATIONS)


@ol.reference(inputs=_products())
def quantized_matmul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    residual_scale: Array | None = None,
    residual_zero_point: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    activation: str = "none",
    alpha: float | None = None,
    beta: float | None = None,
    weight_bits: int = 8,
    to: DTypeLike = np.float32,
) -> Array:
    def by_row(values: Array) -> Array:
        return values.reshape(() if values.size == 1 else (*a.shape[:-1], 1))

    _check_bits(b, weight_bits)
    sums = (a.astype(np.float64) - by_row(a_zero_point)) @ _centred(b, b_zero_point)
    y = sums * by_row(a_scale) * b_scale.ravel()
    y = _added(y, bias, residual, residual_scale, residual_zero_point)
    return _result(fused(y, activation, alpha, beta), y_scale, y_zero_point, to)


@st.composite
def _layers(draw: st.DrawFn) -> Arguments:
    layer = draw(convolutions(transposed=False))
    x, weight = layer["x"], layer["weight"]
    assume(np.prod(x) < 100_000)
    window = {name: layer[name] for name in ("strides", "pads", "dilations", "auto_pad")}
    pixels = conv(np.zeros((0, *x[1:-1], 1)), np.zeros((*weight[:-2], 1, 1)), **window).shape[1:-1]
    operands = scaled_bytes(draw(GENERATORS), "x", x) | draw(_weights("weight", weight))
    return layer | operands | draw(_endings((x[0], *pixels, weight[-1])))


@ol.reference(inputs=_layers())
def quantized_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    weight: Array,
    weight_scale: Array,
    weight_zero_point: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    residual_scale: Array | None = None,
    residual_zero_point: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    strides: Ints = (1,),
    pads: Ints = (0,),
    dilations: Ints = (1,),
    auto_pad: str = "none",
    groups: int = 1,
    activation: str = "none",
    alpha: float | None = None,
    beta: float | None = None,
    scale: float = 1.0,
    shift: float = 0.0,
    weight_bits: int = 8,
    to: DTypeLike = np.float32,
) -> Array:
    _check_bits(weight, weight_bits)
    operands = _centred(x, x_zero_point), _centred(weight, weight_zero_point)
    sums = conv(*operands, None, None, strides, pads, dilations, auto_pad, groups)
    y = sums * x_scale.item() * weight_scale.ravel()
    y = _added(y, bias, residual, residual_scale, residual_zero_point)
    return _result(fused(y, activation, alpha, beta) * scale + shift, y_scale, y_zero_point, to)
