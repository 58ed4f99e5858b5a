"""Calls a reference, and puts what it returns in the shape of an op's results."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from oarlock.checker.arrays import Arguments, Array, Tensors, is_float, transform
from oarlock.checker.references import Function
from oarlock.op_registry.schema import Schema


class Rejected(Exception):
    """The reference raised, or returned what cannot be the op's results. No kernel is at fault."""


class TooSlow(BaseException):
    """The reference has run more lines than allowed. Its own `except Exception` lets this pass."""


class Answer(NamedTuple):
    """The reference's outputs and `mut` inputs."""

    tensors: Tensors
    signals: frozenset[str] = frozenset()
    """What numpy met: "divide", "overflow", "underflow", "invalid", or an invalid "cast"."""


class _Signals(set[str]):
    """Takes numpy's log lines, such as "Warning: invalid value encountered in cast"."""

    def write(self, line: str) -> None:
        words = line.split()
        self.add("cast" if (words[1], words[-1]) == ("invalid", "cast") else words[1])


def ask(schema: Schema, reference: Function, arguments: Arguments) -> Answer:
    """Calls the reference on copies. Raises Rejected."""
    copies = transform(arguments, lambda _, x: x.copy())
    signals = _Signals()
    try:
        with (
            np.errstate(all="log", call=signals),
            warnings.catch_warnings(action="ignore"),
        ):
            returned = reference(**copies)
    except Exception as error:
        raise Rejected(f"{type(error).__name__}: {error}") from error

    results = {param: copies[param.name] for param in schema.inputs if param.mut}
    visible = [param for param in schema.outputs if not param.saved]
    lone = len(visible) == 1 and (
        len(schema.outputs) == 1 or not isinstance(returned, tuple) or visible[0].is_list
    )
    if lone and not (isinstance(returned, tuple) and len(returned) == 1 and not visible[0].is_list):
        returned = (returned,)
    if visible:
        counts = len(visible), len(schema.outputs)
        count = len(returned) if isinstance(returned, tuple | list) else 1
        if not isinstance(returned, tuple | list) or count not in counts:
            names = ", ".join(param.name for param in visible)
            raise Rejected(f"it returned {count} value(s), expected a tuple of {names}")
        named = visible if count == len(visible) else schema.outputs
        results.update(zip(named, returned, strict=True))

    tensors = {}
    for param, value in results.items():
        if value is None and param.optional:
            continue
        if not param.is_list:
            tensors[param.name] = _numbers(param.name, value)
        elif isinstance(value, list | tuple | np.ndarray):
            tensors |= {f"{param.name}[{i}]": _numbers(param.name, x) for i, x in enumerate(value)}
        else:
            raise Rejected(f"it returned {type(value).__name__} for {param.name}, expected a list")
    return Answer(tensors, frozenset(signals))


def _numbers(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O" and value is not None:
            whole = all(
                isinstance(x, int | np.integer) and -(2**63) <= x < 2**63 for x in array.flat
            )
            array = array.astype(np.int64 if whole else np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise Rejected(f"what it returned for {name} is not an array: {error}") from error
    if array.dtype.kind in "OSUc":
        raise Rejected(f"it returned {value!r:.60} for {name}, expected real numbers")
    return array.astype(np.float32) if is_float(array.dtype) and array.itemsize < 4 else array


@contextlib.contextmanager
def counting_lines(reference: Function, limit: int) -> Iterator[list[int]]:
    """Counts the lines run in the reference's file, into the list's one item. Raises TooSlow.

    Unlike a time, the count is the same in every run, and so is the choice of inputs it steers.
    """
    file = getattr(getattr(reference, "__code__", None), "co_filename", None)
    count = [0]

    def on_line(*_: Any) -> Any:
        count[0] += 1
        if count[0] > limit:
            raise TooSlow
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename == file else None)
    try:
        yield count
    finally:
        sys.settrace(previous)
