"""References for the activations, and for their fused forms in other families."""

import math
from collections.abc import Callable

import numpy as np
from hypothesis import strategies as st

from oarlock.builtin_ops import catalog
from oarlock.builtin_ops.ref_types import Arguments, Array
from oarlock.builtin_ops.unary_ref import erf

ACTIVATIONS: st.SearchStrategy[Arguments] = st.just({}) | st.fixed_dictionaries(
    {"activation": st.sampled_from([*catalog.activations()])},
    optional={"alpha": st.sampled_from([0.25, -1.5]), "beta": st.sampled_from([0.75, 4.0])},
)
"""The attributes of a fused activation."""


def relu(x: Array) -> Array:
    return np.maximum(x, 0)


def leaky_relu(x: Array, alpha: float = 0.01) -> Array:
    return np.where(x < 0, alpha * x, x)


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * (1 + erf(x / math.sqrt(2))))


def hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def fused(
    x: Array, activation: str = "none", alpha: float | None = None, beta: float | None = None
) -> Array:
    """What an op does to its result, given these three attributes."""

    def given(value: float | None, default: float) -> float:
        return default if value is None else value

    forms: dict[str, Callable[[], Array]] = {
        "none": lambda: x,
        "relu": lambda: relu(x),
        "clip": lambda: np.clip(x, given(alpha, 0), given(beta, 6)),
        "leaky_relu": lambda: leaky_relu(x, given(alpha, 0.01)),
        "hard_sigmoid": lambda: hard_sigmoid(x, given(alpha, 0.2), given(beta, 0.5)),
        "hard_swish": lambda: hard_swish(x),
        "sigmoid": lambda: sigmoid(x),
        "tanh": lambda: np.tanh(x),
        "silu": lambda: silu(x),
        "gelu": lambda: gelu(x),
        "gelu_tanh": lambda: gelu(x, "tanh"),
    }
    return forms[activation]()
