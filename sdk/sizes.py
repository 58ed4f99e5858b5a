"""Symbolic sizes: those that only a run knows, followed far enough to prove two of them equal.

Adding a residual inside a convolution is right only if neither side is broadcast, for any input.
Shape rules compute with these; docs/passes.md says how to write one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NoReturn, TypeAlias

__all__ = ["UNKNOWN", "Shape", "broadcast", "is_known", "minimum"]

_MOST_PARTS = 8


class Undecided(Exception):
    """A shape rule has asked what only a run can answer, and so gives up."""


class _Opaque:
    """Arithmetic on it gives UNKNOWN, and a decision raises Undecided."""

    __slots__ = ()

    def _unknown(self, *_: Any) -> Any:
        return UNKNOWN

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, UNKNOWN

    def _undecided(self, *_: Any) -> NoReturn:
        raise Undecided

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _unknown
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _unknown
    __pow__ = __rpow__ = __floor__ = __ceil__ = __round__ = __lshift__ = __rshift__ = _unknown
    __lt__ = __le__ = __gt__ = __ge__ = __index__ = __float__ = _undecided


class _Unknown(_Opaque):
    """A number, or a sequence of numbers, of which nothing is known."""

    __slots__ = ()
    __getitem__ = _Opaque._unknown
    __eq__ = __ne__ = __bool__ = __len__ = __iter__ = __contains__ = _Opaque._undecided
    __hash__ = _Opaque._undecided

    def __repr__(self) -> str:
        return "UNKNOWN"


UNKNOWN: Any = _Unknown()
"""Stands for a size, a shape or a `host` value. Test for it with `is`."""


class Symbol(_Opaque):
    """A size. Two are proven equal when they are the same object, which is all that `==` asks."""

    __slots__ = ("base", "derived", "divisor", "factors", "multiple", "offset", "parts")

    def __init__(self, parts: frozenset[Symbol] = frozenset()) -> None:
        self.base, self.offset, self.divisor = self, 0, 1
        """It is `(base + offset) // divisor`."""
        self.multiple = 1
        self.factors: tuple[Symbol, ...] = (self,)
        """It is `multiple` times the product of these."""
        self.parts = parts or frozenset([self])
        """It is 1 exactly if all of these are, as their broadcast is."""
        self.derived: dict[tuple[int, Any], Symbol] = {(0, 1): self}
        """The symbols of which this is the base or the first factor, by what defines them."""

    def __add__(self, other: Any) -> Any:
        return self._scaled(other, 1) if isinstance(other, int) else UNKNOWN

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __mul__(self, other: Any) -> Any:
        if type(other) is int and other == 1:
            return self
        product = exact_quotient((self, other), ()) if isinstance(other, int | Symbol) else None
        return UNKNOWN if product is None else product

    def __floordiv__(self, other: Any) -> Any:
        if isinstance(other, int) and other > 0 and self.multiple == 1:
            return self._scaled(0, other)
        exact = exact_quotient((self,), (other,)) if isinstance(other, int | Symbol) else None
        if exact is not None:
            return exact
        return self._scaled(0, other) if isinstance(other, int) and other > 0 else UNKNOWN

    __radd__, __rmul__ = __add__, __mul__

    def _scaled(self, offset: int, divisor: int) -> Symbol:
        # ((s + a) // d + b) // e = (s + a + b d) // (d e)
        base, key = self.base, (self.offset + offset * self.divisor, self.divisor * divisor)
        if key not in base.derived:
            made = base.derived[key] = Symbol()
            made.base, (made.offset, made.divisor) = base, key
        return base.derived[key]

    def evaluate(self, known: Mapping[Symbol, int]) -> int | None:
        """Its value, if it follows from those of these symbols."""
        if self in known:
            return known[self]
        if self.base is not self:
            base = self.base.evaluate(known)
            return None if base is None else (base + self.offset) // self.divisor
        product = self.multiple
        for factor in self.factors:
            if factor is self or (value := factor.evaluate(known)) is None:
                return None
            product *= value
        return product

    def __repr__(self) -> str:
        return "?"


_OPAQUE_TYPES = {Symbol, _Unknown}

Size: TypeAlias = int | Symbol
Sizes: TypeAlias = tuple[Size, ...]
Shape: TypeAlias = Any
"""To a shape rule: a sequence of sizes, any of which may be UNKNOWN, or UNKNOWN for a whole."""


def is_known(value: Any) -> bool:
    """Whether a size, or all of a shape or of a `host` vector, is plain numbers."""
    if isinstance(value, (tuple, list)):
        return _OPAQUE_TYPES.isdisjoint(map(type, value))
    return not isinstance(value, _Opaque)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of two sizes."""
    if a is b or is_known((a, b)):
        return a if a is b else min(a, b)
    symbol, limit = (a, b) if isinstance(a, Symbol) else (b, a)
    is_followed = isinstance(symbol, Symbol) and isinstance(limit, int) and limit > 1
    return Symbol(symbol.parts) if is_followed else UNKNOWN


def broadcast(*shapes: Sequence[Any]) -> Sizes:
    """numpy's rule, for shapes that obey it."""
    if len(shapes) == 1 or (len(shapes) == 2 and not shapes[1]):
        return tuple(shapes[0])
    backwards = [shape[::-1] for shape in shapes]
    return tuple(map(_widest, zip_longest(*backwards, fillvalue=1)))[::-1]


def _widest(column: Sequence[Any]) -> Size:
    symbols: list[Symbol] = []
    for size in column:
        if not isinstance(size, _Opaque):
            if size != 1:
                return int(size)
        elif (symbol := size if isinstance(size, Symbol) else Symbol()) not in symbols:
            symbols.append(symbol)
    if len(symbols) <= 1:
        return symbols[0] if symbols else 1
    parts = frozenset().union(*(size.parts for size in symbols))
    covering = next((size for size in symbols if size.parts == parts), None)
    return covering or (Symbol(parts) if len(parts) <= _MOST_PARTS else Symbol())


def quotient(factors: Sequence[Size], divisors: Sequence[Size] = ()) -> Size:
    """The product of the factors over that of the divisors."""
    size = exact_quotient(factors, divisors)
    return Symbol() if size is None else size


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
    products = key[1][0].derived
    if key not in products:
        made = products[key] = Symbol()
        made.multiple, made.factors = key
    return products[key]


def _factored(sizes: Sequence[Size]) -> tuple[int, list[Symbol]]:
    multiple = 1
    symbols: list[Symbol] = []
    for size in sizes:
        if isinstance(size, int):
            multiple *= size
        else:
            multiple *= size.multiple
            symbols += size.factors
    return multiple, symbols
