"""Regimes: the kinds of values that fill a tensor, each made by numpy from a seed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from oarlock.checker.arrays import Array, finfo, is_float, largest

Shape = tuple[int, ...]


class Regime(NamedTuple):
    """How to make floats, from standard normal ones and a dtype's size; and how to make ints."""

    floats: Callable[[Array, Generator, int], Any]
    ints: str


def _sprinkle(x: Array, rng: Generator, *specials: float) -> Array:
    """One special value, often at an end, and sometimes a few more."""
    flat = x.reshape(-1)
    count = rng.choice([1, 1, 1 + flat.size // 8])
    spots = rng.integers(flat.size, size=count)
    spots[0] = rng.choice([0, flat.size - 1, spots[0], spots[0]])
    flat[spots] = rng.choice(specials, size=count)
    return flat.reshape(x.shape)


def _by_row(x: Array, rng: Generator, *options: float) -> Array:
    return rng.choice(options, size=(*x.shape[:-1], 1)[: x.ndim])


def _along_rows(x: Array) -> Array:
    return np.sort(x) if x.ndim else x


# By the dtype's size in bytes: an offset at which a square has lost all the digits of a variance,
# while the values themselves still differ.
_FAR = {2: 30.0, 4: 1e4, 8: 1e8}

# No scale goes so far that a product of a few float32 values overflows or underflows.
REGIMES = {
    "normal": Regime(lambda x, rng, size: x, "small"),
    "unit": Regime(lambda x, rng, size: rng.uniform(0.05, 0.95, x.shape), "positive"),
    "ties": Regime(lambda x, rng, size: np.round(1.2 * x) + 0.0, "few"),
    "halves": Regime(lambda x, rng, size: np.round(4 * x) / 2, "nonzero"),
    "negative": Regime(lambda x, rng, size: -0.1 - np.abs(x), "negative"),
    "hundreds": Regime(lambda x, rng, size: 100 * x, "hundreds"),
    "small": Regime(lambda x, rng, size: 1e-4 * x, "natural"),
    "far": Regime(lambda x, rng, size: _FAR[size] + x, "top"),
    "nan": Regime(lambda x, rng, size: _sprinkle(x, rng, np.nan), "ends"),
    "large": Regime(lambda x, rng, size: (1e4 if size > 2 else 300) * x, "any"),
    "sparse": Regime(lambda x, rng, size: _sprinkle(x, rng, 0.0), "natural"),
    "low": Regime(lambda x, rng, size: x - rng.choice([120, 1000]), "bottom"),
    "high": Regime(lambda x, rng, size: x + rng.choice([120, 1000]), "thousands"),
    "infinite": Regime(lambda x, rng, size: _sprinkle(x, rng, np.inf, -np.inf), "ends"),
    "masked": Regime(
        lambda x, rng, size: np.where(rng.random(x.shape) < _by_row(x, rng, 0.4, 1), -np.inf, x),
        "few",
    ),
    "tens": Regime(lambda x, rng, size: 8 * x, "hundreds"),
    "positive": Regime(lambda x, rng, size: np.exp(x), "positive"),
    "zeros": Regime(lambda x, rng, size: np.zeros(x.shape), "zeros"),
    "zero rows": Regime(lambda x, rng, size: x * _by_row(x, rng, 0, 1), "natural"),
    "constant": Regime(lambda x, rng, size: np.full(x.shape, 3 * rng.normal()), "constant"),
    "mixed": Regime(lambda x, rng, size: x * 10 ** rng.uniform(-3, 3, x.shape), "mixed"),
    "scaled rows": Regime(lambda x, rng, size: x * _by_row(x, rng, 1e-3, 1, 300), "mixed"),
    "rising": Regime(lambda x, rng, size: _along_rows(4 * x), "rising"),
    "falling": Regime(lambda x, rng, size: -_along_rows(4 * x), "nonzero"),
    "tiny": Regime(lambda x, rng, size: (1e-7 if size > 2 else 1e-2) * x, "small"),
    "whole": Regime(lambda x, rng, size: np.round(60 * x) + 0.0, "thousands"),
    "powers": Regime(lambda x, rng, size: 2.0 ** np.round(x), "positive"),
}

_RANGES = {
    "small": (-9, 9),
    "natural": (0, 4),
    "positive": (1, 9),
    "few": (0, 2),
    "negative": (-9, -1),
    "hundreds": (-300, 300),
    "thousands": (-70_000, 70_000),
    "zeros": (0, 0),
}
EXTREME = tuple(
    name
    for name, regime in REGIMES.items()
    if regime.ints in ("top", "bottom", "ends", "any", "mixed")
)
"""The regimes whose integers reach the ends of their dtype."""


def fill(regime: str, shape: Shape, dtype: np.dtype[Any], rng: Generator) -> Array:
    """A tensor of the regime."""
    if 0 in shape:
        return np.zeros(shape, dtype)
    if is_float(dtype):
        values = REGIMES[regime].floats(rng.standard_normal(shape), rng, dtype.itemsize)
    elif dtype.kind == "b":
        share = {"zeros": 0, "constant": 1, "sparse": 0.1, "positive": 0.9}.get(regime, 0.5)
        values = rng.random(shape) < share
    else:
        values = _integers(REGIMES[regime].ints, shape, np.iinfo(dtype), rng)
    return np.asarray(values).astype(dtype)


def _integers(kind: str, shape: Shape, info: np.iinfo[Any], rng: Generator) -> Any:
    def between(low: int, high: int) -> Array:
        if high < info.min:
            low, high = -high, -low
        return rng.integers(max(low, info.min), min(high, info.max), shape, endpoint=True)

    ends = [info.min, info.min + 1, info.max - 1, info.max, 0, 1, max(-1, info.min)]
    makers: dict[str, Callable[[], Any]] = {
        "nonzero": lambda: between(1, 20) * rng.choice([-1 if info.min else 1, 1], shape),
        "constant": lambda: np.full(shape, rng.integers(1, 9)),
        "rising": lambda: _along_rows(between(0, 20)),
        "top": lambda: between(info.max - 9, info.max),
        "bottom": lambda: between(info.min, info.min + 9),
        "ends": lambda: rng.choice(ends, shape),
        "any": lambda: between(info.min, info.max),
        "mixed": lambda: between(info.min, info.max) >> rng.integers(info.bits, size=shape),
    }
    return between(*_RANGES[kind]) if kind in _RANGES else makers[kind]()


def fill_indices(regime: str, shape: Shape, bound: int, rng: Generator) -> Array:
    """Integers below `bound`, with repeats and both ends among them."""
    values = np.asarray(rng.integers(bound, size=shape))
    if regime in ("ties", "constant"):
        return np.asarray(rng.choice(rng.integers(bound, size=1 + (regime == "ties")), shape))
    if regime in ("rising", "falling"):
        return _along_rows(values)
    # Few inputs have a bound past 16 bits, so each of those gets its last index.
    if values.size and (rng.random() < 0.5 or bound > 1 << 15):
        values.reshape(-1)[rng.integers(values.size, size=2)] = 0, bound - 1
    return values


def fill_between(
    pool: Array, regime: str, shape: Shape, dtype: np.dtype[Any], rng: Generator
) -> Array:
    """A tensor of the regime, as far as that lies in the range that the pool is a sample of."""
    numbers = pool[~np.isnan(pool)]

    def inside(x: Array) -> Array:
        exact = x.astype(np.float64) if is_float(dtype) else x
        within = (numbers.min() <= exact) & (exact <= numbers.max())
        return np.asarray(within | (np.isnan(exact) & (numbers.size < pool.size)))

    values = fill(regime, shape, dtype, rng)
    if dtype.kind != "b":
        values = np.where(inside(values), values, -values)
    fits = inside(values)
    if fits.all():
        return values
    if fits.any() and regime in ("ties", "halves", "whole", "powers"):
        return np.where(fits, values, rng.choice(values[fits], shape))
    if is_float(dtype) and regime == "normal" and largest(numbers) < 1e3:
        even = np.asarray(rng.uniform(numbers.min(), numbers.max(), shape)).astype(dtype)
        values, fits = np.where(fits, values, even), fits | inside(even)
    return np.where(fits, values, fill_from(pool, regime, shape, dtype, rng))


def fill_from(
    pool: Array, regime: str, shape: Shape, dtype: np.dtype[Any], rng: Generator
) -> Array:
    """A tensor of the pool's values: ordinary ones, unless the regime asks for others."""
    cast = pool.astype(dtype)
    if is_float(dtype):
        # Rounding must not take a value across an open end of the strategy's range.
        finite, rounded = pool[np.isfinite(pool)] / 1.0, cast.astype(np.float64)
        low, high = finite.min(initial=np.inf), finite.max(initial=-np.inf)
        allowed = (low <= rounded) & (rounded <= high) & ((rounded == 0) == (pool == 0))
        size = np.abs(rounded)
        allowed &= (size == 0) | ((size >= 1e-7) & (size <= min(1e7, float(finfo(dtype).max))))
        wanted = allowed & (size >= 1e-2) & (size <= 1e2)
        if regime not in ("normal", "unit", "ties", "constant"):
            wanted = allowed | (~np.isfinite(pool) & (regime in ("nan", "infinite", "masked")))
        options = next((cast[mask] for mask in (wanted, allowed) if mask.any()), cast)
    else:
        options = cast[cast == pool] if (cast == pool).any() else cast
        if regime not in EXTREME and largest(options) > 1000:
            options = options[np.argsort(np.abs(options / 1.0))[: 1 + options.size // 4]]
    if regime in ("ties", "constant"):
        options = rng.choice(options, 3 if regime == "ties" else 1)
    count = int(np.prod(shape))
    return rng.choice(options, count, replace=count > options.size).reshape(shape)
