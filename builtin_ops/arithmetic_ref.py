"""References for arithmetic."""

from collections.abc import Callable
from functools import partial

import numpy as np
from hypothesis import strategies as st

import oarlock as ol
from oarlock.builtin_ops import catalog
from oarlock.builtin_ops.activation_ref import fused
from oarlock.builtin_ops.ref_types import Arguments, Array
from oarlock.builtin_ops.unary_ref import erf


def add(a: Array, b: Array) -> Array:
    return a + b


def subtract(a: Array, b: Array) -> Array:
    return a - b


def multiply(a: Array, b: Array) -> Array:
    return a * b


def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise ZeroDivisionError
    return np.asarray((a - np.fmod(a, b)) // b)


def maximum(a: Array, b: Array) -> Array:
    return np.maximum(a, b)


def minimum(a: Array, b: Array) -> Array:
    return np.minimum(a, b)


def clip(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


_BINARY = {f.__name__: f for f in (add, subtract, multiply, divide, maximum, minimum)}
_UNARY: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(np, name) for name in ("abs", "exp", "negative", "sqrt")},
    **{name: partial(fused, activation=name) for name in catalog.plain_activations()},
    "erf": erf,
}


@st.composite
def _formulas(draw: st.DrawFn) -> Arguments:
    sides = st.sampled_from([3, 1, 2, 5, 17, 70, 0])
    shape = (*draw(st.lists(sides, max_size=2)), draw(sides | st.sampled_from([96, 1100, 9001])))
    shape = shape[-1:] if np.prod(shape) > 100_000 else shape
    parts = st.tuples(*(st.sampled_from([n, n, 1]) for n in shape))
    x, *others = [
        draw(parts)[draw(st.sampled_from([0, 0, 1, 3])) :] for _ in range(draw(st.integers(1, 6)))
    ]
    terms = [
        f"{i} {draw(st.sampled_from(['', *_UNARY] if i else [*_UNARY]))}"
        for i in draw(st.permutations(range(1 + len(others))))
    ]
    while len(terms) > 1:
        at = draw(st.integers(0, len(terms) - 2))
        word = draw(st.sampled_from([*_BINARY]))
        terms[at : at + 2] = [f"{terms[at]} {terms[at + 1]} {word}"]
    return {"x": x, "others": others, "formula": terms[0]}


@ol.reference(inputs=_formulas())
def elementwise(x: Array, others: list[Array], formula: str) -> Array:
    operands = np.broadcast_arrays(x, *others)
    stack: list[Array] = []
    for word in formula.split():
        if word in _BINARY:
            stack[-2:] = [np.asarray(_BINARY[word](*stack[-2:]))]
        elif word in _UNARY:
            stack[-1] = np.asarray(_UNARY[word](stack[-1]))
        else:
            stack.append(operands[int(word)])
    return stack[0]
