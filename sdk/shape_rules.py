"""Finds and calls shape rules: Python functions that give an op's `[?]` shapes on symbolic sizes.

A library's rules are in `NAME_shape_rules.py` beside its source, under the names of its ops.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from oarlock.builder import prebuilt
from oarlock.op_registry import introspection
from oarlock.op_registry.errors import SchemaError
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Schema
from oarlock.sizes import UNKNOWN, Size, Sizes, Symbol, Undecided

ShapeRule = Callable[..., Any]

_MOST_DIMS = 32  # OARLOCK_MAX_RANK


def find(op: Op) -> ShapeRule | None:
    """The op's rule, as its file is now."""
    if not introspection.schema_of(op).open_outputs:
        return None
    origin = introspection.origin_of(introspection.library_of(op))
    if isinstance(origin, functools.partial):  # ol.define's
        return None if introspection.forward_of(op) else origin.args[-1]
    rules = (_definitions(*file).get(op.__name__) for file in prebuilt.shape_rules_of(origin))
    return next(filter(callable, rules), None)


@functools.lru_cache(maxsize=64)
def _definitions(path: str, source: str) -> dict[str, Any]:
    names = {"__file__": path, "__name__": "oarlock_shape_rules"}
    try:
        exec(compile(source, path, "exec"), names)
    except Exception as error:
        raise SchemaError(f"cannot import {path}: {type(error).__name__}: {error}") from error
    return names


@functools.lru_cache(maxsize=1024)
def parameters(rule: ShapeRule) -> tuple[str, ...]:
    """A rule names just those of the op's parameters that it needs."""
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return tuple(
        x.name for x in inspect.signature(rule).parameters.values() if x.kind not in variadic
    )


def apply(rule: ShapeRule, schema: Schema, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What the rule gives for each `[?]` output. `arguments` lacks what is left at its default.

    Raises Undecided where the rule gives up, and one of `expressions.UNDEFINED` for a wrong call.
    """
    params, given = schema.params, {}
    for name in parameters(rule):
        if name not in params:
            raise TypeError(f"the shape rule {rule!r} takes {name}, which is not in {schema}")
        given[name] = arguments[name] if name in arguments else params[name].default
    returned, names = rule(**given), schema.open_outputs
    if returned is None or returned is UNKNOWN:
        raise Undecided
    if len(names) == 1:
        return {names[0]: returned}
    if len(returned) != len(names):
        raise TypeError(f"the shape rule {rule!r} must return a shape for each of {names}")
    return dict(zip(names, returned, strict=True))


def with_numbers(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with each array as a rule takes a `host` input: as a number or a tuple."""

    def plain(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return tuple(x.tolist()) if x.ndim else x.item()
        return [*map(plain, x)] if isinstance(x, list) else x

    return {name: plain(x) for name, x in arguments.items()}


def as_sizes(shape: Iterable[Any] | None) -> Sizes | None:
    """A shape from a rule, with a new symbol for each size that it doesn't know."""
    if shape is None or shape is UNKNOWN:
        return None
    sizes = [n if type(n) is Symbol or (type(n) is int and n >= 0) else _size(n) for n in shape]
    return tuple(sizes) if len(sizes) <= _MOST_DIMS else None


def _size(n: Any) -> Size:
    if n is None or n is UNKNOWN:
        return Symbol()
    if (size := operator.index(n)) < 0:
        raise ValueError(f"a size is {size}")
    return size
