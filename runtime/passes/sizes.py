"""Sizes that only a run knows, followed far enough to prove two of them equal.

Adding a residual inside a convolution is right only if neither side is broadcast, for any input.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TypeAlias

_MOST_PARTS = 8


class Unknown:
    """A size. Two are known to be equal when they are the same object."""

    __slots__ = ("base", "divisor", "offset", "parts", "relatives")

    def __init__(self, parts: frozenset[Unknown] = frozenset()) -> None:
        self.base, self.offset, self.divisor = self, 0, 1
        """It is `(base + offset) // divisor`."""
        self.relatives = {(0, 1): self}
        """The sizes of which this is the base, by offset and divisor."""
        self.parts = parts or frozenset([self])
        """It is the broadcast of these."""


Size: TypeAlias = int | Unknown
Sizes: TypeAlias = tuple[Size, ...]


def scaled(size: Size, offset: int, divisor: int) -> Size:
    """`(size + offset) // divisor`, for a positive divisor."""
    if isinstance(size, int):
        return (size + offset) // divisor
    # ((s + a) // d + b) // e = (s + a + b d) // (d e)
    base, key = size.base, (size.offset + offset * size.divisor, size.divisor * divisor)
    if key not in base.relatives:
        made = base.relatives[key] = Unknown()
        made.base, (made.offset, made.divisor) = base, key
    return base.relatives[key]


def broadcast(shapes: Iterable[Sizes]) -> Sizes:
    """numpy's rule, for shapes that obey it."""
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(_widest(column) for column in columns)[::-1]


def _widest(sizes: Sequence[Size]) -> Size:
    if len(distinct := set(sizes) - {1}) <= 1:
        return distinct.pop() if distinct else 1
    unknowns = [size for size in sizes if isinstance(size, Unknown)]
    known = next((size for size in sizes if isinstance(size, int) and size != 1), 1)
    if known != 1:
        return known
    parts = frozenset().union(*(size.parts for size in unknowns))
    covering = next((size for size in unknowns if size.parts == parts), None)
    return covering or (Unknown(parts) if len(parts) <= _MOST_PARTS else Unknown())


def quotient(factors: Sequence[Size], divisors: Sequence[Size] = ()) -> Size:
    """The product of the factors over that of the divisors."""
    above, below = (math.prod(n for n in ns if isinstance(n, int)) for ns in (factors, divisors))
    left = Counter(size for size in factors if isinstance(size, Unknown))
    left.subtract(size for size in divisors if isinstance(size, Unknown))
    if below > 0 and not -left:
        if not +left:
            return above // below
        if left.total() == 1 and above == below:
            return next(left.elements())
    return Unknown()
