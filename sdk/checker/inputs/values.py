"""Regimes: the kinds of values that fill a tensor, each made by numpy from a seed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from oarlock.checker.arrays import Array, finfo, has_infinity, is_float, largest, precision, wide

Shape = tuple[int, ...]


class Unfit(Exception):
    """A plan makes no input that is worth running."""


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


def along_rows(x: Array) -> Array:
    """Each row sorted."""
    return np.sort(x) if x.ndim else x


# By the dtype's size in bytes: an offset at which a square has lost all the digits of a variance,
# while the values themselves still differ.
_FAR = {1: 8.0, 2: 30.0, 4: 1e4, 8: 1e8}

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
    "rising": Regime(lambda x, rng, size: along_rows(4 * x), "rising"),
    "falling": Regime(lambda x, rng, size: -along_rows(4 * x), "nonzero"),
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
FINITE_STAND_INS = {"nan": "normal", "infinite": "tens", "masked": "sparse"}
"""For each regime that has NaN or infinity, one to take its place."""
# Where the usual scale leaves little but zeros, or the largest value, in 8 bits.
_BYTE_SCALES = {"small": 300, "tiny": 0.5, "large": 0.3, "low": 0.1, "high": 0.1}


def fill(regime: str, shape: Shape, dtype: np.dtype[Any], rng: Generator) -> Array:
    """A tensor of the regime."""
    if 0 in shape:
        return np.zeros(shape, dtype)
    if dtype.kind == "c":
        values = _complex(regime, shape, precision(dtype), rng)
    elif is_float(dtype) and dtype.itemsize == 1:
        values = _byte_floats(regime, shape, dtype, rng)
    elif is_float(dtype):
        values = _floats(regime, shape, dtype.itemsize, rng)
    elif dtype.kind == "b":
        share = {"zeros": 0, "constant": 1, "sparse": 0.1, "positive": 0.9}.get(regime, 0.5)
        values = rng.random(shape) < share
    else:
        values = _integers(REGIMES[regime].ints, shape, np.iinfo(dtype), rng)
    return np.asarray(values).astype(dtype)


def _floats(regime: str, shape: Shape, size: int, rng: Generator) -> Array:
    return np.asarray(REGIMES[regime].floats(rng.standard_normal(shape), rng, size))


def _complex(regime: str, shape: Shape, size: int, rng: Generator) -> Array:
    """A NaN is one in both parts, and none is infinite: libraries disagree about the rest."""
    regime = regime if regime == "nan" else FINITE_STAND_INS.get(regime, regime)
    real = _floats(regime, shape, size, rng)
    imaginary = _floats(FINITE_STAND_INS.get(regime, regime), shape, size, rng)
    if regime in ("sparse", "zero rows"):
        imaginary = np.where(real == 0, 0, imaginary)
    return np.where(np.isnan(real), complex(np.nan, np.nan), real + 1j * imaginary)


def _byte_floats(regime: str, shape: Shape, dtype: np.dtype[Any], rng: Generator) -> Array:
    """Values within the dtype's short range. One regime has all its finite ones alike."""
    if regime == "mixed":
        every = wide(np.arange(256, dtype=np.uint8).view(dtype))
        return np.asarray(rng.choice(every[np.isfinite(every)], shape))
    values, top = _floats(regime, shape, 1, rng) * _BYTE_SCALES.get(regime, 1), finfo(dtype).max
    clipped = np.clip(values, -float(top), float(top))
    return np.where(np.isinf(values) & has_infinity(dtype), values, clipped)


def _integers(kind: str, shape: Shape, info: np.iinfo[Any], rng: Generator) -> Any:
    widest = np.uint64 if info.max >= 2**63 else np.int64

    def between(low: int, high: int) -> Array:
        if high < info.min:
            low, high = -high, -low
        return rng.integers(max(low, info.min), min(high, info.max), shape, widest, endpoint=True)

    ends = [info.min, info.min + 1, info.max - 1, info.max, 0, 1, max(-1, info.min)]
    makers: dict[str, Callable[[], Any]] = {
        "nonzero": lambda: between(1, 20) * rng.choice([-1 if info.min else 1, 1], shape),
        "constant": lambda: np.full(shape, rng.integers(1, 9)),
        "rising": lambda: along_rows(between(0, 20)),
        "top": lambda: between(info.max - 9, info.max),
        "bottom": lambda: between(info.min, info.min + 9),
        "ends": lambda: rng.choice(np.array(ends, widest), shape),
        "any": lambda: between(info.min, info.max),
        "mixed": lambda: between(info.min, info.max) >> between(0, info.bits - 1),
    }
    return between(*_RANGES[kind]) if kind in _RANGES else makers[kind]()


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
    if dtype.kind == "c":
        size = np.abs(cast)
        usual = (size == 0) | ((size >= 1e-7) & (size <= 1e7))
        options = cast[usual] if usual.any() else cast
    elif is_float(dtype):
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
