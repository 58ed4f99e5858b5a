"""The reference for conversions."""

import numpy as np
from numpy.typing import DTypeLike

from oarlock.builtin_ops.ref_types import Array


def cast(x: Array, to: DTypeLike) -> Array:
    to = np.dtype(to)
    if to.kind not in "bc":
        x = x.real
    if to.name == "float8_e4m3fn":  # ml_dtypes would make NaN of what is beyond its range.
        x = np.clip(x.astype(np.float64), -448, 448)
    if to.kind not in "iu" or x.dtype.kind in "iub":
        return x.astype(to)
    x, limits = x.astype(np.float64), np.iinfo(to.name)
    y = np.where((x > limits.min) & (x < limits.max), x, 0).astype(to)
    y[x <= limits.min] = limits.min
    y[x >= limits.max] = limits.max
    return y
