"""ONNX's operators on 8-bit integers, as rules in the form that `rules.py` describes.

Each is spelled out as its definition, and the passes make integer layers of those.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from oarlock.runtime.importers.onnx import layers
from oarlock.runtime.importers.onnx.model_proto import dtype_of
from oarlock.runtime.importers.onnx.rules import OnnxBuilder, Rule
from oarlock.runtime.ir.graph import ModelError
from oarlock.runtime.ir.values import Value, is_half

_BYTES = ("uint8", "int8")


def _require(dtype: np.dtype[Any] | None, allowed: tuple[str, ...] = _BYTES) -> None:
    if dtype is not None and dtype.name not in allowed:
        raise ModelError(f"the dtype {dtype} is not supported, expected {' or '.join(allowed)}")


def _is_one(x: Value) -> bool:
    return x.shape in ((), (1,))


def _quantize(
    g: OnnxBuilder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Any:
    """`saturate` is about 8-bit floats alone. Before opset 23, the division is in float32."""
    dtype = dtype_of(output_dtype) if output_dtype else np.dtype(np.uint8)
    zero_point = zero_point or g.constant(0, dtype)
    _require(zero_point.dtype)
    along = () if _is_one(scale) else (axis, block_size)
    division = dtype_of(precision) if precision else scale.dtype if g.opset >= 23 else None
    if is_half(division):
        ones = g.full(g.shape(x), np.ones((), np.int8))
        steps = g.dequantize(ones, g.widened(scale), None, *along)  # Each element's scale.
        x = g.rounded(g.divide(g.rounded(x, division), g.rounded(steps, division)), division)
        scale = g.full(g.shape(scale), np.ones((), np.float32))
    return g.quantize(*(g.converted(part, np.float32) for part in (x, scale)), zero_point, *along)


def _dequantize(
    g: OnnxBuilder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    _require(x.dtype, (*_BYTES, "int32"))
    along = () if _is_one(scale) else (axis, block_size)
    y = g.dequantize(x, g.converted(scale, np.float32), zero_point, *along)
    return g.converted(y, dtype_of(output_dtype) if output_dtype else scale.dtype or np.float32)


def _centered(g: OnnxBuilder, x: Value, zero_point: Value | None, dtype: str) -> Any:
    _require(x.dtype)
    wide = g.cast(x, dtype)
    return g.subtract(wide, g.cast(zero_point, dtype)) if zero_point else wide


def _matmul_integer(
    g: OnnxBuilder, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Any:
    if a_zero and a_zero.ndim == 1 and not _is_one(a_zero):
        a_zero = g.expand_dims(a_zero, [1])
    return g.matmul(_centered(g, a, a_zero, "int32"), _centered(g, b, b_zero, "int32"))


def _conv_integer(
    g: OnnxBuilder,
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    **attributes: Any,
) -> Any:
    def convolve(x: Value, weight: Value, **arguments: Any) -> Any:
        """`conv` takes no integers, but float64 holds every sum exactly."""
        operands = _centered(g, x, x_zero, "float64"), _centered(g, weight, weight_zero, "float64")
        return g.cast(g.conv(*operands, **arguments), "int32")

    return layers.convolve(g, convolve, x, weight, **layers.conv_arguments(**attributes))


def _real(g: OnnxBuilder, x: Value, scale: Value, zero_point: Value, axis: int) -> Any:
    """Of an operand whose scale is one value, a vector along `axis`, or broadcasts to it."""
    _require(x.dtype)
    scale = g.converted(scale, np.float32)
    if (scale.ndim or 0) > 1:
        return g.multiply(_centered(g, x, zero_point, "float32"), scale)
    return _dequantize(g, x, scale, zero_point, axis=axis)


def _qlinear_matmul(
    g: OnnxBuilder,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Any:
    y = g.matmul(_real(g, a, a_scale, a_zero, -2), _real(g, b, b_scale, b_zero, -1))
    return _quantize(g, y, g.converted(y_scale, np.float32), y_zero, axis=-2)


def _qlinear_conv(
    g: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Any:
    operands = _real(g, x, x_scale, x_zero, 1), _real(g, weight, weight_scale, weight_zero, 0)
    bias = bias and g.dequantize(bias, g.multiply(x_scale, weight_scale))
    return _quantize(g, layers.conv(g, *operands, bias, **attributes), y_scale, y_zero)


RULES: dict[str, Rule] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda g, x: g.dynamic_quantize(x),
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
}
