"""The schemas of a graph's ops, and a call's arguments in the form that a node holds them."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.builtin_ops import catalog
from oarlock.op_registry import _native, dtypes
from oarlock.op_registry.registry import registry
from oarlock.op_registry.schema import Param, Schema


@functools.lru_cache(maxsize=1024)
def builtin_name(op: str) -> str | None:
    """The name without its library, or None for an op that is not built in."""
    library, _, name = op.partition(".")
    return name if library == catalog.LIBRARY and name in catalog.entries() else None


def schema_of(op: str) -> Schema:
    """The schema of a registered op, without building a built-in. Raises KeyError."""
    name = builtin_name(op)
    return _builtin_schema(name) if name else registry[op]._handle.schema()


@functools.cache
def _builtin_schema(name: str) -> Schema:
    return _native.parse_schema(catalog.entries()[name].schema)[1]


def bind(op: str, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name. A None is left out, unless its parameter takes None."""
    names = [param.name for param in schema.inputs]
    if len(args) > len(names):
        raise TypeError(f"{op} takes {len(names)} arguments, but got {len(args)}")
    if kwargs and (unknown := sorted(kwargs.keys() - names[len(args) :])):
        raise TypeError(f"{op} got an unexpected {unknown[0]!r}; its schema is {schema.text}")
    given = dict(zip(names, args, strict=False), **kwargs)
    for param in schema.inputs:
        if param.mut:
            raise TypeError(f"{op} changes {param.name} in place, which no node of a graph may")
        if not (param.has_default or param.optional) and given.get(param.name) is None:
            raise TypeError(f"{op} got no {param.name!r}; its schema is {schema.text}")
    return {k: x for k, x in given.items() if x is not None or _keeps_none(schema.params[k])}


def _keeps_none(param: Param) -> bool:
    """As for `top: float | None = 6.0`, where leaving it out would mean 6."""
    return param.optional and param.default is not None


def by_output(schema: Schema, results: Any) -> dict[str, Any]:
    """What a call returned, by the outputs' names. An optional one may be None."""
    names = [param.name for param in schema.outputs if not param.saved]
    return dict(zip(names, [results] if len(names) == 1 else results or (), strict=True))


def plain_attribute(param: Param, value: Any) -> Any:
    """The value as plain data of the parameter's type. Raises TypeError if it has another."""
    if value is None and param.optional:
        return None
    if _is_plain(param, value):
        return value[:] if param.is_list else value
    convert = _CONVERSIONS[param.kind]
    try:
        if not param.is_list and param.kind != "shape":
            return convert(value)
        if isinstance(value, (list, tuple, range, np.ndarray)):
            return [*map(convert, value)]
        # As in a call, one number stands for a list of one.
        _require(isinstance(value, numbers.Number))
        return [convert(value)]
    except (TypeError, OverflowError, UnicodeError):
        raise TypeError(f"{param.name} is {value!r:.80}, expected {param.text}") from None


def _is_plain(param: Param, value: Any) -> bool:
    """A quick test that nearly every attribute passes: each is checked several times in a load."""
    if param.kind == "int" and param.is_list:
        return type(value) is list and all(type(n) is int and abs(n) < 2**62 for n in value)
    return not param.is_list and type(value) is _PLAIN_TYPES.get(param.kind)


def _require(condition: object) -> None:
    if not condition:
        raise TypeError


def _int(value: Any) -> int:
    is_integer = type(value) is int or isinstance(value, int | np.integer)
    if not is_integer or type(value) is bool or not -(2**63) <= int(value) < 2**63:
        raise TypeError
    return int(value)


def _float(value: Any) -> float:
    _require(not isinstance(value, bool | np.bool_ | str | bytes | np.complexfloating))
    return float(value)


def _bool(value: Any) -> bool:
    _require(isinstance(value, bool | np.bool_))
    return bool(value)


def _str(value: Any) -> str:
    _require(isinstance(value, str) and b"\0" not in value.encode())
    return str(value)


def _dtype(value: Any) -> str:
    name = dtypes.parse(value)
    _require(name)
    return dtypes.NUMPY_NAMES[str(name)]


_PLAIN_TYPES = {"float": float, "bool": bool}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "int": _int,
    "shape": _int,
    "float": _float,
    "bool": _bool,
    "str": _str,
    "dtype": _dtype,
}
