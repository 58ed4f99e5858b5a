"""Evaluates a schema's dims and conditions without running a call, as `core/evaluate.cc` would.

It serves the checker's numbers, a framework's symbolic sizes and a graph's: arithmetic goes through
Python's operators, and the rest through an `Algebra`.

Bindings are named as the schema spells them: a dim `n`, a group `...`, an attribute `eps`, and for
tensors `x is None`, `len(xs)` and `shape(x)`. What reads a name without a binding has no value.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from oarlock.op_registry.schema import Expr, Param, Schema

Bindings = dict[str, Any]
Params = Mapping[str, Param]
Shape = tuple[Any, ...]

UNDEFINED = (ArithmeticError, IndexError, ValueError)
"""What `evaluate` raises for a division by zero, an index past a list or a bad broadcast."""


class Algebra(NamedTuple):
    """What symbolic sizes need in place of Python's functions, which would compare them."""

    min: Callable[[Any, Any], Any] = min
    max: Callable[[Any, Any], Any] = max
    broadcast: Callable[[Shape, Shape], Any] = np.broadcast_shapes
    is_known: Callable[[Any], bool] = lambda _: True
    """Whether a value can be compared, or be an index. If not, the result has no value."""


NUMBERS = Algebra()

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "neg": operator.neg,
}
_TESTS: dict[str, Callable[..., Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "not": operator.not_,
}


def bind(param: Param, shape: Shape, bindings: Bindings) -> None:
    """Sets the dims and the group that a tensor of this shape shows, if its rank fits."""
    dims = param.dims or ()
    groups = [dim.op for dim in dims if dim.op in ("group", "broadcast")]
    in_group = len(shape) - len(dims) + len(groups)
    if (groups != ["group"] or in_group < 0) if groups else in_group:
        return
    first = 0
    for dim in dims:
        if dim.op == "group":
            bindings[dim.value] = shape[first : first + in_group]
        elif dim.op == "dim":
            bindings[dim.value] = shape[first]
        first += in_group if dim.op == "group" else 1


def bind_call(schema: Schema, arguments: Mapping[str, Any]) -> Bindings:
    """The bindings of a call. A tensor is its shape: a tuple, or anything else for an unknown rank.

    Of several inputs that show a dim, the first binds it. They are not compared.
    """
    bindings: Bindings = {}
    for param in reversed(schema.inputs):
        argument = arguments.get(param.name, param.default)
        if param.kind not in ("tensor", "shape"):
            bindings[param.name] = argument
        elif argument is None:
            bindings[f"{param.name} is None"] = True
        else:
            if param.is_list:
                bindings[f"len({param.name})"] = len(argument)
            for shape in reversed(argument) if param.is_list else (argument,):
                if isinstance(shape, tuple):
                    bindings[f"shape({param.name})"] = shape
                    bind(param, shape, bindings)
    return bindings


def evaluate(expr: Expr, bindings: Bindings, params: Params, algebra: Algebra = NUMBERS) -> Any:
    """The value, or None if it reads something absent."""
    op = expr.op
    if op in ("dim", "group", "attribute"):
        return bindings.get(expr.value)
    if op == "const":
        return expr.value
    if op in ("len", "rank", "is_none"):
        return _ask(op, params[expr.value], bindings)
    values = (evaluate(arg, bindings, params, algebra) for arg in expr.args)
    if op in ("and", "or"):
        return _settled(values, decisive=op == "or")
    if op == "in":
        value = next(values)
        tests = (_apply("==", [value, option], algebra) for option in values)
        return None if value is None else _settled(tests, decisive=True)
    args = [bindings.get(expr.value)] if op == "index" else []
    for _ in expr.args:
        if args and args[-1] is None:  # The rest is not evaluated, so it raises nothing.
            break
        args.append(next(values))
    return _apply(op, args, algebra)


def _apply(op: str, args: list[Any], algebra: Algebra) -> Any:
    if any(arg is None for arg in args):
        return None
    if op in _ARITHMETIC:
        return _ARITHMETIC[op](*args)
    if op in _TESTS:
        return _TESTS[op](*args) if all(map(algebra.is_known, args)) else None
    if op in ("index", "item"):
        return args[0][args[1]] if algebra.is_known(args[1]) else None
    return functools.reduce(getattr(algebra, op), args)


def _settled(tests: Iterator[Any], decisive: bool) -> bool | None:
    """Three-valued logic: one decisive operand settles it, even if another has no value."""
    result: bool | None = not decisive
    for test in tests:
        if test is None:
            result = None
        elif bool(test) == decisive:
            return decisive
    return result


def _ask(op: str, param: Param, bindings: Bindings) -> Any:
    absent = is_absent(param, bindings)
    if op == "is_none" or absent:
        return absent if op == "is_none" else None
    if op == "len":
        length = bindings.get(f"len({param.name})")
        return len(bindings[param.name]) if length is None else length
    if (shape := bindings.get(f"shape({param.name})")) is not None or param.dims is None:
        return None if shape is None else len(shape)
    spans = [dim.args or (dim,) for dim in param.dims if dim.op in ("group", "broadcast")]
    if any(group.value not in bindings for span in spans for group in span):
        return None
    widths = [max(len(bindings[group.value]) for group in span) for span in spans]
    return len(param.dims) - len(spans) + sum(widths)


def is_absent(param: Param, bindings: Bindings) -> bool:
    """Whether an optional input is None."""
    is_none = param.kind != "tensor" and bindings.get(param.name, "") is None
    return is_none or bool(bindings.get(f"{param.name} is None"))


def shape_of(
    param: Param, bindings: Bindings, params: Params, algebra: Algebra = NUMBERS, absent: Any = 1
) -> Shape:
    """A tensor's shape. A dim without a value is `absent`, and a group without one a KeyError."""
    if param.dims is None:
        return bindings.get(f"shape({param.name})", ())  # type: ignore[no-any-return]
    shape: list[Any] = []
    for dim in param.dims:
        value = evaluate(dim, bindings, params, algebra)
        if dim.op not in ("group", "broadcast"):
            shape.append(absent if value is None else value)
        elif value is None:
            raise KeyError(dim.text)
        else:
            shape += value
    return tuple(shape)


def walk(expr: Expr) -> Iterator[Expr]:
    """The node and all below it."""
    yield expr
    for arg in expr.args:
        yield from walk(arg)


def conjuncts(expr: Expr) -> list[Expr]:
    """The parts of `a and b and c`."""
    return [part for arg in expr.args for part in conjuncts(arg)] if expr.op == "and" else [expr]


def names_in(expr: Expr, params: Params) -> list[str]:
    """The names of the bindings that the value depends on."""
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
