"""Calls a reference, and puts what it returns in the shape of an op's results."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
import tracemalloc
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from oarlock.checker.arrays import (
    Arguments,
    Array,
    Tensors,
    flatten,
    is_float,
    name_of,
    precision,
    transform,
)
from oarlock.checker.references import Function, domain_of
from oarlock.op_registry import dtypes
from oarlock.op_registry.schema import Param, Schema

# A line of PyTorch on small tensors takes about as long as this many of numpy.
_TORCH_LINE = 3


class Rejected(Exception):
    """The reference raised, or returned what cannot be the op's results. No kernel is at fault."""


class TooSlow(BaseException):
    """The reference has run more lines than allowed. Its own `except Exception` lets this pass."""


class Answer(NamedTuple):
    """The reference's outputs and `mut` inputs."""

    tensors: Tensors
    signals: frozenset[str] = frozenset()
    """What numpy met. See `signals_of`."""


class _Signals(set[str]):
    """Takes numpy's log lines, such as "Warning: invalid value encountered in cast"."""

    def write(self, line: str) -> None:
        words = line.split()
        self.add("cast" if (words[1], words[-1]) == ("invalid", "cast") else words[1])


def torch_bridge(reference: Function) -> Any:
    """The module `torch_bridge` if the reference is written in PyTorch, or else None."""
    if domain_of(reference).framework != "torch":
        return None
    try:
        return importlib.import_module("oarlock.checker.judging.torch_bridge")
    except ImportError as error:
        raise ValueError(f'@ol.reference(framework="torch") needs PyTorch: {error}') from error


def on_arrays(reference: Function) -> Function:
    """The reference, as a function of numpy arrays. Its results stay its own framework's."""
    bridge = torch_bridge(reference)
    return (lambda **arguments: reference(**bridge.to_torch(arguments))) if bridge else reference


def _call(
    schema: Schema, reference: Function, arguments: Arguments, observer: Any
) -> tuple[Arguments, Any]:
    """Copies of the arguments as the reference has left them, and what it returned."""
    copies = transform(arguments, lambda _, x: x.copy())
    if not (bridge := torch_bridge(reference)):
        return copies, reference(**copies)
    sizes = {precision(x.dtype) for x in flatten(copies).values() if is_float(x.dtype)}
    is_double = not sizes or 8 in sizes
    tensors = bridge.to_torch(copies)
    try:
        with bridge.default_dtype(np.dtype("f8" if is_double else "f4")), observer:
            returned = reference(**tensors)
    except RuntimeError as error:
        # A reference that names a dtype, as in `x.float() @ w`, cannot mix it with float64.
        if 8 not in sizes or "double" not in str(error).lower():
            raise
        return _call(schema, reference, _in_single_precision(schema, arguments), observer)
    return copies, bridge.to_numpy(returned)


def _in_single_precision(schema: Schema, arguments: Arguments) -> Arguments:
    """8-bit floats that the schema names get their own dtype, which is only for storage."""

    def narrow(label: str, x: Array) -> Array:
        declared = dtypes.to_numpy(schema.params[name_of(label)].dtype or "f32")
        if not is_float(x.dtype):
            return x
        single = np.complex64 if x.dtype.kind == "c" else np.float32
        return x.astype(declared if declared.itemsize == 1 and is_float(declared) else single)

    return transform(arguments, narrow)


def signals_of(
    schema: Schema, reference: Function, arguments: Arguments, answer: Answer
) -> set[str]:
    """What the answer met: "divide", "overflow", "underflow", "invalid", or an invalid "cast".

    PyTorch tells nothing, so there it takes another, slower call.
    """
    if not (bridge := torch_bridge(reference)):
        return set(answer.signals)
    observer = bridge.Observer()
    with contextlib.suppress(Rejected):
        ask(schema, reference, arguments, observer)
    return {*observer.signals, *answer.signals}


def peak_bytes(schema: Schema, reference: Function, arguments: Arguments) -> float:
    """The memory that the reference needs, which numpy reports to tracemalloc."""
    bridge = torch_bridge(reference)
    observer = bridge and bridge.Observer()
    with contextlib.ExitStack() as stack:
        if not tracemalloc.is_tracing():
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        try:
            ask(schema, reference, arguments, observer)
        except Rejected as error:
            if isinstance(error.__cause__, MemoryError):
                return float("inf")
        traced = tracemalloc.get_traced_memory()[1] - before
    return float(2 * observer.most_bytes if observer else traced)


def ask(schema: Schema, reference: Function, arguments: Arguments, observer: Any = None) -> Answer:
    """Calls the reference on copies. Raises Rejected."""
    torch_bridge(reference)  # A missing PyTorch is no fault of this input's.
    observer = observer or contextlib.nullcontext()
    signals = _Signals()
    try:
        with (
            np.errstate(all="log", call=signals),
            warnings.catch_warnings(action="ignore"),
        ):
            copies, returned = _call(schema, reference, arguments, observer)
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
            tensors[param.name] = _numbers(param, value)
        elif isinstance(value, list | tuple | np.ndarray):
            tensors |= {f"{param.name}[{i}]": _numbers(param, x) for i, x in enumerate(value)}
        else:
            raise Rejected(f"it returned {type(value).__name__} for {param.name}, expected a list")
    return Answer(tensors, frozenset(signals))


def _numbers(param: Param, value: Any) -> Array:
    name = param.name
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O" and value is not None:
            array = array.astype(_dtype_for(array))
    except (TypeError, ValueError, OverflowError) as error:
        raise Rejected(f"what it returned for {name} is not an array: {error}") from error
    is_real = param.dtype is not None and dtypes.INFO[param.dtype].kind != "c"
    if array.dtype.kind in "OSU" or (is_real and array.dtype.kind == "c"):
        raise Rejected(f"it returned {value!r:.60} for {name}, expected {'real ' * is_real}numbers")
    return array.astype(np.float32) if is_float(array.dtype) and array.itemsize < 4 else array


def _dtype_for(objects: Array) -> type:
    """The dtype that holds Python's numbers best."""
    if all(isinstance(x, int | np.integer) for x in objects.flat):
        for dtype in (np.int64, np.uint64):
            if all(np.iinfo(dtype).min <= x <= np.iinfo(dtype).max for x in objects.flat):
                return dtype
    return np.complex128 if any(isinstance(x, complex) for x in objects.flat) else np.float64


@contextlib.contextmanager
def counting_lines(reference: Function, limit: int) -> Iterator[list[int]]:
    """Counts the lines run in the reference's file, into the list's one item. Raises TooSlow.

    Unlike a time, the count is the same in every run, and so is the choice of inputs it steers.
    """
    file = getattr(getattr(inspect.unwrap(reference), "__code__", None), "co_filename", None)
    count, step = [0], _TORCH_LINE if torch_bridge(reference) else 1

    def on_line(*_: Any) -> Any:
        count[0] += step
        if count[0] > limit:
            raise TooSlow
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename == file else None)
    try:
        yield count
    finally:
        sys.settrace(previous)
