"""References for the mathematical functions of each element."""

import math

import numpy as np


def abs(x):
    return np.abs(x)


def negative(x):
    return -x


def reciprocal(x):
    return 1 / x


def sqrt(x):
    return np.sqrt(x)


def floor(x):
    return np.floor(x)


def ceil(x):
    return np.ceil(x)


def exp(x):
    return np.exp(x)


def log(x):
    return np.log(x)


def tanh(x):
    return np.tanh(x)


def erf(x):
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype).reshape(x.shape)


def isnan(x):
    return np.isnan(x)
