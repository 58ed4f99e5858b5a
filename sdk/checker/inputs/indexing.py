"""The arguments that `ol.indices` and `ol.offsets` describe: their conditions and their values."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from oarlock.checker.arrays import Arguments, Array, name_of, shapes_of, transform
from oarlock.checker.inputs.values import Shape, Unfit, along_rows
from oarlock.checker.references import Function, Indices, Offsets, domain_of
from oarlock.op_registry import _native, expressions
from oarlock.op_registry.errors import SchemaError
from oarlock.op_registry.expressions import Bindings
from oarlock.op_registry.schema import Expr, Param, Schema

Indexing = Indices | Offsets


@functools.lru_cache(maxsize=256)
def _parse(inputs: str, condition: str) -> Expr:
    return _native.parse_schema(f"f({inputs}) -> () where {condition}")[1].conditions[0]


def _condition(schema: Schema, text: str) -> Expr:
    """A condition over the schema's inputs, by the schema's own parser."""
    return _parse(", ".join(f"{param.name}: {param.text}" for param in schema.inputs), text)


def _number(schema: Schema, text: str | int) -> Expr:
    return _condition(schema, f"({text}) // 1 >= 0").args[0]


def validate(schema: Schema, param: Param, kind: Indexing) -> None:
    """Raises ValueError unless the description suits the argument."""
    said = f"@ol.reference: {param.name}={kind}"
    if param.kind not in ("tensor", "int") or param.dtype == "bool":
        raise ValueError(f"{said} gives integers, but the schema has {param.name}: {param.text}")
    is_scalar = param.dims == () if param.kind == "tensor" else not param.is_list
    if isinstance(kind, Offsets) and is_scalar:
        raise ValueError(
            f"{said} gives a row of numbers, but the schema has {param.name}: {param.text}"
        )
    for text in (kind.bound, getattr(kind, "padding", None) or 0):
        try:
            _number(schema, text)
        except SchemaError as error:
            cause = str(error).partition(" (column")[0]
            raise ValueError(
                f"{said}: {text!r} names no dim or int attribute of {schema}, "
                f"and is no expression over them ({cause})"
            ) from None


def conditions(schema: Schema, param: Param, kind: Indexing) -> Iterator[Expr]:
    """What the sizes must meet for such an argument to exist, as far as a condition can say it."""
    dims = [f"({dim})" for dim in param.dims or () if dim.op not in ("group", "broadcast")]
    absent = f"{param.name} is None or " * param.optional
    if not dims or len(dims) < len(param.dims or ()):
        return
    if isinstance(kind, Offsets):
        last = dims[-1]
        yield _condition(schema, f"{absent}{last} >= 2 or {last} == 1 and ({kind.bound}) == 0")
    elif kind.unique and kind.padding is None:
        yield _condition(schema, f"{absent}{' * '.join(dims)} <= ({kind.bound})")


def draw(
    schema: Schema,
    kind: Indexing,
    bindings: Bindings,
    regime: str,
    shape: Shape,
    dtype: np.dtype[Any],
    rng: Generator,
) -> Array:
    """Values for a call with these bindings. Raises Unfit if there are none."""

    def value_of(text: str | int) -> int:
        try:
            value = expressions.evaluate(_number(schema, text), bindings, schema.params)
        except expressions.UNDEFINED:
            value = None
        if value is None:
            raise Unfit(f"{text} has no value in {kind}")
        return int(value)

    if 0 in shape and not (isinstance(kind, Offsets) and shape[-1] == 0):
        return np.zeros(shape, dtype)
    bound = value_of(kind.bound)
    limits = np.iinfo(dtype if dtype.kind in "iu" else np.int64)
    if isinstance(kind, Offsets):
        if not (shape and shape[-1] > (bound > 0) and 0 <= bound <= limits.max):
            raise Unfit(f"{kind} cannot go from 0 to {bound} in {dtype}{list(shape)}")
        return _offsets(regime, shape, bound, rng).astype(dtype)

    bound = max(0, min(bound, limits.max + 1, 2**63 - 1))
    if kind.padding is None:
        if bound < (math.prod(shape) if kind.unique else 1):
            raise Unfit(f"{kind} has {bound} values, too few for the shape {list(shape)}")
        return _indices(regime, shape, bound, kind.unique, rng).astype(dtype)
    if not limits.min <= (padding := value_of(kind.padding)) <= limits.max:
        raise Unfit(f"{dtype} cannot hold the padding of {kind}")
    values = np.full(shape, padding, dtype)
    places = np.flatnonzero(~_padded(regime, shape, rng))
    if kind.unique or not bound:
        places = np.sort(rng.permutation(places)[:bound])
    if places.size:
        values.flat[places] = _indices(regime, places.shape, bound, kind.unique, rng)
    return values


def _indices(regime: str, shape: Shape, bound: int, unique: bool, rng: Generator) -> Array:
    """Integers below `bound`, often with both ends among them."""
    values = np.asarray(
        rng.choice(bound, shape, replace=False) if unique else rng.integers(bound, size=shape)
    )
    if regime in ("ties", "constant") and not unique:
        return np.asarray(rng.choice(rng.integers(bound, size=1 + (regime == "ties")), shape))
    if regime in ("rising", "falling"):
        return along_rows(values)
    # Few inputs have a bound past 16 bits, so each of those gets its last index.
    if rng.random() < 0.5 or bound > 1 << 15:
        flat = values.reshape(-1)
        ends = (flat.argmin(), flat.argmax()) if unique else rng.integers(flat.size, size=2)
        flat[list(ends)] = 0, bound - 1
    return values


def _padded(regime: str, shape: Shape, rng: Generator) -> Array:
    """Where the padding is: anywhere, or at the ends of rows. The tuner times "normal"."""
    if regime == "normal" or not shape:
        return np.asarray(rng.random(shape) < 0.2)
    if rng.random() < 0.4:
        return np.asarray(
            np.arange(shape[-1]) >= rng.integers(shape[-1] + 1, size=(*shape[:-1], 1))
        )
    return np.asarray(rng.random(shape) < rng.choice([0, 0, 0.5, 0.5, 1]))


def _offsets(regime: str, shape: Shape, end: int, rng: Generator) -> Array:
    """Rows from 0 to `end`. Their segments are random, even, or mostly empty."""
    if regime in ("constant", "whole"):
        values = np.broadcast_to(np.linspace(0, end, shape[-1]).astype(np.int64), shape)
    elif regime in ("ties", "sparse", "zeros", "masked"):
        values = rng.choice([0, end, int(rng.integers(end + 1))], shape)
    else:
        values = rng.integers(end + 1, size=shape)
    values = np.sort(values)
    values[..., 0], values[..., -1] = 0, end
    return values


def redrawn(schema: Schema, reference: Function | None, arguments: Arguments) -> Arguments | None:
    """The arguments, with indices and offsets that suit their shapes. None if there are none."""
    narrowed = domain_of(reference).narrowed
    kinds = {name: kind for name, kind in narrowed.items() if isinstance(kind, Indexing)}
    bindings = expressions.bind_call(schema, shapes_of(arguments))
    rng = np.random.default_rng(0)

    def redraw(label: str, x: Array) -> Array:
        kind = kinds.get(name_of(label))
        return draw(schema, kind, bindings, "normal", x.shape, x.dtype, rng) if kind else x

    try:
        result = transform(arguments, redraw)
        for name in kinds:
            if schema.params[name].kind == "int" and arguments[name] is not None:
                result[name] = redraw(name, np.asarray(arguments[name], np.int64)).tolist()
    except Unfit:
        return None
    return result
