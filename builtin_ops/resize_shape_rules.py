"""Shape rules for resize.cc."""

from oarlock.sizes import UNKNOWN, Shape, is_known


def resize(x: Shape, scales: Shape, axes: list[int] | None, roi: Shape) -> Shape:
    y = list(x)
    has_scales = scales is not None and is_known(scales) and roi is None
    for i, axis in enumerate(range(len(x)) if axes is None else axes):
        if not (has_scales and scales[i] == 1):
            y[axis] = UNKNOWN
    return y
