"""What rms_norm.cc must compute. The checker finds this file, and its function, by their names."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]


def rms_norm(x: Array, weight: Array, eps: float = 1e-6) -> Array:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight
