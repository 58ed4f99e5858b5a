"""The builder that import rules get. It makes a model of 16-bit floats compute in float32.

Rounding after each op would destroy the result: the square of 256 overflows float16. So a built-in
op's result has the dtype that the model gives it, but the next built-in op reads the float32 value
behind it. Only the model's outputs and other libraries' ops read the rounded one. Weights stay in
16 bits, behind a cast that the passes fold.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.builtin_ops import catalog
from oarlock.op_registry import dtypes
from oarlock.runtime.ir.builder import Builder
from oarlock.runtime.ir.graph import Graph, ModelError, Spec
from oarlock.runtime.ir.schemas import bind, builtin_name, by_output, schema_of
from oarlock.runtime.ir.shape_inference import variable_dtype
from oarlock.runtime.ir.values import Operation, Value, as_returned, is_half, listed

_CAST = f"{catalog.LIBRARY}.cast"
# These families take any dtype, so a lookup in a table of weights need not widen the table.
_MOVING = ("movement", "shapes", "transpose")
# The built-ins move and cast these, but have no arithmetic for them.
_ONLY_MOVED = ("u16", "u32", "u64", "f8e4m3", "f8e5m2", "c64", "c128")
_LARGEST_E5M2 = 57344.0
_ROUNDS_TO_LARGEST_E4M3 = 464.0  # halfway from 448 to the next step, 480; the tie goes to 448


class ModelBuilder(Builder):
    """A builder whose built-in ops all take float16 and bfloat16."""

    def __init__(self) -> None:
        super().__init__()
        self._widened: dict[Value, Value] = {}
        self._unrounded: dict[Value, Value] = {}

    def call(self, op: str, /, *args: Any, _list_size: int = 0, **kwargs: Any) -> Any:
        name = builtin_name(op)
        if name and not (_only_moves(name) or name in ("cast", "where")):
            _require_arithmetic(name, [*args, *kwargs.values()])
        if not name or not _halves([*args, *kwargs.values()]):
            return super().call(op, *args, _list_size=_list_size, **kwargs)
        schema = schema_of(op)
        given = bind(op, schema, args, kwargs)
        if name == "cast":
            return self._cast(self._value(given["x"]), given["to"])
        is_rounded = all(map(self.is_rounded, _halves([*given.values()])))
        if is_rounded and _only_moves(name):
            return super().call(op, _list_size=_list_size, **given)

        names = [param.name for param in schema.inputs if param.kind in ("tensor", "shape")]
        wide = {param: self.widened(given[param]) for param in names if param in given}
        results = by_output(schema, super().call(op, _list_size=_list_size, **given | wide))
        # A rule's own arrays don't decide what dtype the model gives a result.
        models = {param: x for param, x in given.items() if not isinstance(x, np.ndarray)}
        for param in schema.outputs:
            dtype = None if param.dtype else variable_dtype(schema, param.variable, models or given)
            if is_half(dtype) and param.name in results:
                parts = [self.converted(y, dtype) for y in listed(results[param.name])]
                results[param.name] = parts if param.is_list else parts[0]
        return as_returned(results.values())

    def is_rounded(self, x: Any) -> bool:
        """Whether it is a 16-bit float with no float32 behind it: a weight, a feed or a cast."""
        return is_half(x.dtype) and not (isinstance(x, Value) and x in self._unrounded)

    def widened(self, x: Any) -> Any:
        """A 16-bit float, or each in a list, as the float32 that ops read. All else stays."""
        if isinstance(x, list | tuple):
            return [*map(self.widened, x)]
        if not _halves([x]):
            return x
        x = self._value(x)
        if wide := self._unrounded.get(x):
            wide.sizes = x.sizes  # An importer may have learnt more of it since.
            return wide
        if x not in self._widened:
            self._widened[x] = super().call(_CAST, x, "float32")
        return self._widened[x]

    def converted(self, x: Value, dtype: Any) -> Value:
        """`x` in a dtype, for a rule's own needs. Unlike `cast`, it rounds no float to 16 bits."""
        if x.dtype is not None and x.dtype == dtype:
            return x
        if not is_half(np.dtype(dtype)):
            other: Value = self.cast(x, np.dtype(dtype))
            return other
        wide = self.converted(x, np.float32)
        narrow: Value = super().call(_CAST, wide, np.dtype(dtype))
        self._unrounded[narrow] = wide
        return narrow

    def rounded(self, x: Value, dtype: Any) -> Any:
        """`x` in a 16-bit dtype, as the next op will read it too."""
        return self.cast(self.converted(x, np.float32), dtype)

    def to_float8(self, x: Value, dtype: np.dtype[Any], *, saturate: bool) -> Any:
        """With `saturate`, what is too large becomes the largest number; else infinity or NaN.

        `cast` does the first for e4m3, and the second for e5m2.
        """
        is_e4m3 = dtypes.from_numpy(dtype) == "f8e4m3"
        if is_e4m3 == saturate:
            return self.cast(x, dtype)
        x = self.converted(
            x, np.float32 if x.dtype is not None and x.dtype.itemsize < 8 else np.float64
        )
        if saturate:
            return self.cast(self.clip(x, -_LARGEST_E5M2, _LARGEST_E5M2), dtype)
        overflows = self.greater(self.abs(x), _ROUNDS_TO_LARGEST_E4M3)
        return self.cast(self.where(overflows, np.nan, x), dtype)

    def finish(self, outputs: Sequence[tuple[Spec, Value]]) -> Graph:
        """Leaves out each rounding that nothing reads. The float32 value then has its name."""
        results = {value for _, value in outputs}
        for narrow, wide in self._unrounded.items():
            if narrow.writer and not narrow.readers and narrow not in results:
                narrow.writer.is_live, wide.name = False, wide.name or narrow.name
        self._widened, self._unrounded = {}, {}
        _name_after_nodes([call for call in self.operations if call.is_live])
        return super().finish(outputs)

    def _cast(self, x: Value, to: Any) -> Any:
        """Converters to float16 leave casts to the dtype that a value has. Those don't round."""
        if dtypes.parse(to) == dtypes.parse(x.dtype):
            return x
        if dtypes.parse(to) == "f32":
            return self.widened(x)
        return super().call(_CAST, self._unrounded.get(x, x), to)

    def _value(self, x: Any) -> Value:
        return x if isinstance(x, Value) else self.constant(x)


