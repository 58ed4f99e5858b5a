"""References for convolution.cc. Each adds up one matrix product for each tap of the window."""

from collections.abc import Iterable

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import oarlock as ol
from oarlock.builtin_ops.activation_ref import ACTIVATIONS, fused
from oarlock.builtin_ops.ref_types import Arguments, Array, Ints


def _grouped(x: Array, weight: Array, groups: int) -> Array:
    """x[..., groups * i] times weight[groups, i, o], group by group."""
    pixels = x.reshape(np.prod(x.shape[:-1], dtype=int), groups, weight.shape[1])
    y = np.swapaxes(np.swapaxes(pixels, 0, 1) @ weight, 0, 1)
    return y.reshape(*x.shape[:-1], groups * weight.shape[2])


def _every(
    starts: Iterable[int], counts: Iterable[int], strides: Iterable[int]
) -> tuple[slice, ...]:
    """The index of counts[i] pixels along each spatial axis."""
    spans = zip(starts, counts, strides, strict=True)
    return np.s_[:], *(np.s_[start : start + n * step : step] for start, n, step in spans)


def _split(total: Array, auto_pad: str) -> tuple[Array, Array]:
    begin = total // 2 if auto_pad == "same_upper" else total - total // 2
    return begin, total - begin


def _finished(
    y: Array,
    bias: Array | None,
    residual: Array | None,
    activation: str,
    alpha: float | None,
    beta: float | None,
) -> Array:
    y = y + (0 if bias is None else bias) + (0 if residual is None else residual)
    return fused(y, activation, alpha, beta)


