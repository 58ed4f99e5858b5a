"""References for the reductions."""

import numpy as np
from hypothesis import strategies as st

import oarlock as ol


@st.composite
def _reductions(draw):
    """Shapes whose long dims fill blocks, tiles and several threads, and any set of their axes."""
    shape, room = [], draw(st.sampled_from([1000, 1000, 300_000]))
    for size in draw(st.lists(st.sampled_from([3, 1, 2, 8, 37, 131, 1031, 70_001, 0]), max_size=5)):
        shape.append(size if size <= room else 2)
        room //= shape[-1] or 1
    order = draw(st.permutations(range(len(shape))))
    axes = [axis - draw(st.sampled_from([0, len(shape)])) for axis in order if draw(st.booleans())]
    return {
        "x": tuple(shape),
        "axes": draw(st.sampled_from([axes, axes, axes, None])),
        "keepdims": draw(st.booleans()),
    }


def _tuple(axes):
    return None if axes is None else tuple(axes)


def _ends(dtype):
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


@ol.reference(inputs=_reductions())
def sum(x, axes=None, keepdims=False):
    return np.sum(x, _tuple(axes), x.dtype, keepdims=keepdims)


@ol.reference(inputs=_reductions())
def mean(x, axes=None, keepdims=False):
    return np.mean(x, _tuple(axes), keepdims=keepdims)


@ol.reference(inputs=_reductions())
def max(x, axes=None, keepdims=False):
    return np.max(x, _tuple(axes), keepdims=keepdims, initial=_ends(x.dtype)[0])


@ol.reference(inputs=_reductions())
def min(x, axes=None, keepdims=False):
    return np.min(x, _tuple(axes), keepdims=keepdims, initial=_ends(x.dtype)[1])


def _locate(find, x, axis, keepdims, last):
    if not last:
        return find(x, axis, keepdims=keepdims)
    count = x.size if axis is None else x.shape[axis]
    return count - 1 - find(np.flip(x, axis), axis, keepdims=keepdims)


def argmax(x, axis=None, keepdims=False, select_last_index=False):
    return _locate(np.argmax, x, axis, keepdims, select_last_index)


def argmin(x, axis=None, keepdims=False, select_last_index=False):
    return _locate(np.argmin, x, axis, keepdims, select_last_index)
