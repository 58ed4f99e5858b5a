"""References for the activations, and for their fused forms in other families."""

import math

import numpy as np

from oarlock.builtin_ops.unary_ref import erf


def relu(x):
    return np.maximum(x, 0)


def leaky_relu(x, alpha=0.01):
    return np.where(x < 0, alpha * x, x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def hard_sigmoid(x, alpha=0.2, beta=0.5):
    return np.clip(alpha * x + beta, 0, 1)


def hard_swish(x):
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def fused(x, activation="none", alpha=None, beta=None):
    """What an op does to its result, given these three attributes."""

    def given(value, default):
        return default if value is None else value

    return {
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
    }[activation]()
