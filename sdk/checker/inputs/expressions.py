"""Evaluates a schema's dims and conditions over the checker's choices, before any array exists.

A choice is named as the schema spells it: a dim `n`, a group `...`, an attribute `eps`, and for
tensors `x is None`, `len(xs)` and `shape(x)`, the last for `T[?]`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from oarlock.op_registry.schema import Expr, Param

Choices = dict[str, Any]
Params = Mapping[str, Param]

_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "neg": operator.neg,
    "not": operator.not_,
    "min": min,
    "max": max,
    "broadcast": np.broadcast_shapes,
    "item": operator.getitem,
    "in": lambda value, *options: value in options,
}
UNDEFINED = (ArithmeticError, IndexError, ValueError)
"""What `evaluate` raises for a division by zero, an index past a list or a bad broadcast."""


def walk(expr: Expr) -> Iterator[Expr]:
    """The node and all below it."""
    yield expr
    for arg in expr.args:
        yield from walk(arg)


def conjuncts(expr: Expr) -> list[Expr]:
    """The parts of `a and b and c`."""
    return [part for arg in expr.args for part in conjuncts(arg)] if expr.op == "and" else [expr]


def evaluate(expr: Expr, choices: Choices, params: Params) -> Any:
    """The value, or None if it reads something absent."""
    if expr.op == "const":
        return expr.value
    if expr.op in ("dim", "group", "attribute"):
        return choices[expr.value]
    if expr.op in ("len", "rank", "is_none", "index"):
        return _ask(expr, params[expr.value], choices, params)
    if expr.op in ("and", "or"):
        first = evaluate(expr.args[0], choices, params)
        if first is not None and bool(first) == (expr.op == "or"):
            return first
        second = evaluate(expr.args[1], choices, params)
        decides = second is not None and bool(second) == (expr.op == "or")
        return second if decides or first is not None else None
    args = [evaluate(arg, choices, params) for arg in expr.args]
    return None if None in args else _OPERATORS[expr.op](*args)


def _ask(expr: Expr, param: Param, choices: Choices, params: Params) -> Any:
    absent = is_absent(param, choices)
    if expr.op == "is_none":
        return absent
    if absent:
        return None
    if expr.op == "rank":
        return len(shape_of(param, choices, params))
    if expr.op == "len":
        return choices[f"len({param.name})"] if param.kind == "tensor" else len(choices[param.name])
    index = evaluate(expr.args[0], choices, params)
    return None if index is None else choices[param.name][index]


def is_absent(param: Param, choices: Choices) -> bool:
    """Whether an optional input is None."""
    if param.kind == "tensor":
        return bool(choices.get(f"{param.name} is None"))
    return choices.get(param.name, "") is None


def shape_of(param: Param, choices: Choices, params: Params) -> tuple[int, ...]:
    """A tensor's shape. A dim that reads something absent may be anything, and is 1."""
    if param.dims is None:
        return choices.get(f"shape({param.name})", ())  # type: ignore[no-any-return]
    shape: list[int] = []
    for dim in param.dims:
        value = evaluate(dim, choices, params)
        shape += value if isinstance(value, tuple) else [1 if value is None else value]
    return tuple(shape)


def bind(param: Param, shape: tuple[int, ...], choices: Choices) -> None:
    """Sets the dims and groups that a tensor of this shape shows."""
    dims = param.dims or ()
    spare = len(shape) - len(dims) + 1
    for dim in dims:
        taken = max(spare, 0) if dim.op == "group" else 1
        if dim.op == "group":
            choices[dim.value] = shape[:taken]
        elif dim.op == "dim" and shape:
            choices[dim.value] = shape[0]
        shape = shape[taken:]


def choices_in(expr: Expr, params: Params) -> list[str]:
    """The names of the choices that the value depends on."""
    names = []
    for node in walk(expr):
        if node.op in ("dim", "group", "attribute", "index"):
            names.append(node.value)
        elif node.op in ("len", "rank", "is_none"):
            param = params[node.value]
            if param.kind != "tensor":
                names.append(param.name)
                continue
            names += [f"{param.name} is None", f"len({param.name})", f"shape({param.name})"]
            if node.op == "rank":
                names += [dim.value for dim in param.dims or () if dim.op == "group"]
    return list(dict.fromkeys(names))
