"""Shape rules for shapes.cc."""

import math
from typing import Any

from oarlock.sizes import UNKNOWN, Shape, Symbol, is_known


def reshape(x: Shape, shape: Shape, allowzero: bool) -> Shape:
    if is_known(shape) and min(shape, default=1) > 0:
        return shape
    count = UNKNOWN if x is UNKNOWN else math.prod(x)
    if len(shape) == 1 and count is not UNKNOWN:
        return (count,)
    y = [n if allowzero else _unless_zero(x, count, shape, i) for i, n in enumerate(shape)]
    for i, n in enumerate(y):
        if n is not UNKNOWN and n == -1:
            y[i] = count // math.prod(y[:i] + y[i + 1 :])
    return y


def _unless_zero(x: Shape, count: Any, shape: Shape, axis: int) -> Any:
    """A 0 stands for the size that `x` has there, and a symbol may turn out to be 0."""
    if is_known(size := shape[axis]):
        return size or x[axis]
    if x is UNKNOWN or size is UNKNOWN:
        return UNKNOWN
    if axis >= len(x) or (isinstance(x[axis], Symbol) and {*size.factors} <= {*x[axis].factors}):
        return size
    # If it is 0, `x` is empty. The call then fails, unless a -1 or a second 0 empties the result.
    # The second 0 is the exception in docs/passes.md.
    is_refused = count // size is not UNKNOWN and all(n is not UNKNOWN and n != -1 for n in shape)
    return size if is_refused else UNKNOWN


def squeeze(x: Shape, axes: Shape) -> Shape:
    if axes is None:
        return [n for n in x if n != 1] if is_known(x) else UNKNOWN
    if not is_known(axes):
        return [UNKNOWN] * (len(x) - len(axes))
    dropped = {range(len(x))[axis] for axis in axes}
    return [n for i, n in enumerate(x) if i not in dropped]


def expand_dims(x: Shape, axes: Shape) -> Shape:
    y, rank = list(x), len(x) + len(axes)
    if not is_known(axes):
        return [UNKNOWN if x else 1] * rank
    for axis in sorted(range(rank)[axis] for axis in axes):
        y.insert(axis, 1)
    return y


def flatten(x: Shape, start: int, stop: int | None) -> Shape:
    start, stop, _ = slice(start, stop).indices(len(x))
    return (*x[:start], math.prod(x[start:stop]), *x[max(start, stop) :])


def shape(x: Shape, start: int, stop: int | None) -> Shape:
    return (UNKNOWN if x is UNKNOWN else len(x[start:stop]),)


def full(shape: Shape) -> Shape:
    return shape


def arange(start: Any, stop: Any, step: Any) -> Shape:
    is_count = is_known((start, step)) and start == 0 and step in (None, 1)
    return (stop if is_count and not is_known(stop) else UNKNOWN,)
