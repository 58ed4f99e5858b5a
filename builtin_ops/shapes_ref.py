"""References for shapes.cc."""

import math
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import oarlock as ol
from oarlock.builtin_ops.ref_types import Arguments, Array, Ints

_shapes = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
_axis_slices = st.fixed_dictionaries(
    {"x": _shapes, "start": st.integers(-6, 6), "stop": st.none() | st.integers(-6, 6)}
)


def _ints(values: Ints) -> Array:
    return np.array(values, np.int64)


@st.composite
def _reshapes(draw: st.DrawFn) -> Arguments:
    x = draw(_shapes)
    cut = draw(st.integers(0, len(x)))
    shape = list(draw(st.permutations([*x[:cut], math.prod(x[cut:])])))
    allowzero = 0 in shape or draw(st.booleans())
    if not allowzero:
        shape = [0 if (n,) == x[i : i + 1] else n for i, n in enumerate(shape)]
    if 0 not in x and draw(st.booleans()):
        shape[draw(st.integers(0, len(shape) - 1))] = -1
    return {"x": x, "shape": _ints(shape), "allowzero": allowzero}


@ol.reference(inputs=_reshapes())
def reshape(x: Array, shape: Array, allowzero: bool = True) -> Array:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(shape)])


@st.composite
def _squeezes(draw: st.DrawFn) -> Arguments:
    x = draw(array_shapes(min_dims=0, max_dims=5, max_side=2))
    ones = [i - draw(st.sampled_from([0, len(x)])) for i, n in enumerate(x) if n == 1]
    axes = _ints([axis for axis in ones if draw(st.booleans())])
    return {"x": x, "axes": None if draw(st.booleans()) else axes}


@ol.reference(inputs=_squeezes())
def squeeze(x: Array, axes: Array | None = None) -> Array:
    return np.squeeze(x, None if axes is None else tuple(axes))


@st.composite
def _expansions(draw: st.DrawFn) -> Arguments:
    x, count = draw(_shapes), draw(st.integers(0, 3))
    rank = len(x) + count
    axes = draw(st.permutations(range(rank)))[:count]
    return {"x": x, "axes": _ints([axis - draw(st.sampled_from([0, rank])) for axis in axes])}


@ol.reference(inputs=_expansions())
def expand_dims(x: Array, axes: Array) -> Array:
    return np.expand_dims(x, tuple(axes))


@ol.reference(inputs=_axis_slices)
def flatten(x: Array, start: int = 0, stop: int | None = None) -> Array:
    before, merged = x.shape[:start], x.shape[start:stop]
    return x.reshape(*before, math.prod(merged), *x.shape[len(before) + len(merged) :])


@ol.reference(inputs=_axis_slices)
def shape(x: Array, start: int = 0, stop: int | None = None) -> Array:
    return _ints(x.shape[start:stop])


def size(x: Array) -> np.int64:
    return np.int64(x.size)


_full_shapes = _shapes | array_shapes(max_dims=2, max_side=400)


@ol.reference(
    inputs=st.fixed_dictionaries({"shape": _full_shapes.map(_ints), "fill_value": st.just(())})
)
def full(shape: Array, fill_value: Array) -> Array:
    return np.full(shape, fill_value)


@st.composite
def _ranges(draw: st.DrawFn) -> Arguments:
    dtype: Any = draw(st.sampled_from([np.int64, np.float32, np.int32, np.float64, np.int16]))
    unit = 1 if np.issubdtype(dtype, np.integer) else 0.25
    start, stop = (dtype(unit * draw(st.integers(-20_000, 20_000))) for _ in range(2))
    step = draw(st.none() | st.integers(-9, 9).filter(bool).map(lambda n: dtype(unit * n)))
    return {"start": start, "stop": stop, "step": step}


@ol.reference(inputs=_ranges())
def arange(start: Array, stop: Array, step: Array | None = None) -> Array:
    spacing = 1 if step is None else step.item()
    return np.arange(start.item(), stop.item(), spacing, dtype=start.dtype)
