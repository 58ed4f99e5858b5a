"""Shape rules for movement.cc."""

import itertools
from collections.abc import Iterable
from typing import Any

from oarlock.sizes import UNKNOWN, Shape, broadcast, is_known, minimum


def _with(x: Shape, axis: int, size: Any) -> Shape:
    y = list(x)
    y[axis] = size
    return y


def gather(x: Shape, indices: Shape, axis: int) -> Shape:
    axis = range(len(x))[axis]
    return (*x[:axis], *indices, *x[axis + 1 :])


def slice(x: Shape, starts: Shape, ends: Shape, axes: Shape, steps: Shape) -> Shape:
    if axes is None:
        axes = UNKNOWN if starts is UNKNOWN else range(len(starts))
    if not is_known(axes):
        return [UNKNOWN] * len(x)
    for i, axis in enumerate(axes):
        step = 1 if steps is None else steps[i]
        x = _with(x, axis, _sliced(x[axis], starts[i], ends[i], step))
    return x


def _sliced(size: Any, start: Any, end: Any, step: Any) -> Any:
    if not is_known((size, start, step)) or step < 1:
        return UNKNOWN
    if is_known(end):
        return len(range(size)[start:end:step])
    return minimum(end, size) if (start, step) == (0, 1) else UNKNOWN


def concat(xs: list[Shape], axis: int) -> Shape:
    columns = list(zip(*(x for x in xs if x is not UNKNOWN), strict=True))
    y = [next(filter(is_known, column), column[0]) for column in columns]
    return _with(y, axis, sum(x[axis] for x in xs)) if y else UNKNOWN


def split(x: Shape, sizes: Shape, axis: int, parts: int | None) -> Iterable[Shape]:
    if sizes is None and parts and is_known(n := x[axis]):
        each = -(-n // parts)
        sizes = (max(0, min(each, n - i * each)) for i in range(parts))
    elif sizes is None or sizes is UNKNOWN:
        sizes = itertools.repeat(UNKNOWN)
    return (_with(x, axis, size) for size in sizes)


def pad(x: Shape, pads: Shape, axes: Shape) -> Shape:
    if not is_known(axes):
        return [UNKNOWN] * len(x)
    axes = range(len(x)) if axes is None else axes
    for i, axis in enumerate(axes):
        x = _with(x, axis, x[axis] + (pads[i] + pads[len(axes) + i]))
    return x


def tile(x: Shape, reps: Shape) -> Shape:
    return [a * b for a, b in itertools.zip_longest(x[::-1], reps[::-1], fillvalue=1)][::-1]


def broadcast_to(x: Shape, shape: Shape, multidirectional: bool) -> Shape:
    return broadcast(x, shape) if multidirectional else shape
