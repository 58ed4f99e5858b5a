"""Shape rules for normalization.cc."""

from oarlock.sizes import Shape


def batch_norm(x: Shape) -> Shape:
    return x
