"""Shape rules for reduction.cc."""

from oarlock.sizes import Shape


def mean(x: Shape, axes: list[int] | None, keepdims: bool) -> Shape:
    if axes is None:
        return [1] * len(x) if keepdims else ()
    reduced = {range(len(x))[axis] for axis in axes}
    return [1 if i in reduced else n for i, n in enumerate(x) if keepdims or i not in reduced]


def argmax(x: Shape, axis: int | None, keepdims: bool) -> Shape:
    return mean(x, None if axis is None else [axis], keepdims)


sum = wrapping_sum = max = min = mean
argmin = argmax
