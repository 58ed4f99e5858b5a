"""Questions about an operation's operands that the passes share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from oarlock.runtime.ir.values import Operation, Value

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
COMMUTATIVE = ("add", "equal", "logical_and", "logical_or", "maximum", "minimum", "multiply")


def is_float(x: Value) -> bool:
    """Whether it is known to have one of the dtypes that every fused op takes."""
    return x.dtype is not None and x.dtype in _FLOATS


def is_bare(product: Operation) -> bool:
    """Whether a convolution or a matmul has nothing fused into it."""
    extras = product.arguments.get("scale", 1) != 1 or product.arguments.get("shift")
    return len(product.reads) == 2 and product["activation"] == "none" and not extras


def from_front(axes: Sequence[int] | None, rank: int | None) -> list[int] | None:
    """The axes, none of them negative. None if they are unknown, repeated or out of range."""
    if axes is None or rank is None or (axes and not -rank <= min(axes) <= max(axes) < rank):
        return None
    counted = [axis % rank for axis in axes]
    return counted if len(set(counted)) == len(counted) else None


def permutation(transpose: Operation) -> list[int] | None:
    """A transpose's `perm` written out. None if that takes an unknown rank, or is not valid."""
    perm, rank = transpose["perm"], transpose["x"].ndim
    if perm is None:
        return None if rank is None else list(range(rank))[::-1]
    return from_front(perm, len(perm)) if rank in (None, len(perm)) else None


def operand_pairs(call: Operation) -> Iterator[tuple[Value, Value]]:
    """A binary op's operands, and then the other way round if that is the same."""
    yield call["a"], call["b"]
    if call.builtin in COMMUTATIVE:
        yield call["b"], call["a"]


def scalar(constant: Value, x: Value) -> float | None:
    """The value of a constant that is one real number, and adds no dim to `x`."""
    array = constant.array
    if array is None or array.size != 1 or array.ndim > (x.ndim or 0) or array.dtype != x.dtype:
        return None
    return None if array.dtype.kind == "c" else float(array.item())


def is_repeated(x: Value, y: Value) -> bool:
    """Whether `x`, which broadcasts to `y`, has fewer dims or a 1 where `y` has none."""
    if x.sizes is None or y.sizes is None or len(x.sizes) != len(y.sizes):
        return True
    return any(n == 1 and m != 1 for n, m in zip(x.sizes, y.sizes, strict=True))


def per_axis(values: Sequence[int], count: int) -> list[int]:
    """A window's attribute, in which one value may serve all the axes."""
    return list(values) * (count if len(values) == 1 else 1)
