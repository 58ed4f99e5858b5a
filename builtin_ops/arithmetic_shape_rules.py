"""Shape rules for arithmetic.cc."""

from oarlock.sizes import Shape, broadcast


def elementwise(x: Shape, others: list[Shape]) -> Shape:
    return broadcast(x, *others)
