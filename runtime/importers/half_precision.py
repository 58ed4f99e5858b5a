"""Imports a model of 16-bit floats so that it computes in float32 from one op to the next.

Rounding after each op would destroy it: the square of 256 is already beyond float16. So a built-in
op's result has the dtype that the model gives it, but the next built-in op reads the float32 value
behind it. Only the model's outputs and other libraries' ops read the rounded one. Weights stay in
16 bits, behind a cast that the passes fold.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.builtin_ops import catalog
from oarlock.op_registry import dtypes
from oarlock.runtime.ir.builder import Builder, bind
from oarlock.runtime.ir.graph import Graph, Spec
from oarlock.runtime.ir.schemas import builtin_name, schema_of
from oarlock.runtime.ir.values import Value, is_half, tensors, variable_dtype

_CAST = f"{catalog.LIBRARY}.cast"
# These families take any dtype, so a lookup in a table of weights need not widen the table.
_MOVING = ("movement", "shapes", "transpose")


class ModelBuilder(Builder):
    """A builder whose built-in ops all take float16 and bfloat16."""

    def __init__(self) -> None:
        super().__init__()
        self._widened: dict[Value, Value] = {}
        self._unrounded: dict[Value, Value] = {}

    def call(self, op: str, /, *args: Any, list_size: int = 0, **kwargs: Any) -> Any:
        name = builtin_name(op)
        if not name or not _halves([*args, *kwargs.values()]):
            return super().call(op, *args, list_size=list_size, **kwargs)
        schema = schema_of(op)
        given = bind(op, schema, args, kwargs)
        if name == "cast":
            return self._cast(self._value(given["x"]), given["to"])
        is_rounded = all(map(self.is_rounded, _halves([*given.values()])))
        if is_rounded and catalog.entries()[name].family in _MOVING and name != "arange":
            return super().call(op, list_size=list_size, **given)

        names = [param.name for param in schema.inputs if param.kind in ("tensor", "shape")]
        wide = {param: self.widened(given[param]) for param in names if param in given}
        returned = super().call(op, list_size=list_size, **given | wide)
        outputs = [param for param in schema.outputs if not param.saved]
        # A rule's own arrays have no say in what dtype the model gives a result.
        models = {param: x for param, x in given.items() if not isinstance(x, np.ndarray)}
        results = []
        for param, y in zip(outputs, returned if len(outputs) > 1 else [returned], strict=True):
            dtype = None if param.dtype else variable_dtype(schema, param.variable, models or given)
            parts = [self.converted(x, dtype) if is_half(dtype) else x for x in tensors(y)]
            results.append(parts if param.is_list else parts[0])
        return tuple(results) if len(outputs) > 1 else results[0]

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
            wide.shape = x.shape  # An importer may have learnt more of it since.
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

    def finish(self, outputs: Sequence[tuple[Spec, Value]]) -> Graph:
        """Leaves out each rounding that nothing reads. The float32 value then has its name."""
        read = {x for call in self._calls for xs in call.inputs.values() for x in tensors(xs)}
        unread = self._unrounded.keys() - read - {value for _, value in outputs}
        for narrow, wide in self._unrounded.items():
            if narrow in unread:
                wide.name = wide.name or narrow.name
        self._calls = [x for x in self._calls if x.op != _CAST or x.outputs["y"] not in unread]
        self._widened, self._unrounded = {}, {}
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


def _halves(arguments: list[Any]) -> list[Any]:
    parts = (x for part in arguments for x in (part if isinstance(part, list | tuple) else [part]))
    return [x for x in parts if isinstance(x, Value | np.ndarray) and is_half(x.dtype)]
