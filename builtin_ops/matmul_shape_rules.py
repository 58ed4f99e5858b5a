"""Shape rules for matmul.cc."""

from oarlock.sizes import Shape, broadcast


def matmul(a: Shape, b: Shape, transpose_a: bool, transpose_b: bool) -> Shape:
    rows = [a[-1 if transpose_a else -2]] if len(a) > 1 else []
    columns = [b[-2 if transpose_b else -1]] if len(b) > 1 else []
    return (*broadcast(a[:-2], b[:-2]), *rows, *columns)
