"""References for quantization.cc. ONNX defines the roundings, so the arithmetic is float32's."""

import numpy as np
from hypothesis import strategies as st

import oarlock as ol
from oarlock.builtin_ops.activation_ref import ACTIVATIONS, fused
from oarlock.builtin_ops.ref_types import Arguments, Array, Shape

GENERATORS = st.integers(0, 2**16).map(np.random.default_rng)
_SHAPES = st.lists(st.integers(1, 7) | st.integers(0, 40), max_size=3).map(tuple) | st.sampled_from(
    [(2, 131), (70_001,), (301, 129), (3, 20_000)]
)


def _spread(values: Array, shape: Shape, axis: int, block_size: int) -> Array:
    """Scales or zero points, in a shape that broadcasts to `shape`."""
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return np.take(values, np.arange(shape[axis]) // block_size, axis)
    return np.moveaxis(values.reshape(-1, *[1] * (len(shape) - 1)), 0, axis)


def rounded(steps: Array, zero_point: Array) -> Array:
    """The nearest integers plus the zero point, saturated to its dtype."""
    limits = np.iinfo(np.uint8 if zero_point.dtype == np.uint8 else np.int8)
    whole = np.fmin(np.fmax(np.rint(steps) + zero_point, limits.min), limits.max)
    return np.asarray(whole.astype(zero_point.dtype))


@st.composite
def _conversions(draw: st.DrawFn, optional: bool) -> Arguments:
    shape, rng = draw(_SHAPES), draw(GENERATORS)
    axis = draw(st.integers(-len(shape), max(len(shape) - 1, 0)))
    block_size = draw(st.sampled_from([0, 0, 1, 3, 32]))
    scales = draw(st.sampled_from([(), (1,)]))
    has_several = draw(st.booleans())
    if shape and has_several:
        scales = (shape[axis],)
        if block_size:
            blocks = list(shape)
            blocks[axis] = -(-shape[axis] // block_size)
            scales = tuple(blocks)
    steps = draw(st.sampled_from([[0.013, 0.1, 0.07], [0.5, 2**-6, 1], [3e-4, -0.02, 70]]))
    return {
        "x": shape,
        "scale": np.asarray(rng.choice(steps, scales), np.float32),
        "zero_point": draw(st.sampled_from([scales, (), *[None] * optional])),
        "axis": axis,
        "block_size": block_size,
    }


@ol.reference(inputs=_conversions(optional=False))
def quantize(
    x: Array, scale: Array, zero_point: Array, axis: int = -1, block_size: int = 0
) -> Array:
    steps = x.astype(np.float32) / _spread(scale, x.shape, axis, block_size).astype(np.float32)
    return rounded(steps, _spread(zero_point, x.shape, axis, block_size))


@ol.reference(inputs=_conversions(optional=True))
def dequantize(
    x: Array, scale: Array, zero_point: Array | None = None, axis: int = -1, block_size: int = 0
) -> Array:
    zero = 0 if zero_point is None else _spread(zero_point, x.shape, axis, block_size)
    return np.asarray((x.astype(np.float64) - zero) * _spread(scale, x.shape, axis, block_size))


@ol.reference(inputs=st.fixed_dictionaries({"x": _SHAPES, "per_row": st.booleans()}))
def dynamic_quantize(x: Array, per_row: bool = False) -> tuple[Array, Array, Array]:
    x, axis = x.astype(np.float32), -1 if per_row else None
    low, high = (end(x, axis, keepdims=per_row, initial=0) for end in (np.min, np.max))
    scale = (high - low) / np.float32(255)
    scale = np.where(scale == 0, np.float32(1), scale)
    zero_point = rounded(-low / scale, np.zeros((), np.uint8))
    return rounded(x / scale, zero_point), scale, zero_point


def scaled_bytes(rng: np.random.Generator, name: str, shape: Shape | None = None) -> Arguments:
    """A scale and a zero point for the tensor of this name, and with a shape its bytes too."""
    return {
        **({} if shape is None else {name: rng.integers(0, 256, shape, np.uint8)}),
        f"{name}_scale": np.asarray(rng.uniform(0.01, 0.03), np.float32),
        f"{name}_zero_point": np.asarray(rng.choice([0, 255, 128, 77, 131]), np.uint8),
    }


@st.composite
def _sums(draw: st.DrawFn) -> Arguments:
    shape, rng = draw(_SHAPES), draw(GENERATORS)
    operands = scaled_bytes(rng, "a", shape) | scaled_bytes(rng, "b", shape)
    return operands | scaled_bytes(rng, "y") | draw(ACTIVATIONS)


@ol.reference(inputs=_sums())
def quantized_add(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    activation: str = "none",
    alpha: float | None = None,
    beta: float | None = None,
) -> Array:
    y = dequantize(a, a_scale, a_zero_point) + dequantize(b, b_scale, b_zero_point)
    return quantize(np.asarray(fused(y, activation, alpha, beta)), y_scale, y_zero_point)
