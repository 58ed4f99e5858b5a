"""Paddle's products, windows and normalisations, as rules in the form of `rules.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from oarlock.runtime.importers.paddle.rules import Ints, Rule, known, one_of, operand, vector
from oarlock.runtime.ir.builder import Builder
from oarlock.runtime.ir.graph import ModelError
from oarlock.runtime.ir.values import Dims, Value

_CHANNELS_FIRST = {"NCHW": True, "AnyLayout": True, "NHWC": False}
_LOWEST_MAXIMUM = float(np.finfo(np.float32).min)  # What Paddle starts each window from.
_LOWEST_LOGIT = -64.0  # Below the greatest. Paddle's log_softmax raises lower ones to it.


def _on_channels_last(g: Builder, x: Value, layout: str, op: Callable[[Value], Value]) -> Value:
    if one_of(_CHANNELS_FIRST, layout, "the data format"):
        return g.channels_first(op(g.channels_last(x, 4)), 4)
    return op(x)


def _padding(paddings: list[int], algorithm: str) -> dict[str, Any]:
    """Paddle lists one width for each axis, or each axis's two together."""
    pads = paddings * 2 if len(paddings) == 2 else paddings[::2] + paddings[1::2]
    choices: dict[str, dict[str, Any]] = {
        "EXPLICIT": {"pads": pads},
        "SAME": {"auto_pad": "same_upper"},
        "VALID": {},
    }
    return one_of(choices, algorithm, "padding_algorithm")


