"""References for movement.cc."""

import builtins
import math

import numpy as np
from hypothesis import strategies as st

import oarlock as ol


def _ints(values):
    return np.array(values, np.int64)


@st.composite
def _shapes(draw, min_rank=1, most=60_000):
    """Mostly small sides, with some that pass a vector and a thread's chunk."""
    sides = st.sampled_from([3, 2, 1, 4, 5, 2, 3, 8, 17, 33, 70, 300, 2500, 0])
    shape = []
    for _ in range(draw(st.integers(min_rank, 4))):
        side = draw(sides)
        shape.append(side if side * math.prod(n or 1 for n in shape) <= most else 2)
    return tuple(draw(st.permutations(shape)))


def _axis(shape):
    return st.integers(-len(shape), len(shape) - 1)


@st.composite
def _some_axes(draw, shape):
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(0, len(shape)))]
    return [axis - draw(st.sampled_from([0, len(shape)])) for axis in axes]


def _replaced(shape, axis, size):
    return tuple(size if i == axis % len(shape) else n for i, n in enumerate(shape))


@st.composite
def _gathers(draw):
    x = draw(_shapes(most=10_000))
    axis = draw(_axis(x))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    shape = draw(_shapes(0, most=40)) if x[axis] else (0,)
    return {"x": x, "indices": rng.integers(-x[axis], x[axis] or 1, shape), "axis": axis}


@ol.reference(inputs=_gathers())
def gather(x, indices, axis=0):
    return np.take(x, indices, axis)


@st.composite
def _slices(draw):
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
def slice(x, starts, ends, axes=None, steps=None):
    index = [builtins.slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(starts[i], -x.shape[axis])
        index[axis] = builtins.slice(start, ends[i], None if steps is None else steps[i])
    return x[tuple(index)]


_part_sizes = st.lists(st.integers(0, 5), min_size=1, max_size=4) | st.lists(
    st.integers(0, 9), min_size=16, max_size=40
)


@st.composite
def _concats(draw):
    shape = draw(_shapes(most=3000))
    axis = draw(_axis(shape))
    return {"xs": [_replaced(shape, axis, n) for n in draw(_part_sizes)], "axis": axis}


@ol.reference(inputs=_concats())
def concat(xs, axis=0):
    return np.concatenate(xs, axis)


@st.composite
def _splits(draw):
    shape = draw(_shapes(most=3000))
    axis = draw(_axis(shape))
    if draw(st.booleans()):
        return {"x": shape, "axis": axis, "parts": draw(st.integers(1, 7))}
    sizes = draw(_part_sizes)
    return {"x": _replaced(shape, axis, sum(sizes)), "sizes": _ints(sizes), "axis": axis}


@ol.reference(inputs=_splits())
def split(x, sizes=None, axis=0, parts=None):
    if sizes is None:
        sizes = [math.ceil(x.shape[axis] / parts)] * parts
    return np.split(x, np.cumsum(sizes)[:-1], axis)


@st.composite
def _pads(draw):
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
def pad(x, pads, mode="constant", value=None, axes=None):
    constant = {"constant_values": 0 if value is None else value} if mode == "constant" else {}
    axes = range(x.ndim) if axes is None else axes
    for axis, (begin, end) in zip(axes, np.reshape(pads, (2, -1)).T, strict=True):
        x = np.take(x, np.arange(max(-begin, 0), x.shape[axis] + min(end, 0)), axis)
        widths = [(0, 0)] * x.ndim
        widths[axis] = (max(begin, 0), max(end, 0))
        x = np.pad(x, widths, mode, **constant)
    return x


_reps = st.lists(st.sampled_from([2, 1, 3, 1, 2, 0]), max_size=4) | st.just([40])


@ol.reference(inputs=st.fixed_dictionaries({"x": _shapes(0, most=3000), "reps": _reps.map(_ints)}))
def tile(x, reps):
    return np.tile(x, reps)


@st.composite
def _broadcasts(draw):
    whole = draw(_shapes(0))

    def narrowed():
        kept = whole[draw(st.integers(0, len(whole))) :]
        return tuple(draw(st.sampled_from([n, 1])) for n in kept)

    both = draw(st.booleans())
    return {
        "x": narrowed(),
        "shape": _ints(narrowed() if both else whole),
        "multidirectional": both,
    }


@ol.reference(inputs=_broadcasts())
def broadcast_to(x, shape, multidirectional=False):
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape) if multidirectional else shape)
