"""References for the reductions."""

import numpy as np


def _tuple(axes):
    return None if axes is None else tuple(axes)


def _ends(dtype):
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def sum(x, axes=None, keepdims=False):
    return np.sum(x, _tuple(axes), x.dtype, keepdims=keepdims)


def mean(x, axes=None, keepdims=False):
    return np.mean(x, _tuple(axes), keepdims=keepdims)


def max(x, axes=None, keepdims=False):
    return np.max(x, _tuple(axes), keepdims=keepdims, initial=_ends(x.dtype)[0])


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
