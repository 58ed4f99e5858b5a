"""What tiled_matmul.cc must compute. The tuner never picks a candidate that disagrees with it."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]


def matmul(a: Array, b: Array) -> Array:
    return a @ b
