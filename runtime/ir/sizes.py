"""Sizes that only a run knows, followed far enough to prove two of them equal.

Adding a residual inside a convolution is right only if neither side is broadcast, for any input.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TypeAlias

_MOST_PARTS = 8


class Unknown:
    """A size. Two are known to be equal when they are the same object."""

    __slots__ = (
        "base",
        "divisor",
        "factors",
        "multiple",
        "offset",
        "parts",
        "products",
        "relatives",
    )

    def __init__(self, parts: frozenset[Unknown] = frozenset()) -> None:
        self.base, self.offset, self.divisor = self, 0, 1
        """It is `(base + offset) // divisor`."""
        self.relatives = {(0, 1): self}
        """The sizes of which this is the base, by offset and divisor."""
        self.parts = parts or frozenset([self])
        """It is the broadcast of these."""
        self.multiple = 1
        self.factors: tuple[Unknown, ...] = (self,)
        """It is `multiple` times the product of these."""
        self.products: dict[tuple[int, tuple[Unknown, ...]], Unknown] = {}
        """The sizes of which this is the first factor."""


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
    columns = zip_longest(*[shape[::-1] for shape in shapes], fillvalue=1)
    return tuple(map(_widest, columns))[::-1]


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
    size = exact_quotient(factors, divisors)
    return Unknown() if size is None else size


def exact_quotient(factors: Sequence[Size], divisors: Sequence[Size]) -> Size | None:
    """The same, or None unless it is a whole number for every input."""
    (above, left), (below, cancelled) = _factored(factors), _factored(divisors)
    for size in cancelled:
        if size not in left:
            return None
        left.remove(size)
    if below <= 0 or above < 0 or above % below or len(left) > _MOST_PARTS:
        return None
    multiple = above // below
    if not left or not multiple:
        return multiple
    if multiple == len(left) == 1:
        return left[0]
    key = (multiple, tuple(sorted(left, key=id)))
    products = key[1][0].products
    if key not in products:
        made = products[key] = Unknown()
        made.multiple, made.factors = key
    return products[key]


def _factored(sizes: Sequence[Size]) -> tuple[int, list[Unknown]]:
    multiple = 1
    unknowns: list[Unknown] = []
    for size in sizes:
        if isinstance(size, int):
            multiple *= size
        else:
            multiple *= size.multiple
            unknowns += size.factors
    return multiple, unknowns