def _convolution(
    op: str,
    g: Builder,
    x: Value,
    weight: Value,
    output_size: Ints = None,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    groups: int = 1,
    output_padding: list[int] | None = None,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Value:
    arguments = {"strides": strides, "groups": groups, **_padding(paddings, padding_algorithm)}
    # Paddle's SAME drops the dilation.
    arguments["dilations"] = None if padding_algorithm == "SAME" else dilations
    arguments |= {"output_padding": output_padding} if output_padding else {}
    if op == "conv" and padding_algorithm != "SAME" and x.shape and weight.shape:
        sides = x.shape[2:] if _CHANNELS_FIRST.get(data_format) else x.shape[1:3]
        pads = arguments.get("pads", [0] * 4)
        arguments["pads"] = _with_overhang(pads, sides, weight.shape[2:], strides, dilations)
    weight, convolve = g.permuted(weight, [2, 3, 1, 0]), getattr(g, op)
    sizes = vector(g, output_size)
    if op == "conv_transpose" and (padding_algorithm == "SAME" or sizes.length != 0):
        convolve = partial(_cropped_transpose, g, sizes)
    return _on_channels_last(g, x, data_format, lambda x: convolve(x, weight, **arguments))


def _with_overhang(
    pads: list[int], sides: Dims, kernel: Dims, strides: list[int], dilations: list[int]
) -> list[int]:
    """A window that exceeds the padded input by less than a stride reads zeros in Paddle."""
    pads = [*pads]
    for i, (side, taps) in enumerate(zip(sides, kernel, strict=True)):
        if side and taps:
            overhang = (taps - 1) * dilations[i] + 1 - (pads[i] + side + pads[2 + i])
            pads[2 + i] += overhang if 0 < overhang < strides[i] else 0
    return pads


def _cropped_transpose(
    g: Builder,
    sizes: Value,
    x: Value,
    weight: Value,
    *,
    strides: list[int],
    pads: Sequence[int] = (0,) * 4,
    auto_pad: str = "",
    **arguments: Any,
) -> Any:
    """A transposed convolution whose borders depend on sizes: all of it, and then a slice."""
    before, after = np.array(pads[:2]), np.array(pads[2:])
    if auto_pad:  # The pads that a convolution of x would have: kernel - 1 - (size - 1) % stride.
        last, steps = g.subtract(g.shape(x, 1, 3), 1), np.array(strides)
        reach = g.add(g.multiply(g.divide(last, steps), steps), g.shape(weight, 0, 2))
        total = g.maximum(g.subtract(reach, g.shape(x, 1, 3)), 0)
        before = g.divide(total, 2)
        after = g.subtract(total, before)
    if sizes.length != 0:
        arguments["output_padding"] = [stride - 1 for stride in strides]
    whole = g.conv_transpose(x, weight, strides=strides, **arguments)
    ends = g.add(sizes, before) if sizes.length != 0 else g.subtract(g.shape(whole, 1, 3), after)
    return g.slice(whole, before, ends, [1, 2])


def _pool(
    g: Builder,
    x: Value,
    kernel_size: Ints,
    *,
    strides: list[int],
    paddings: list[int],
    pooling_type: str = "max",
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Value:
    op = one_of({"avg": "average_pool", "max": "max_pool"}, pooling_type, "pooling_type")
    if global_pooling and adaptive:  # Paddle makes the kernel, here the output's size, all of x.
        return x
    kernel = [1, 1] if global_pooling else known(g, kernel_size, "kernel_size")
    arguments = {
        "strides": strides,
        "ceil_mode": ceil_mode,
        "convention": "paddle",
        **_padding(paddings, padding_algorithm),
    }
    arguments |= {"count_include_pad": not exclusive} if pooling_type == "avg" else {}
    if global_pooling or adaptive:
        op, arguments = f"adaptive_{op}", {}
    y = _on_channels_last(g, x, data_format, lambda x: getattr(g, op)(x, kernel, **arguments))
    if op == "max_pool" and _may_miss_the_input(kernel, **arguments):
        y = g.clip(y, _LOWEST_MAXIMUM)
    return y


def _may_miss_the_input(
    kernel: list[int],
    strides: list[int],
    ceil_mode: bool,
    pads: Sequence[int] = (0,) * 4,
    auto_pad: str = "",
    **_: Any,
) -> bool:
    """Whether a window can hold nothing but padding, for some size of the input."""
    pads = [size // 2 for size in kernel] * 2 if auto_pad else pads
    return any(
        max(before, after + ceil_mode * (stride - 1)) >= size
        for size, stride, before, after in zip(kernel, strides, pads[:2], pads[2:], strict=True)
    )


def _interpolation(
    mode: str,
    g: Builder,
    x: Value,
    out_size: Ints = None,
    size_tensor: Ints = None,
    scale_tensor: Value | None = None,
    *,
    out_h: int = -1,
    out_w: int = -1,
    scale: list[float] | None = None,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Any:
    if scale_tensor:
        scale = g.contents(scale_tensor, "the scale").ravel().tolist()
    factors = [scale[0], scale[-1]] if scale and scale[0] > 0 else None
    sizes = size_tensor or out_size or (None if factors else [out_h, out_w])
    is_centered = mode == "linear" and align_mode == 0
    coordinates = "pytorch_half_pixel" if is_centered else "asymmetric"
    return g.resize(
        x,
        sizes and vector(g, sizes),
        None,
        [2, 3] if one_of(_CHANNELS_FIRST, data_format, "the data format") else [1, 2],
        mode,
        "align_corners" if align_corners else coordinates,
        "round_prefer_ceil" if align_corners else "floor",
        multiply_by_step=True,
        scale_factors=None if sizes else factors,
    )


def _pad3d(
    g: Builder, x: Value, paddings: Ints, *, mode: str, pad_value: float, data_format: str
) -> Any:
    """The widths are in pairs, from the last spatial axis to the first."""
    modes = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    axes = one_of({"NCDHW": [4, 3, 2], "NDHWC": [3, 2, 1]}, data_format, "the data format")
    pads = g.gather(vector(g, paddings), np.array([0, 2, 4, 1, 3, 5]))
    return g.pad(x, pads, one_of(modes, mode, "mode"), operand(g, pad_value, x), axes)


def _batch_norm(
    g: Builder,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    is_test: bool = True,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    data_format: str = "NCHW",
) -> Any:
    if not use_global_stats and (trainable_statistics or not is_test):
        raise ModelError("it uses each batch's own statistics; export the model after eval()")
    weight = scale or g.full(g.shape(mean), np.ones((), mean.dtype))
    bias = bias or g.full(g.shape(mean), np.zeros((), mean.dtype))
    axis = 1 if one_of(_CHANNELS_FIRST, data_format, "the data format") else -1
    return g.batch_norm(x, weight, bias, mean, variance, epsilon, axis)


def _layer_norm(
    g: Builder,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Any:
    if begin_norm_axis + 1 == x.ndim:
        return g.layer_norm(x, scale, bias, epsilon)
    return g.reshape(g.layer_norm(g.flatten(x, begin_norm_axis), scale, bias, epsilon), g.shape(x))


def _matmul(
    g: Builder,
    x: Value,
    y: Value,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
) -> Any:
    transposes = {
        "transpose_a": transpose_x and x.ndim != 1,
        "transpose_b": transpose_y and y.ndim != 1,
    }
    product = g.matmul(x, y, **transposes)
    return product if alpha == 1 else g.multiply(product, alpha)


def _prelu(g: Builder, x: Value, alpha: Value, *, mode: str, data_format: str = "NCHW") -> Any:
    if mode == "channel" and one_of(_CHANNELS_FIRST, data_format, "the data format"):
        alpha = g.reshape(alpha, [-1] + [1] * (len(x.shape or ()) - 2))
    return g.where(g.greater(x, 0), x, g.multiply(x, alpha))


def _softmax(g: Builder, x: Value, *, axis: int = -1) -> Any:
    return g.softmax(x, axis) if x.ndim != 0 else g.reshape(g.softmax(g.reshape(x, [1])), [])


def _log_softmax(g: Builder, x: Value, *, axis: int = -1) -> Any:
    if x.ndim == 0:
        return g.subtract(x, x)
    return g.log_softmax(g.clip(g.subtract(x, g.max(x, [axis], True)), _LOWEST_LOGIT), axis)


def _embedding(g: Builder, ids: Value, table: Value, *, padding_idx: int = -1) -> Any:
    rows = g.gather(table, ids)
    if padding_idx == -1:
        return rows
    return g.where(g.expand_dims(g.equal(ids, padding_idx), [-1]), 0, rows)


RULES: dict[str, Rule] = {
    "batch_norm": _batch_norm,
    "bilinear_interp": partial(_interpolation, "linear"),
    "conv2d": partial(_convolution, "conv"),
    "conv2d_transpose": partial(_convolution, "conv_transpose"),
    "depthwise_conv2d": partial(_convolution, "conv"),
    "depthwise_conv2d_transpose": partial(_convolution, "conv_transpose"),
    "embedding": _embedding,
    "layer_norm": _layer_norm,
    "log_softmax": _log_softmax,
    "matmul": _matmul,
    "max_pool2d_with_index": _pool,
    "nearest_interp": partial(_interpolation, "nearest"),
    "pad3d": _pad3d,
    "pool2d": _pool,
    "prelu": _prelu,
    "softmax": _softmax,
}
