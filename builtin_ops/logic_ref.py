"""References for comparisons, boolean logic and choosing."""

import numpy as np

from oarlock.builtin_ops.ref_types import Array


def equal(a: Array, b: Array) -> Array:
    return np.asarray(a == b)


def less(a: Array, b: Array) -> Array:
    return a < b


def less_equal(a: Array, b: Array) -> Array:
    return a <= b


def greater(a: Array, b: Array) -> Array:
    return a > b


def greater_equal(a: Array, b: Array) -> Array:
    return a >= b


def logical_and(a: Array, b: Array) -> Array:
    return a & b


def logical_or(a: Array, b: Array) -> Array:
    return a | b


def logical_xor(a: Array, b: Array) -> Array:
    return a ^ b


def logical_not(x: Array) -> Array:
    return ~x


def where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)
