"""ONNX's products, windows and normalisations, as rules in the form that `rules.py` describes.

Oarlock's convolution and pooling are channels-last. Each stands between two transposes here, and
the passes cancel those that meet.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from oarlock.runtime.importers.onnx.model_proto import dtype_of
from oarlock.runtime.importers.onnx.rules import OnnxBuilder, Rule, check_axis, present, rank_of
from oarlock.runtime.ir.graph import ModelError
from oarlock.runtime.ir.values import Value

_AUTO_PADS = {
    "NOTSET": "none",
    "VALID": "none",
    "SAME_UPPER": "same_upper",
    "SAME_LOWER": "same_lower",
}
_LEADERS: dict[str | None, str] = {"not_larger": "min", "not_smaller": "max"}


def _gemm(
    g: OnnxBuilder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    transposes = {"transpose_a": transA or None, "transpose_b": transB or None}
    c = None if c is None or beta == 0 else c if beta == 1 else g.multiply(c, beta)
    columns = b.shape[0 if transB else -1] if b.shape else None
    if alpha == 1 and c and columns and c.length == columns:
        return g.matmul(a, b, c, **transposes)
    y = g.matmul(a, b, **transposes)
    y = y if alpha == 1 else g.multiply(y, alpha)
    return g.add(y, c) if c else y


def _window(
    *,
    auto_pad: str = "NOTSET",
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
) -> dict[str, Any]:
    auto_pad = auto_pad or "NOTSET"
    if auto_pad not in _AUTO_PADS:
        raise ModelError(f"auto_pad is {auto_pad!r}, expected one of {', '.join(_AUTO_PADS)}")
    return {
        "strides": strides or None,
        "pads": pads or None if auto_pad == "NOTSET" else None,
        "dilations": dilations or None,
        "auto_pad": _AUTO_PADS[auto_pad],
    }


def conv_arguments(
    *, kernel_shape: list[int] | None = None, group: int = 1, **window: Any
) -> dict[str, Any]:
    """The keywords for `convolve`, from the attributes that all convolutions have."""
    return {"kernel": kernel_shape, "groups": group, **_window(**window)}


def convolve(
    g: OnnxBuilder, op: Rule, x: Value, weight: Value, kernel: list[int] | None, **arguments: Any
) -> Value:
    """Both ops' weights are ONNX's with the two channel dims last, and swapped."""
    rank = len(kernel) + 2 if kernel else weight.ndim or rank_of(x)
    sizes = weight.shape[2:] if weight.shape else ()
    if kernel and any(size not in (None, k) for size, k in zip(sizes, kernel, strict=False)):
        raise ModelError(f"kernel_shape is {kernel}, but the weight has shape {weight.shape}")
    weight = g.permuted(weight, [*range(2, rank), 1, 0])
    return g.channels_first(op(g.channels_last(x, rank), weight, **arguments), rank)


def conv(g: OnnxBuilder, x: Value, weight: Value, bias: Value | None = None, **rest: Any) -> Value:
    return convolve(g, g.conv, x, weight, bias=bias, **conv_arguments(**rest))


def _conv_transpose(
    g: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **rest: Any,
) -> Any:
    arguments = conv_arguments(**rest)
    arguments.update(bias=bias, output_padding=output_padding or None)
    if output_shape:
        # Some exporters put the batch and the channels in front.
        is_whole = len(output_shape) == weight.ndim
        arguments.update(pads=None, output_shape=output_shape[2 * is_whole :])
    elif arguments["auto_pad"] != "none":
        sizes = arguments.pop("kernel") or [*(weight.shape or [None] * rank_of(x))[2:]]
        return _conv_transpose_same(g, x, weight, sizes, **arguments)
    return convolve(g, g.conv_transpose, x, weight, **arguments)


def _conv_transpose_same(
    g: OnnxBuilder, x: Value, weight: Value, kernel: list[Any], auto_pad: str, **arguments: Any
) -> Any:
    """Cuts the result to its size times the stride. ONNX Runtime extends none that is shorter."""
    strides, gaps = (np.array(arguments[name] or 1) for name in ("strides", "dilations"))
    extra, odd = 1 - gaps - strides + (arguments["output_padding"] or 0), auto_pad == "same_lower"
    if None not in kernel:
        total = np.maximum(gaps * kernel + extra, 0)
        arguments["pads"] = [*(total + odd) // 2, *(total + (not odd)) // 2]
        return convolve(g, g.conv_transpose, x, weight, kernel, **arguments)
    y = convolve(g, g.conv_transpose, x, weight, None, **arguments)
    total = g.maximum(g.add(g.multiply(g.shape(weight, 2), gaps), np.asarray(extra)), 0)
    starts, cut = (g.divide(g.add(total, int(more)), 2) for more in (odd, not odd))
    return g.slice(y, starts, g.subtract(g.shape(y, 2), cut), [*range(2, 2 + len(kernel))])


def _pool_arguments(*, kernel_shape: list[int], ceil_mode: int = 0, **rest: Any) -> dict[str, Any]:
    """With a stride beyond the kernel, ONNX Runtime's `SAME` pads go below zero.

    With dilations its output has another size than the standard, its tests and OpenVINO give.
    """
    window = _window(**rest)
    window.update(kernel=kernel_shape, ceil_mode=ceil_mode)
    skips = any(s > k for s, k in zip(window["strides"] or (), kernel_shape, strict=False))
    is_own = window["auto_pad"] != "none" and skips and max(window["dilations"] or [1]) == 1
    return window | {"convention": "onnxruntime" if is_own else None}


def _average_pool(g: OnnxBuilder, x: Value, *, count_include_pad: int = 0, **rest: Any) -> Value:
    arguments = _pool_arguments(**rest)
    rank = len(arguments["kernel"]) + 2
    y = g.average_pool(g.channels_last(x, rank), count_include_pad=count_include_pad, **arguments)
    return g.channels_first(y, rank)


def _max_pool(g: OnnxBuilder, x: Value, *, storage_order: int = 0, **rest: Any) -> list[Value]:
    arguments = _pool_arguments(**rest)
    rank = len(arguments["kernel"]) + 2
    x = g.channels_last(x, rank)
    results = [g.max_pool(x, **arguments)]
    if g.output_count > 1:
        results += [g.argmax_pool(x, channels_first=True, column_major=storage_order, **arguments)]
    return [g.channels_first(result, rank) for result in results]


def _global_pool(pool: str, reduction: str, g: OnnxBuilder, x: Value) -> Any:
    if x.ndim in (3, 4, 5):
        return g.channels_first(getattr(g, pool)(g.channels_last(x, x.ndim)), x.ndim)
    ones = g.full(g.shape(g.shape(x, 2)), np.array(1, np.int64))
    pooled = getattr(g, reduction)(g.flatten(x, 2), [2])
    return g.reshape(pooled, g.concat([g.shape(pooled), ones]))


def _resize(
    g: OnnxBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    **attributes: Any,
) -> Any:
    if g.opset < 11:
        roi, scales = None, roi
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "by_scale"}
    sizes = present(sizes)
    scales = None if sizes else present(scales)
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    roi = roi if crops else None
    if roi := present(roi):
        roi = _changed_regions(g, x, g.converted(roi, np.float32), scales, sizes, attributes)
    if is_integer := x.dtype is not None and x.dtype.kind in "iu":
        attributes["extrapolation_value"] = np.trunc(attributes.get("extrapolation_value", 0.0))
    if not is_integer or attributes.get("mode", "nearest") == "nearest":
        return g.resize(x, sizes, scales, roi=roi, **attributes)
    # ONNX Runtime truncates, unless it antialiases. What is next to a whole number counts as it.
    y = g.resize(g.cast(x, "float64"), sizes, scales, roi=roi, **attributes)
    parts = 1 if attributes.get("antialias") else 256
    return g.cast(g.divide(g.floor(g.add(g.multiply(y, parts), 0.5)), parts), x.dtype)


def _changed_regions(
    g: OnnxBuilder, x: Value, roi: Value, scales: Any, sizes: Any, attributes: dict[str, Any]
) -> Any:
    """ONNX Runtime crops no axis whose scale is 1."""
    if sizes:
        dims = (
            g.gather(g.shape(x), np.array(axes)) if (axes := attributes.get("axes")) else g.shape(x)
        )
        scales = g.divide(g.cast(sizes, "float32"), g.cast(dims, "float32"))
        if leader := _LEADERS.get(attributes.get("keep_aspect_ratio_policy")):
            scales = getattr(g, leader)(scales)
    whole = np.array([[0], [1]], np.float32)
    return g.reshape(g.where(g.equal(scales, 1), whole, g.reshape(roi, [2, -1])), [-1])


def _on_rows(g: OnnxBuilder, op: Rule, x: Value, axis: int, **arguments: Any) -> Any:
    """Applies an op of the last axis to all the dims from `axis` on, as if they were one."""
    check_axis(x, axis)
    if _is_last(x, axis):
        return op(x, **arguments)
    return g.reshape(op(g.flatten(x, axis), **arguments), g.shape(x))


def _is_last(x: Value, axis: int) -> bool:
    return axis + 1 in (0, x.ndim)


def _softmax(op: str, g: OnnxBuilder, x: Value, *, axis: int | None = None) -> Any:
    if g.opset >= 13:
        return getattr(g, op)(x, axis)
    return _on_rows(g, getattr(g, op), x, 1 if axis is None else axis)


def _normalized(
    g: OnnxBuilder,
    op: Rule,
    x: Value,
    axis: int,
    eps: float,
    weight: Value,
    bias: Value | None = None,
) -> Any:
    """ONNX's weight and bias broadcast; the op's have one element for each of a row's."""
    affine = [weight, bias] if bias else [weight]
    if _is_last(x, axis) and all(part.length not in (None, 1) for part in affine):
        return op(x, *affine, eps=eps)
    y = g.multiply(_on_rows(g, op, x, axis, eps=eps), weight)
    return g.add(y, bias) if bias else y


