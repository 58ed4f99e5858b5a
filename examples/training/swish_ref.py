"""The reference for swish.cc."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def swish(x: NDArray[Any], beta: NDArray[Any]) -> NDArray[Any]:
    return x / (1 + np.exp(-beta * x))
