"""The reference for powers."""

import numpy as np

from oarlock.builtin_ops.cast_ref import cast


def power(a, b):
    y = np.power(a, b)
    return y if a.dtype.kind == "f" else cast(y, a.dtype)
