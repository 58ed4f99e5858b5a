"""Constant folding, removal of no-ops, and common subexpression elimination."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from oarlock.op_registry.errors import Error
from oarlock.op_registry.registry import registry
from oarlock.runtime.ir.graph import mapped
from oarlock.runtime.ir.schemas import by_output
from oarlock.runtime.ir.values import Operation, Value, is_half
from oarlock.runtime.passes.editing import ANY_OP, Editor, Rule, Rules
from oarlock.runtime.passes.operands import is_float, permutation
from oarlock.runtime.passes.reshaping import RESHAPES, product_of_rows, shorter_reshape

SPARE_BYTES = 1 << 20
"""Folding may add this much to a graph's constants, and as much again as they took at first."""
_SMALL_BYTES = 256
_MOST_COMPARED = 16


def folding(constant_bytes: int) -> Rule:
    """The rule that runs a built-in whose inputs are all constants."""
    allowance = constant_bytes + SPARE_BYTES

    def fold(g: Editor, call: Operation) -> Any:
        nonlocal allowance
        reads = call.reads
        if not call.builtin or [x for x in reads if x.array is None]:
            return None
        arguments = call.attributes | mapped(call.inputs, lambda x: x.array)
        op = registry[call.op]
        freed = sum(x.array.nbytes for x in reads if x.array is not None and x.readers == 1)
        try:
            planned = call.per_output(op._handle.infer(arguments))
            growth = sum(math.prod(shape) * dtype.itemsize for shape, dtype in planned) - freed
            if growth > allowance or len(planned) != len(call.writes):
                return None
            results = op(**arguments)
        except (Error, TypeError, ValueError, MemoryError):
            return None  # The executor reports it, with the node's name.
        allowance -= growth
        made = [*map(g.constant, call.per_output(by_output(call.schema, results)))]
        if call.builtin == "cast" and is_half(reads[0].dtype):
            made[0].stored_as = reads[0].dtype
        return made

    return fold


def _known_items(g: Editor, call: Operation) -> Any:
    """The part of a shape that the graph's inputs fix."""
    y = call.writes[0]
    known = y.integers()
    if known is None or y.dtype is None or y.shape not in ((), (len(known),)):
        return None
    return g.constant(np.array(known, y.dtype).reshape(y.shape))


def _same_dtype(g: Editor, call: Operation) -> Any:
    x = call["x"]
    return x if x.dtype is not None and x.dtype.name == call["to"] else None


def _lone_part(g: Editor, call: Operation) -> Any:
    return call["xs"][0] if len(call["xs"]) == 1 else None


def _no_border(g: Editor, call: Operation) -> Any:
    pads = call["pads"].integers()
    return call["x"] if pads is not None and not any(pads) else None


def _plain_sum(g: Editor, call: Operation) -> Any:
    """Floats have one sum, which is the one that rewrite rules name."""
    return g.sum(call["x"], call["axes"], call["keepdims"]) if is_float(call["x"]) else None


def _square(g: Editor, call: Operation) -> Any:
    x, exponent = call["a"], call["b"].array
    if exponent is None or exponent.size != 1 or exponent.ndim > (x.ndim or 0):
        return None
    return g.multiply(x, x) if is_float(x) and exponent.item() == 2 else None


def merge_transposes(g: Editor, call: Operation) -> Any:
    """Two in a row are one, or none."""
    x, perm = call["x"], permutation(call)
    if perm is None:
        return None
    earlier = x.written_by("transpose")
    if earlier and (first := permutation(earlier)):
        x, perm = earlier["x"], [first[axis] for axis in perm]
    return x if perm == sorted(perm) else None if x is call["x"] else g.transpose(x, perm)


def deduplication() -> Rule:
    """The rule that reuses an earlier call with the same arguments. It serves one sweep."""
    seen: dict[Hashable, list[Operation]] = {}

    def reuse(g: Editor, call: Operation) -> Any:
        inputs = frozenset(
            (param, tuple(map(_identity, x)) if isinstance(x, list) else _identity(x))
            for param, x in call.inputs.items()
        )
        alike = seen.setdefault((call.op, inputs, *call.outputs, len(call.writes)), [])
        for earlier in alike[-_MOST_COMPARED:]:
            # repr tells -0.0 from 0.0.
            if earlier.is_live and repr(earlier.arguments) == repr(call.arguments):
                return earlier.writes
        alike.append(call)
        return None

    return reuse


def _identity(x: Value) -> Hashable:
    if x.array is None or x.array.nbytes > _SMALL_BYTES:
        return x
    return x.array.dtype, x.array.shape, x.array.tobytes()


def rules(fold: Rule) -> Rules:
    """For one sweep."""
    return {
        **dict.fromkeys(("gather", "shape", "slice"), (_known_items,)),
        **dict.fromkeys(RESHAPES, (shorter_reshape,)),
        "cast": [_same_dtype],
        "concat": [_lone_part],
        "pad": [_no_border],
        "power": [_square],
        "reshape": [shorter_reshape, product_of_rows],
        "transpose": [merge_transposes],
        "wrapping_sum": [_plain_sum],
        ANY_OP: [fold, deduplication()],
    }
