"""Shape rules for transpose.cc."""

from oarlock.sizes import Shape


def transpose(x: Shape, perm: list[int] | None) -> Shape:
    return x[::-1] if perm is None else [x[axis] for axis in perm]
