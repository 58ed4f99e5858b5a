"""References for the mathematical functions of each element."""

import math

import numpy as np

from oarlock.builtin_ops.ref_types import Array


def abs(x: Array) -> Array:
    return np.abs(x)


def negative(x: Array) -> Array:
    return -x


def reciprocal(x: Array) -> Array:
    return 1 / x


def sqrt(x: Array) -> Array:
    return np.sqrt(x)


def floor(x: Array) -> Array:
    return np.floor(x)


def ceil(x: Array) -> Array:
    return np.ceil(x)


def exp(x: Array) -> Array:
    return np.exp(x)


def log(x: Array) -> Array:
    return np.log(x)


def tanh(x: Array) -> Array:
    return np.tanh(x)


def erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype).reshape(x.shape)


def isnan(x: Array) -> Array:
    return np.isnan(x)
