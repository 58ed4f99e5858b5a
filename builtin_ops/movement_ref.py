"""References for movement.cc."""

import builtins
import math
from typing import Any

import numpy as np
from hypothesis import strategies as st

import oarlock as ol
from oarlock.builtin_ops.ref_types import Arguments, Array, Ints, Shape


def _ints(values: Ints) -> Array:
    return np.array(values, np.int64)


@st.composite
def _shapes(draw: st.DrawFn, min_rank: int = 1, most: int = 60_000) -> Shape:
    """Mostly small sides, with some that pass a vector and a thread's chunk."""
    sides = st.sampled_from([3, 2, 1, 4, 5, 2, 3, 8, 17, 33, 70, 300, 2500, 0])
    shape: list[int] = []
    for _ in range(draw(st.integers(min_rank, 4))):
        side = draw(sides)
        shape.append(side if side * math.prod(n or 1 for n in shape) <= most else 2)
    return tuple(draw(st.permutations(shape)))


def _axis(shape: Shape) -> st.SearchStrategy[int]:
    return st.integers(-len(shape), len(shape) - 1)


@st.composite
def _some_axes(draw: st.DrawFn, shape: Shape) -> list[int]:
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(0, len(shape)))]
    return [axis - draw(st.sampled_from([0, len(shape)])) for axis in axes]


def _replaced(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if i == axis % len(shape) else n for i, n in enumerate(shape))


@st.composite
def _gathers(draw: st.DrawFn) -> Arguments:
    x = draw(_shapes(most=10_000))
    axis = draw(_axis(x))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    shape = draw(_shapes(0, most=40)) if x[axis] else (0,)
    return {"x": x, "indices": rng.integers(-x[axis], x[axis] or 1, shape), "axis": axis}


@ol.reference(inputs=_gathers())
def gather(x: Array, indices: Array, axis: int = 0) -> Array:
    return np.take(x, indices, axis)


@st.composite
def _slices(draw: st.DrawFn) -> Arguments:
    x = draw(_shapes(0))
    axes = draw(st.none() | _some_axes(x))
    sides = x if axes is None else [x[axis] for axis in axes]
    far = st.sampled_from([-(2**63), 2**63 - 1])
    steps = [draw(st.sampled_from([1, -1, 2, 1, 3, -2, 7, 2**63 - 1, -(2**63)])) for _ in sides]
    # Bounds that are in order for their step, but for one slice in ten.
    bounds = []
    for n, step in zip(sides, steps, strict=True):
        low, high = draw(st.integers(0, n // 3)), n - draw(st.integers(0, n // 3))
        pair = [draw(st.sampled_from([i, i - n if i < n else i])) for i in (low, high)]
        if draw(st.integers(0, 9)) == 9:
            pair = [draw(far | st.integers(-n - 2, n + 2)) for _ in pair]
        bounds.append(pair if step > 0 else pair[::-1])
    return {
        "x": x,
        "starts": _ints([start for start, _ in bounds]),
        "ends": _ints([end for _, end in bounds]),
        "axes": None if axes is None else _ints(axes),
        "steps": None if set(steps) <= {1} else _ints(steps),
    }


@ol.reference(inputs=_slices())
def slice(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    index = [builtins.slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(starts[i], -x.shape[axis])
        index[axis] = builtins.slice(start, ends[i], None if steps is None else steps[i])
    return x[tuple(index)]


_part_sizes = st.lists(st.integers(0, 5), min_size=1, max_size=4) | st.lists(
    st.integers(0, 9), min_size=16, max_size=40
)


@st.composite
def _concats(draw: st.DrawFn) -> Arguments:
    shape = draw(_shapes(most=3000))
    axis = draw(_axis(shape))
    return {"xs": [_replaced(shape, axis, n) for n in draw(_part_sizes)], "axis": axis}


@ol.reference(inputs=_concats())
def concat(xs: list[Array], axis: int = 0) -> Array:
    return np.concatenate(xs, axis)


@st.composite
def _splits(draw: st.DrawFn) -> Arguments:
    shape = draw(_shapes(most=3000))
    axis = draw(_axis(shape))
    if draw(st.booleans()):
        return {"x": shape, "axis": axis, "parts": draw(st.integers(1, 7))}
    sizes = draw(_part_sizes)
    return {"x": _replaced(shape, axis, sum(sizes)), "sizes": _ints(sizes), "axis": axis}


@ol.reference(inputs=_splits())
def split(
    x: Array, sizes: Array | None = None, axis: int = 0, parts: int | None = None
) -> list[Array]:
    if sizes is None:
        assert parts is not None
        sizes = np.full(parts, math.ceil(x.shape[axis] / parts))
    return np.split(x, np.cumsum(sizes)[:-1], axis)


@st.composite
def _pads(draw: st.DrawFn) -> Arguments:
    x = draw(_shapes(0, most=3000))
    axes = draw(st.none() | _some_axes(x))
    sides = x if axes is None else [x[axis] for axis in axes]
    modes = ["constant"] if 0 in x else ["constant", "reflect", "edge", "wrap"]
    pads = [draw(st.integers(-(max(n - 1, 0) // 2), 6)) for n in (*sides, *sides)]
    return {
        "x": x,
        "pads": _ints(pads),
        "mode": draw(st.sampled_from(modes)),
        "value": draw(st.sampled_from([(), None])),
        "axes": None if axes is None else _ints(axes),
    }


@ol.reference(inputs=_pads())
def pad(
    x: Array,
    pads: Array,
    mode: str = "constant",
    value: Array | None = None,
    axes: Array | None = None,
) -> Array:
    how: dict[str, Any] = {"mode": mode}
    if mode == "constant":
        how["constant_values"] = 0 if value is None else value
    axes = np.arange(x.ndim) if axes is None else axes
    for axis, (begin, end) in zip(axes, np.reshape(pads, (2, -1)).T, strict=True):
        x = np.take(x, np.arange(max(-begin, 0), x.shape[axis] + min(end, 0)), axis)
        widths = [(0, 0)] * x.ndim
        widths[axis] = (max(begin, 0), max(end, 0))
        x = np.pad(x, widths, **how)
    return x


_reps = st.lists(st.sampled_from([2, 1, 3, 1, 2, 0]), max_size=4) | st.just([40])


@ol.reference(inputs=st.fixed_dictionaries({"x": _shapes(0, most=3000), "reps": _reps.map(_ints)}))
def tile(x: Array, reps: Array) -> Array:
    return np.tile(x, reps)


@st.composite
def _broadcasts(draw: st.DrawFn) -> Arguments:
    whole = draw(_shapes(0))

    def narrowed() -> Shape:
        kept = whole[draw(st.integers(0, len(whole))) :]
        return tuple(draw(st.sampled_from([n, 1])) for n in kept)

    both = draw(st.booleans())
    return {
        "x": narrowed(),
        "shape": _ints(narrowed() if both else whole),
        "multidirectional": both,
    }


@ol.reference(inputs=_broadcasts())
def broadcast_to(x: Array, shape: Array, multidirectional: bool = False) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape) if multidirectional else shape)
