"""References for the normalisations."""

import numpy as np
from hypothesis import strategies as st

import oarlock as ol
from oarlock.builtin_ops.ref_types import Arguments, Array


def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-6) -> Array:
    y = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)
    return np.asarray(y if weight is None else y * weight)


def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    y = rms_norm(x - np.mean(x, axis=-1, keepdims=True), weight, eps)
    return y if bias is None else y + bias


@st.composite
def _channels(draw: st.DrawFn) -> Arguments:
    sizes = st.sampled_from([3, 1, 2, 5, 8, 17, 33, 70, 0])
    shape = tuple(draw(st.lists(sizes, min_size=1, max_size=4)))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    per_channel = dict.fromkeys(["weight", "bias", "mean", "variance"], (shape[axis],))
    return {"x": shape, **per_channel, "eps": draw(st.sampled_from([1e-5, 0.1])), "axis": axis}


@ol.reference(inputs=_channels(), variance=st.floats(0, 100))
def batch_norm(
    x: Array,
    weight: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    eps: float = 1e-5,
    axis: int = -1,
) -> Array:
    y = (np.moveaxis(x, axis, -1) - mean) / np.sqrt(variance + eps) * weight + bias
    return np.asarray(np.moveaxis(y, -1, axis))
