"""Examples from the user's Hypothesis strategies, and the shrinking of one.

Hypothesis's own generator mixes in constants from whatever modules are imported, so a seed would
mean something else in a repro script. Its `fuzz_one_input` makes an example from a buffer of bytes
alone. So an example is known by its buffer, and editing that shrinks it within the strategy.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import hypothesis
import numpy as np
from hypothesis.errors import HypothesisException
from hypothesis.strategies import SearchStrategy

from oarlock.op_registry import locks

VERSION = hypothesis.__version__
"""A buffer makes the same example only with the same version."""

_BUFFER_BYTES = 1 << 14
# As the high bytes of a number, these put it near an end or the middle of an unbounded range.
_HIGH_BYTES = [bytes(8), b"\0" + b"\xff" * 7, b"\x80" + bytes(14), b"\x7f" + b"\xff" * 14]
_HIGH_BYTES += [b"\0\x80", b"\0\xff\xf0" + bytes(6)]  # a moderate float, and an infinity
_START_BYTES = 64
_SHORT_BYTES = 32
_MOST_REDRAWS = 16
_MOST_REPEATS = 60
_MOST_EDITS = 2000

_lock = locks.WorkLock()


@dataclass(frozen=True, eq=False)
class Example:
    """A value of a strategy, and the bytes that make it. They are never empty."""

    buffer: bytes
    value: Any


# Making a large array again would take as long as checking a kernel on it.
_alive: weakref.WeakValueDictionary[tuple[object, bytes], Example] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=16)
def _fuzz_target(strategy: SearchStrategy[Any]) -> Callable[[bytes], Example | None]:
    values: list[Any] = []

    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        database=None,
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(value: Any) -> None:
        values.append(value)

    def run(buffer: bytes) -> Example | None:
        used = collect.hypothesis.fuzz_one_input(buffer.ljust(_BUFFER_BYTES, b"\0"))  # type: ignore[attr-defined]
        return None if used is None else Example(used or b"\0", values.pop())

    return run


def example(strategy: SearchStrategy[Any], buffer: bytes) -> Example | None:
    """What these bytes make, with zeros after them. None if the strategy rejects that."""
    with _lock, warnings.catch_warnings(action="ignore"):
        try:
            found = _alive.get((strategy, buffer)) or _fuzz_target(strategy)(buffer)
        except HypothesisException as error:
            raise ValueError(f"a strategy in @ol.reference gives no examples: {error}") from error
        return found and _alive.setdefault((strategy, found.buffer), found)


@functools.lru_cache(maxsize=16)
def examples(strategy: SearchStrategy[Any], count: int, seed: int) -> list[Example]:
    """About `count` examples: the simplest, the ends of bounded ranges, then random ones."""
    rng, lowest = random.Random(seed), example(strategy, b"")
    ends = (lowest, _highest(strategy, lowest)) if lowest else ()
    found = {x.buffer: x for x in ends if not _is_extreme(x.value, 2**64)}
    repeats = 0
    for _ in range(10 * count):
        if len(found) >= count or repeats == _MOST_REPEATS:
            break
        if new := _random_example(strategy, rng):
            repeats = repeats + 1 if new.buffer in found else 0
            found[new.buffer] = new
    if not found:
        raise ValueError(f"a strategy in @ol.reference gives no examples: {strategy!r}")
    first = min(found.values(), key=_complexity)
    if isinstance(first.value, int | float):
        first = shrink(strategy, first, lambda _: True)
    return list(({first.buffer: first} | found).values())


def _highest(strategy: SearchStrategy[Any], found: Example) -> Example:
    """Sets each bit of a short buffer, from the first, unless the strategy then draws again."""
    for bit in range(8 * len(found.buffer) if len(found.buffer) <= _SHORT_BYTES else 0):
        buffer = bytearray(found.buffer)
        buffer[bit // 8] |= 0x80 >> bit % 8
        if (higher := example(strategy, bytes(buffer))) and higher.buffer == buffer:
            found = higher
    return found


def _random_example(strategy: SearchStrategy[Any], rng: random.Random) -> Example | None:
    """Uniform bytes make only extreme numbers of a wide range, so most of those are drawn again."""
    bound = rng.choice((2**12, 2**12, 2**12, 2**17, 2**31, 2**64))
    for redraw in range(_MOST_REDRAWS):
        start = b""
        if redraw % 4:
            high, start = rng.choice(_HIGH_BYTES), rng.randbytes(rng.choice((0, rng.randrange(9))))
            for _ in range(rng.randint(1, 4)):
                start += high + bytes([rng.randrange(rng.choice((8, 256)))])
        elif redraw or rng.random() < 0.4:
            # So few different bytes make small numbers, and sizes that equal each other.
            palette = bytes(rng.randrange(3)) + rng.randbytes(2)
            start = bytes(rng.choices(palette, k=_START_BYTES))
        found = example(strategy, start + rng.randbytes(_BUFFER_BYTES))
        # Another start would change little of a long example.
        if not found or len(found.buffer) > 2 * _START_BYTES or not _is_extreme(found.value, bound):
            break
    return found


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return [leaf for item in items for leaf in _leaves(item)]
    if isinstance(value, np.ndarray | np.generic):  # A few items do for a large array.
        return [*value.shape, *value.ravel()[:4].tolist()]
    return [value]


def _is_extreme(value: Any, bound: int) -> bool:
    sizes = (abs(x) for x in _leaves(value) if isinstance(x, int | float))
    return any(bound <= size < math.inf or 0 < size < bound**-4 for size in sizes)


def _complexity(found: Example) -> tuple[int, int, int, bytes]:
    """Fewer items are simpler, then integers nearer to zero, then lower bytes."""
    leaves = _leaves(found.value)
    magnitude = sum(abs(x) for x in leaves if isinstance(x, int))
    return len(leaves), magnitude, len(found.buffer), found.buffer


def shrink(strategy: SearchStrategy[Any], best: Example, fails: Callable[[bytes], bool]) -> Example:
    """The simplest example that editing the buffer reaches while `fails` holds for the buffer."""
    tried = {best.buffer}
    while True:
        before = best
        for edit in _edits(len(best.buffer)):
            if len(tried) > _MOST_EDITS:
                return best
            if (edited := edit(best.buffer)) not in tried:
                tried.add(edited)
                found = example(strategy, edited)
                if found and _complexity(found) < _complexity(best) and fails(found.buffer):
                    best = found
        if best is before:
            return best


def _edits(length: int) -> Iterator[Callable[[bytes], bytes]]:
    """Zeroes and deletes ever shorter slices, then moves the numbers by ever smaller steps."""
    for size in (1 << power for power in reversed(range(length.bit_length()))):
        for at in range(0, length, size if size > 2 else 1):
            yield functools.partial(_splice, at, size, bytes(size))
            yield functools.partial(_splice, at, size, b"")
    for bit, sign in itertools.product(range(8 * length), (-1, 1)):
        yield functools.partial(_add, bit, sign)


def _splice(at: int, size: int, new: bytes, buffer: bytes) -> bytes:
    return buffer[:at] + new + buffer[at + size :]


def _add(bit: int, sign: int, buffer: bytes) -> bytes:
    """The buffer counts as one number, so that a value of several bytes can carry and borrow."""
    end = 1 << 8 * len(buffer)
    return ((int.from_bytes(buffer) + sign * (end >> bit + 1)) % end).to_bytes(len(buffer))