def _moments(g: OnnxBuilder, x: Value, axes: list[int]) -> tuple[Value, Value]:
    mean = g.mean(x, axes, keepdims=True)
    centered = g.subtract(x, mean)
    return mean, g.mean(g.multiply(centered, centered), axes, keepdims=True)


def _layer_normalization(
    g: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    y = _normalized(g, g.layer_norm, x, axis, epsilon, scale, bias)
    if g.output_count == 1:
        return y
    mean, variance = _moments(g, x, list(range(axis if axis < 0 else axis - rank_of(x), 0)))
    inverse = g.reciprocal(g.sqrt(g.add(variance, epsilon)))
    return y, *(g.converted(moment, dtype_of(stash_type)) for moment in (mean, inverse))


def _rms_normalization(
    g: OnnxBuilder,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    return _normalized(g, g.rms_norm, x, axis, epsilon, scale)


def _instance_normalization(
    g: OnnxBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Any:
    rows = g.layer_norm(g.flatten(x, 2), eps=epsilon)
    y = g.add(g.multiply(rows, g.expand_dims(scale, [1])), g.expand_dims(bias, [1]))
    return g.reshape(y, g.shape(x))


def _batch_normalization(
    g: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    if not spatial:
        raise ModelError("spatial=0 is not supported; export with opset 11 or later")
    given = [g.converted(part, x.dtype or part.dtype) for part in (scale, bias, mean, variance)]
    if not training_mode:
        return g.batch_norm(x, *given, epsilon, axis=1)
    current = [g.flatten(moment) for moment in _moments(g, x, [0, *range(2, rank_of(x))])]
    running = [
        g.add(g.multiply(old, momentum), g.multiply(g.converted(new, old.dtype), 1 - momentum))
        for old, new in zip((mean, variance), current, strict=True)
    ]
    return g.batch_norm(x, *given[:2], *current, epsilon, axis=1), *running


RULES: dict[str, Rule] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_normalization,
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "GlobalAveragePool": partial(_global_pool, "adaptive_average_pool", "mean"),
    "GlobalMaxPool": partial(_global_pool, "adaptive_max_pool", "max"),
    "InstanceNormalization": _instance_normalization,
    "LayerNormalization": _layer_normalization,
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "MatMul": lambda g, a, b: g.matmul(a, b),
    "MaxPool": _max_pool,
    "RMSNormalization": _rms_normalization,
    "Resize": _resize,
    "Softmax": partial(_softmax, "softmax"),
}
