"""The reference for conversions."""

import numpy as np
from numpy.typing import DTypeLike

from oarlock.builtin_ops.ref_types import Array


def cast(x: Array, to: DTypeLike) -> Array:
    if np.dtype(to).kind not in "iu" or x.dtype.kind in "iub":
        return x.astype(to)
    x, limits = x.astype(np.float64), np.iinfo(to)
    y = np.where((x > limits.min) & (x < limits.max), x, 0).astype(to)
    y[x <= limits.min] = limits.min
    y[x >= limits.max] = limits.max
    return y
