"""A graph as the passes see it: each tensor knows its writer, and counts its readers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from oarlock.op_registry import locks
from oarlock.op_registry.schema import Schema
from oarlock.runtime.ir.sizes import Sizes
from oarlock.runtime.ir.values import MAX_RANK, Value

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
"""The dtypes that every fused op takes."""

ELEMENTWISE = (
    *("abs", "cast", "ceil", "clip", "erf", "exp", "floor", "isnan", "log", "logical_not"),
    *("negative", "reciprocal", "sqrt", "tanh"),
    *("gelu", "hard_sigmoid", "hard_swish", "leaky_relu", "relu", "sigmoid", "silu"),
)
BROADCASTING = (
    *("add", "divide", "maximum", "minimum", "multiply", "power", "subtract", "where"),
    *("equal", "greater", "greater_equal", "less", "less_equal"),
    *("logical_and", "logical_or", "logical_xor"),
)


@dataclass(eq=False, repr=False, slots=True)
class Tensor(Value):
    """A value of a graph that is being rewritten. One that a rule makes has no name at first."""

    writer: Call | None = None
    readers: int = 0
    """Each read by a call counts, and so does being an output of the graph."""
    successor: Tensor | None = None
    """What has taken its place."""
    sizes: Sizes | None = None
    items: Sizes | None = None
    """The elements of a short integer vector or scalar, such as a shape."""
    stored_as: np.dtype[Any] | None = None
    """The 16-bit float that a constant was widened from."""

    def written_by(self, *names: str) -> Call | None:
        """Its writer, if that is one of these built-ins."""
        return self.writer if self.writer and self.writer.builtin in names else None

    def only_from(self, *names: str) -> Call | None:
        """As `written_by`, for a tensor that has one reader and so may be fused away."""
        return self.written_by(*names) if self.readers == 1 else None

    def integers(self) -> list[int] | None:
        """Its elements, if it is a short vector or a scalar, and all are known."""
        known = [item for item in self.items or () if isinstance(item, int)]
        return known if self.items is not None and len(known) == len(self.items) else None


Tensors: TypeAlias = dict[str, Tensor | list[Tensor]]


@dataclass(eq=False)
class Call:
    """A node. `call["x"]` is an argument, be it a tensor, an attribute or the default."""

    op: str
    builtin: str | None
    schema: Schema
    inputs: Tensors
    attributes: dict[str, Any]
    outputs: Tensors
    name: str
    origin: int
    """The place in the first graph of the node that it stands for, whose name it has."""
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


def flat(tensors: Mapping[str, Tensor | list[Tensor]]) -> list[Tensor]:
    """The tensors of these parameters, in order."""
    return [x for part in tensors.values() for x in (part if isinstance(part, list) else (part,))]


def items_of(array: np.ndarray[Any, Any]) -> Sizes | None:
    """A constant's `Tensor.items`."""
    is_short = array.dtype.kind == "i" and array.ndim <= 1 and array.size <= 2 * MAX_RANK
    return tuple(array.ravel().tolist()) if is_short else None


def from_front(axes: Sequence[int] | None, rank: int | None) -> list[int] | None:
    """The axes, none of them negative. None if they are unknown, repeated or out of range."""
    if axes is None or rank is None or (axes and not -rank <= min(axes) <= max(axes) < rank):
        return None
    counted = [axis % rank for axis in axes]
    return counted if len(set(counted)) == len(counted) else None


def permutation(transpose: Call) -> list[int] | None:
    """A transpose's `perm` written out. None if that takes an unknown rank, or is not valid."""
    perm, rank = transpose["perm"], transpose["x"].ndim
    if perm is None:
        return None if rank is None else list(range(rank))[::-1]
    return from_front(perm, len(perm)) if rank in (None, len(perm)) else None


def operand_pairs(call: Call) -> Iterator[tuple[Tensor, Tensor]]:
    """A binary op's operands, and then the other way round if that is the same."""
    yield call["a"], call["b"]
    if call.builtin in ("add", "multiply"):
        yield call["b"], call["a"]


def scalar(constant: Tensor, x: Tensor) -> float | None:
    """The value of a constant that is one number, and adds no dim to `x`."""
    array = constant.array
    if array is None or array.size != 1 or array.ndim > (x.ndim or 0) or array.dtype != x.dtype:
        return None
    return float(array.item())


def is_repeated(x: Tensor, y: Tensor) -> bool:
    """Whether `x`, which broadcasts to `y`, has fewer dims or a 1 where `y` has none."""
    if x.sizes is None or y.sizes is None or len(x.sizes) != len(y.sizes):
        return True
    return any(n == 1 and m != 1 for n, m in zip(x.sizes, y.sizes, strict=True))


def per_axis(values: Sequence[int], count: int) -> list[int]:
    """A window's attribute, in which one value may serve all the axes."""
    return list(values) * (count if len(values) == 1 else 1)
