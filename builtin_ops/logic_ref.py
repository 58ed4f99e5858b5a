"""References for comparisons, boolean logic and choosing."""

import numpy as np


def equal(a, b):
    return a == b


def less(a, b):
    return a < b


def less_equal(a, b):
    return a <= b


def greater(a, b):
    return a > b


def greater_equal(a, b):
    return a >= b


def logical_and(a, b):
    return a & b


def logical_or(a, b):
    return a | b


def logical_xor(a, b):
    return a ^ b


def logical_not(x):
    return ~x


def where(condition, a, b):
    return np.where(condition, a, b)
