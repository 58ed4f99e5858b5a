"""What a traced function gets in place of an array."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from oarlock.runtime.ir.graph import Array
from oarlock.runtime.ir.values import Recorder, Value, operator_for
from oarlock.runtime.tracing.dynamic_dims import RANK


class Traced(Value):
    """A value that has an example, and acts as an array whose data only ops may read."""

    dtype: np.dtype[Any]

    def __init__(self, builder: Recorder, example: Array, name: str) -> None:
        super().__init__(builder, example.dtype, name)
        del self.sizes, self.items  # Nothing is inferred, and `items` would pass for a mapping's.
        self.example = example
        self.read_axes: set[int] = set()
        """Whose sizes the function has read, and so may have built into the graph, and RANK."""

    @property
    def ndim(self) -> int:
        """The example's. It can follow from sizes, as after `squeeze`."""
        self.read_axes.add(RANK)
        return self.example.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        """The example's. A size that is read from it is no longer dynamic."""
        return _WatchedShape(_Size(self, axis) for axis in range(self.ndim))

    @property
    def size(self) -> int:
        """The example's. No size is dynamic afterwards."""
        self.read_axes.update(range(self.ndim))
        return self.example.size

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("trace: a value of no dims has no len()")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<traced {self.dtype} of rank {self.example.ndim}>"

    def __copy__(self) -> Traced:
        return self

    def __deepcopy__(self, memo: object) -> Traced:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"trace: a traced value has no {name}: pass it to an op of ol.ops")

    def _operate(self, builtin: str, *operands: Any) -> Any:
        typed = [self._scalar(x) if type(x) in (bool, int, float, complex) else x for x in operands]
        if builtin == "divide" and self.dtype.kind in "iub":
            raise TypeError(f"trace: / on {self.dtype} would need a cast, and ops never cast")
        return super()._operate(builtin, *typed)

    def _scalar(self, number: complex) -> Array:
        if np.result_type(self.dtype, number) != self.dtype:
            raise TypeError(f"trace: {number} is no {self.dtype}, and ops never cast")
        return np.array(number, self.dtype)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "trace: only ops can read a traced value's data, or the graph would miss the step: "
            "use ol.ops, or make an op of the code with ol.define"
        )

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "trace: Python's control flow cannot depend on a traced value, or the graph would hold "
            "one branch for all data: only ops can read it, such as ol.ops.where"
        )

    __array__ = __float__ = __index__ = __getitem__ = __setitem__ = __iter__ = _refuse
    __eq__ = __ne__ = _refuse
    __lt__, __le__ = operator_for("less"), operator_for("less_equal")
    __gt__, __ge__ = operator_for("greater"), operator_for("greater_equal")
    __hash__ = object.__hash__


def _of_size(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda size, *args: function(size.__index__(), *args)


class _Size:
    """A size that notes when it is read. It is no int, since C code reads an int unnoticed."""

    def __init__(self, value: Traced, axis: int) -> None:
        self._value, self._axis = value, axis

    def __index__(self) -> int:
        self._value.read_axes.add(self._axis)
        return int(self._value.example.shape[self._axis])

    __eq__, __ne__ = _of_size(operator.eq), _of_size(operator.ne)
    __lt__, __le__ = _of_size(operator.lt), _of_size(operator.le)
    __gt__, __ge__ = _of_size(operator.gt), _of_size(operator.ge)
    __hash__, __bool__ = _of_size(hash), _of_size(bool)
    __repr__, __format__ = _of_size(repr), _of_size(format)


class _WatchedShape(tuple[Any, ...]):
    """A tuple of `_Size`. Whatever takes items out of it gets ints."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return tuple(map(int, part)) if isinstance(part, tuple) else int(part)

    def __iter__(self) -> Iterator[int]:
        return map(int, super().__iter__())

    def __add__(self, other: Any) -> Any:
        return self[:] + other

    def __radd__(self, other: Any) -> Any:
        return other + self[:] if isinstance(other, tuple) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        return self[:] * other

    def __rmul__(self, other: Any) -> Any:
        return other * self[:]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self[:],)
