"""A graph in SSA form, while it is built or rewritten: values, and the operations between them.

`Graph` and `Node` are the stored form, in which names stand for values. `Builder` converts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy as np

from oarlock.builtin_ops import catalog
from oarlock.op_registry import locks
from oarlock.op_registry.op import Op
from oarlock.op_registry.schema import Schema
from oarlock.runtime.ir.graph import Array, flat
from oarlock.sizes import Sizes, Symbol

Dims: TypeAlias = tuple[int | None, ...]

MAX_RANK = 16


class Recorder(Protocol):
    """What a value needs of its builder."""

    def call(self, op: str, /, *args: Any, _list_size: int = 0, **kwargs: Any) -> Any:
        """Records a call of the op of this name."""

    def intercept(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records a direct call of an op, such as `ol.ops.relu(value)`."""


def operator_for(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    """The method of a Python operator that calls this built-in."""
    if reflected:
        return lambda self, other: self._operate(name, other, self)
    return lambda self, other: self._operate(name, self, other)


class Value:
    """A symbolic tensor. Ops and Python's operators on it add operations to its builder.

    None stands for what is not known. It has no `<`, since `if x < 0` would always be taken.
    """

    def __init__(
        self, builder: Recorder, dtype: np.dtype[Any] | None = None, name: str | None = None
    ) -> None:
        self.builder, self.dtype, self.name = builder, dtype, name
        self.sizes: Sizes | None = None
        """The shape, in which equal symbols are proven to be equal sizes."""
        self.items: Sizes | None = None
        """The elements of a short integer vector or scalar, such as a shape."""
        self.is_constant = False
        """Whether it depends on no input of the graph. It may still lack its array."""
        self.array: Array | None = None
        self.stored_as: np.dtype[Any] | None = None
        """The 16-bit float that a constant was widened from."""
        self.writer: Operation | None = None
        self.readers = 0
        """Its use count. To the passes, an output of the graph is a use too."""
        self.successor: Value | None = None
        """The value that a pass has replaced it with."""

    @property
    def shape(self) -> Dims | None:
        """The sizes, with None for each that only a run knows."""
        sizes = self.sizes
        return None if sizes is None else tuple([n if isinstance(n, int) else None for n in sizes])

    @property
    def ndim(self) -> int | None:
        return None if self.sizes is None else len(self.sizes)

    @property
    def length(self) -> int | None:
        """The size of a vector."""
        size = self.sizes[0] if self.sizes and len(self.sizes) == 1 else None
        return size if isinstance(size, int) else None

    def set_shape(self, shape: Iterable[int | str | None]) -> None:
        """Takes a declared shape. No feed has to obey the names of dims, so they prove nothing."""
        self.sizes = tuple(Symbol() if isinstance(n, str | None) else int(n) for n in shape)

    def set_array(self, array: Array) -> None:
        """Makes it a constant with these contents."""
        self.array, self.dtype, self.sizes, self.is_constant = array, array.dtype, array.shape, True
        if array.ndim <= 1 and array.size <= 2 * MAX_RANK and array.dtype.kind == "i":
            self.items = tuple(array.ravel().tolist())

    def integers(self) -> list[int] | None:
        """Its elements, if it is a short vector or a scalar, and all are known."""
        known = [item for item in self.items or () if isinstance(item, int)]
        return known if self.items is not None and len(known) == len(self.items) else None

    def written_by(self, *names: str) -> Operation | None:
        """Its writer, if that is one of these built-ins."""
        return self.writer if self.writer and self.writer.builtin in names else None

    def only_from(self, *names: str) -> Operation | None:
        """As `written_by`, for a value that has one reader and so may be fused away."""
        return self.written_by(*names) if self.readers == 1 else None

    def current(self) -> Value:
        """Itself, or its last successor."""
        x = self
        while x.successor is not None:
            x = x.successor
        return x

    def __repr__(self) -> str:
        return f"<value {self.name or 'without a name'}: {self.dtype} {self.shape}>"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("only ops can read a value: use ol.ops, or make an op with ol.define")

    def _oarlock_call(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An op that gets this value as an argument hands the call over."""
        return self.builder.intercept(op, args, kwargs)

    def _operate(self, builtin: str, *operands: Any) -> Any:
        return self.builder.call(f"{catalog.LIBRARY}.{builtin}", *operands)

    __array_priority__ = 100  # numpy's operators then leave `array + value` to this class
    __add__, __radd__ = operator_for("add"), operator_for("add", reflected=True)
    __sub__, __rsub__ = operator_for("subtract"), operator_for("subtract", reflected=True)
    __mul__, __rmul__ = operator_for("multiply"), operator_for("multiply", reflected=True)
    __truediv__, __rtruediv__ = operator_for("divide"), operator_for("divide", reflected=True)
    __matmul__, __rmatmul__ = operator_for("matmul"), operator_for("matmul", reflected=True)
    __pow__, __rpow__ = operator_for("power"), operator_for("power", reflected=True)

    def __neg__(self) -> Any:
        return self._operate("negative", self)

    def __abs__(self) -> Any:
        return self._operate("abs", self)

    def __pos__(self) -> Value:
        return self


Operands: TypeAlias = dict[str, Value | list[Value]]
"""For each of an op's tensor parameters, its value or its list of values."""


@dataclass(eq=False)
class Operation:
    """One call of an op. `call["x"]` is an argument, be it a value, an attribute or the default."""

    op: str
    builtin: str | None
    """The op's name without its library, if it is built in."""
    schema: Schema
    inputs: Operands
    attributes: dict[str, Any]
    outputs: Operands
    name: str
    origin: int
    """The index of the node that it comes from, in the graph that the passes began with."""
    is_live: bool = True

    def __post_init__(self) -> None:
        self.reads, self.writes = flat(self.inputs), flat(self.outputs)

    def __getitem__(self, param: str) -> Any:
        if param in self.inputs:
            return self.inputs[param]
        return self.attributes[param] if param in self.attributes else self.arguments[param]

    @locks.cached_property
    def arguments(self) -> dict[str, Any]:
        """Every parameter's attribute or default."""
        return {param.name: param.default for param in self.schema.inputs} | self.attributes

    def per_output(self, results: dict[str, Any]) -> list[Any]:
        """What is given by the outputs' names, in the order of `writes`."""
        parts = [(results[param], isinstance(y, list)) for param, y in self.outputs.items()]
        return [item for part, is_list in parts for item in (part if is_list else [part])]

    def add_output(self, param: str, y: Value) -> None:
        """Connects an output that was left out, such as one that is saved for the gradient."""
        self.outputs[param], y.writer = y, self
        self.writes.append(y)


def is_half(dtype: np.dtype[Any] | None) -> bool:
    """Whether it is float16 or bfloat16."""
    return dtype is not None and dtype.itemsize == 2 and dtype.kind not in "iu"


def is_float8(dtype: np.dtype[Any]) -> bool:
    """Whether it is float8_e4m3fn or float8_e5m2."""
    return dtype.itemsize == 1 and dtype.kind not in "biu"


def listed(operand: Any) -> list[Any]:
    """The values of a tensor parameter, be it absent, single or a list."""
    return operand if isinstance(operand, list) else [] if operand is None else [operand]


def as_returned(outputs: Iterable[Any]) -> Any:
    """One output alone, and several as a tuple. A list is copied, as the caller may change it."""
    parts = [y[:] if isinstance(y, list) else y for y in outputs]
    return parts[0] if len(parts) == 1 else tuple(parts)