def _name_after_nodes(operations: list[Operation]) -> None:
    """The parts of a model's node are `node/op`, and the values that it lacks `node/value`.

    Checkpoints of imported models store constants under these names.
    """
    sources = [None, *(call.name for call in operations), None]
    for call, before, after in zip(operations, sources, sources[2:], strict=False):
        for x in (*call.reads, *call.writes):
            x.name = x.name or f"{call.name}/value"
        if call.name in (before, after):
            call.name += f"/{call.op.rpartition('.')[2]}"


def _only_moves(builtin: str) -> bool:
    return catalog.entries()[builtin].family in _MOVING and builtin != "arange"


def _require_arithmetic(builtin: str, arguments: list[Any]) -> None:
    for x in _tensors(arguments):
        if x.dtype is not None and _is_only_moved(x.dtype):
            raise ModelError(
                f"the dtype {x.dtype} is not supported by {builtin}: it can only be moved and cast"
            )


@functools.cache
def _is_only_moved(dtype: np.dtype[Any]) -> bool:
    return dtypes.parse(dtype) in _ONLY_MOVED


def _halves(arguments: list[Any]) -> list[Any]:
    return [x for x in _tensors(arguments) if is_half(x.dtype)]


def _tensors(arguments: list[Any]) -> list[Any]:
    parts = (x for part in arguments for x in (part if isinstance(part, list | tuple) else [part]))
    return [x for x in parts if isinstance(x, Value | np.ndarray)]