def _correlate(
    x: Array, weight: Array, strides: Ints, pads: Ints, dilations: Ints, auto_pad: str, groups: int
) -> Array:
    *kernel, i, o = weight.shape
    size, rank = np.array(x.shape[1:-1]), len(kernel)
    steps, gaps = np.resize(strides, rank), np.resize(dilations, rank)
    extent = (np.array(kernel) - 1) * gaps + 1
    if auto_pad == "none":
        begin, end = np.resize(pads, (2, rank))
        out = (size + begin + end - extent) // steps + 1
        if (out < 1).any():
            raise ValueError("the window is larger than the padded input")
    else:
        out = -(-size // steps)
        begin, end = _split(np.maximum((out - 1) * steps + extent - size, 0), auto_pad)
    x = np.pad(x, [(0, 0), *zip(begin, end, strict=True), (0, 0)])
    y = np.zeros((len(x), *out, o), x.dtype)
    for tap in np.ndindex(*kernel):
        by_group = weight[tap].reshape(i, groups, o // groups).transpose(1, 0, 2)
        y += _grouped(x[_every(tap * gaps, out, steps)], by_group, groups)
    return y


def _scatter(
    x: Array,
    weight: Array,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    auto_pad: str,
    groups: int,
    output_padding: Ints,
    output_shape: Ints | None,
) -> Array:
    *kernel, o, c = weight.shape
    size, rank = np.array(x.shape[1:-1]), len(kernel)
    steps, gaps = np.resize(strides, rank), np.resize(dilations, rank)
    whole = (size - 1) * steps + (np.array(kernel) - 1) * gaps + 1 + output_padding
    if output_shape is None and auto_pad == "none":
        begin, end = np.resize(pads, (2, rank))
        out = whole - begin - end
        if (out < 0).any():
            raise ValueError("the pads are larger than the result")
    else:
        out = size * steps if output_shape is None else np.resize(output_shape, rank)
        begin, _ = _split(np.maximum(whole - out, 0), auto_pad)
    y = np.zeros((len(x), *np.maximum(whole, begin + out), groups * o), x.dtype)
    for tap in np.ndindex(*kernel):
        by_group = weight[tap].reshape(o, groups, c // groups).transpose(1, 2, 0)
        y[_every(tap * gaps, size, steps)] += _grouped(x, by_group, groups)
    return y[_every(begin, out, [1] * rank)]


# (groups, input channels of each, output channels of each): dense, deep, grouped and depthwise.
_CHANNELS = st.one_of(
    st.tuples(st.just(1), st.sampled_from([3, 1, 8, 17, 0]), st.integers(1, 70)),
    st.tuples(st.just(1), st.sampled_from([70, 200]), st.sampled_from([131, 300])),
    st.tuples(st.integers(2, 5), st.integers(1, 9), st.sampled_from([2, 1, 8, 19, 0])),
    st.tuples(st.sampled_from([3, 1, 8, 16, 21, 32, 75]), st.just(1), st.just(1)),
)


_Layer = tuple[Ints, Ints, tuple[int, int, int], Arguments]
"""Spatial dims, the window's dims, an item of `_CHANNELS`, and the window's attributes."""


@st.composite
def _any_layers(draw: st.DrawFn, transposed: bool) -> _Layer:
    rank = draw(st.sampled_from([2, 1, 3]))
    groups, i, o = draw(_CHANNELS)
    small = i * o > 5000

    def per_axis(values: st.SearchStrategy[int], counts: Ints = (rank, 1)) -> list[int]:
        return [draw(values) for _ in range(draw(st.sampled_from(counts)))]

    kernel = per_axis(st.integers(1, (9, 3 if small else 5, 2 if small else 3)[rank - 1]), [rank])
    longest = (40, 7, 3) if small else (300, 20, 8)
    size = per_axis(st.integers(1, longest[rank - 1]), [rank])
    auto_pad = draw(st.sampled_from(["none", "none", "none", "same_upper", "same_lower"]))
    geometry: Arguments = {
        "strides": per_axis(st.sampled_from([1, 2, 1, 3])),
        "pads": per_axis(st.integers(0, 3), [2 * rank, rank, 1]) if auto_pad == "none" else [0],
        "dilations": per_axis(st.sampled_from([1, 1, 2, 1, 3])),
        "auto_pad": auto_pad,
    }
    if transposed:
        geometry["output_padding"] = per_axis(st.sampled_from([0, 1, 0, 2]))
        geometry["output_shape"] = None
        if draw(st.integers(0, 4)) == 4:
            geometry.update(pads=[0], output_shape=per_axis(st.integers(1, 12)))
    return size, kernel, (groups, i, o), geometry


def _layers(
    sides: st.SearchStrategy[int],
    windows: list[tuple[int, int]],
    channels: st.SearchStrategy[tuple[int, int, int]],
    pads: st.SearchStrategy[list[int]],
    **more: object,
) -> st.SearchStrategy[_Layer]:
    """2-D layers whose windows are square, given as their side and their stride."""

    def layer(size: Ints, window: Ints, counts: tuple[int, int, int], pads: Ints) -> _Layer:
        geometry = {"strides": [window[1]], "pads": pads, "dilations": [1], "auto_pad": "none"}
        return size, [window[0]] * 2, counts, geometry | more

    return st.builds(layer, st.tuples(sides, sides), st.sampled_from(windows), channels, pads)


def _dense(*counts: int) -> st.SearchStrategy[tuple[int, int, int]]:
    return st.tuples(st.just(1), st.sampled_from(counts), st.sampled_from(counts))


# Layers that have kernels of their own, and that chance would seldom hit.
_PADS = st.just([1]) | st.lists(st.integers(0, 3), min_size=4, max_size=4)
_WINOGRAD = _layers(
    st.sampled_from([10, 11, 12, 13, 16, 23, 7]), [(3, 1)], _dense(16, 19, 24, 70), _PADS
)
_SLIDING = _layers(
    st.integers(5, 44),
    [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)],
    st.tuples(st.sampled_from([16, 21, 40]), st.just(1), st.just(1)),
    _PADS,
)
_DISJOINT = _layers(
    st.integers(1, 30),
    [(2, 2), (3, 3)],
    _dense(1, 5, 24, 37),
    st.just([0]),
    output_padding=[0],
    output_shape=None,
)
_AFFINE_MAPS: st.SearchStrategy[Arguments] = st.just({}) | st.fixed_dictionaries(
    {"scale": st.sampled_from([0.5, -3.0, 1.0, 0.0]), "shift": st.sampled_from([-0.25, 0.0, 2.0])}
)


@st.composite
def convolutions(draw: st.DrawFn, transposed: bool) -> Arguments:
    special = _DISJOINT if transposed else _WINOGRAD | _SLIDING
    size, kernel, (groups, i, o), geometry = draw(special | _any_layers(transposed))
    x = (draw(st.sampled_from([1, 2, 1, 3, 1, 0])), *size, groups * i)
    weight = (*kernel, o, groups * i) if transposed else (*kernel, i, groups * o)
    try:
        nothing = np.zeros((0, *size, 1)), np.zeros((*kernel, 1, 1))
        out = (_scatter if transposed else _correlate)(*nothing, groups=1, **geometry).shape[1:-1]
    except ValueError:
        assume(False)
    y = (x[0], *out, groups * o)
    assume(np.prod(y) < 300_000)
    return {
        "x": x,
        "weight": weight,
        "bias": draw(st.sampled_from([None, (groups * o,)])),
        "residual": draw(st.sampled_from([None, y])),
        "groups": groups,
        **geometry,
        **draw(ACTIVATIONS),
        **draw(_AFFINE_MAPS),
    }


@ol.reference(inputs=convolutions(transposed=False))
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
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
) -> Array:
    y = _correlate(x, weight, strides, pads, dilations, auto_pad, groups)
    return _finished(y, bias, residual, activation, alpha, beta) * scale + shift


@st.composite
def _pairs(draw: st.DrawFn) -> Arguments:
    c, o = draw(st.sampled_from([3, 1, 16, 40, 0])), draw(st.sampled_from([16, 21, 48, 75, 200]))
    kernel = draw(st.sampled_from([3, 5, 1, 9])), draw(st.sampled_from([3, 5]))
    size = [draw(st.integers(side, 20 if o > 50 else 60)) for side in kernel]
    first = draw(ACTIVATIONS) | draw(_AFFINE_MAPS)
    return {
        "x": (draw(st.sampled_from([1, 2, 1, 3, 1, 0])), *size, c),
        "first_weight": (1, 1, c, o),
        "weight": (*kernel, 1, o),
        "first_bias": draw(st.sampled_from([(o,), None])),
        "bias": draw(st.sampled_from([(o,), None])),
        "strides": draw(st.sampled_from([[1], [2], [2, 1], [3, 2], [7, 1]])),
        **draw(st.fixed_dictionaries({"pads": _PADS}) | st.just({"auto_pad": "same_upper"})),
        **{f"first_{name}": value for name, value in first.items()},
        **draw(ACTIVATIONS),
        **draw(_AFFINE_MAPS),
    }


@ol.reference(inputs=_pairs())
def pointwise_depthwise_conv(
    x: Array,
    first_weight: Array,
    weight: Array,
    first_bias: Array | None = None,
    bias: Array | None = None,
    strides: Ints = (1,),
    pads: Ints = (0,),
    auto_pad: str = "none",
    first_activation: str = "none",
    first_alpha: float | None = None,
    first_beta: float | None = None,
    first_scale: float = 1.0,
    first_shift: float = 0.0,
    activation: str = "none",
    alpha: float | None = None,
    beta: float | None = None,
    scale: float = 1.0,
    shift: float = 0.0,
) -> Array:
    y = _finished(
        x @ first_weight[0, 0], first_bias, None, first_activation, first_alpha, first_beta
    )
    y = _correlate(y * first_scale + first_shift, weight, strides, pads, [1], auto_pad, y.shape[-1])
    return _finished(y, bias, None, activation, alpha, beta) * scale + shift


@ol.reference(inputs=convolutions(transposed=True))
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    strides: Ints = (1,),
    pads: Ints = (0,),
    dilations: Ints = (1,),
    auto_pad: str = "none",
    groups: int = 1,
    output_padding: Ints = (0,),
    output_shape: Ints | None = None,
    activation: str = "none",
    alpha: float | None = None,
    beta: float | None = None,
    scale: float = 1.0,
    shift: float = 0.0,
) -> Array:
    y = _scatter(
        x, weight, strides, pads, dilations, auto_pad, groups, output_padding, output_shape
    )
    return _finished(y, bias, residual, activation, alpha, beta) * scale + shift
