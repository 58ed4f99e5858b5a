"""Shape rules for quantization.cc."""

from oarlock.sizes import Shape


def dynamic_quantize(x: Shape, per_row: bool) -> tuple[Shape, Shape]:
    grid = (*x[:-1], 1) if per_row else ()
    return grid, grid
