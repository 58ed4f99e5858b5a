"""Runs a graph on calibration feeds, and keeps a summary of fixed size for each watched value."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from oarlock.op_registry.errors import Error
from oarlock.runtime.execution.predictor import Feeds, Predictor
from oarlock.runtime.ir.graph import Array, Graph, Spec

_KEPT_FEEDS = 4
# A float32's sign, exponent and first 6 bits are its bin. So bins are at most 1/64 of a value wide,
# and need no range beforehand.
_DROPPED_BITS = 17
_BINS = 1 << (32 - _DROPPED_BITS)
_LEAST_SCALE = 1e-20


@dataclass
class Statistics:
    """Of one value, over all feeds. Its channels are its last dim, and its range includes 0."""

    rank: int = 0
    rows: int = 0
    low: float = 0.0
    high: float = 0.0
    channel_sums: Any = 0.0
    squared_row_spans: float = 0.0
    counts: Array = field(default_factory=lambda: np.zeros(_BINS, np.int64))

    def add(self, name: str, x: Array) -> None:
        """Raises ValueError for NaN or infinity."""
        if not x.size:
            return
        rows = x.reshape(-1, x.shape[-1])
        lows, highs = rows.min(1, initial=0), rows.max(1, initial=0)
        if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
            raise ValueError(f"the model computes NaN or infinity from it, in the value {name}")
        self.rank, self.rows = x.ndim, self.rows + len(rows)
        self.low, self.high = min(self.low, float(lows.min())), max(self.high, float(highs.max()))
        self.channel_sums += rows.sum(0, np.float64)
        self.squared_row_spans += float(np.square(highs.astype(np.float64) - lows).sum())
        self.counts += np.bincount(rows.view(np.uint32).ravel() >> _DROPPED_BITS, minlength=_BINS)

    def sides(self) -> list[tuple[Array, Array]]:
        """Below zero and above it: the rising magnitudes at which bins end, and their counts."""
        sides = []
        for counts, most in zip(
            np.split(self.counts, 2)[::-1], (-self.low, self.high), strict=True
        ):
            bins = np.flatnonzero(counts[1:]) + 1
            ends = ((bins + 1) << _DROPPED_BITS).astype(np.uint32).view(np.float32)
            sides.append((np.append(0.0, np.minimum(ends, most)), np.append(0, counts[bins])))
        return sides


def _min_max(seen: Statistics, percentile: float) -> tuple[float, float]:
    return seen.low, seen.high


def _percentile(seen: Statistics, percentile: float) -> tuple[float, float]:
    spare = seen.counts.sum() * (1 - percentile / 100)
    below, above = (
        ends[np.argmax(counts.sum() - counts.cumsum() <= spare)] for ends, counts in seen.sides()
    )
    # A value that is nearly all zeros would lose everything else.
    return (-below, above) if below + above else (seen.low, seen.high)


RANGES: dict[str, Callable[[Statistics, float], tuple[float, float]]] = {
    "minmax": _min_max,
    "percentile": _percentile,
}


def grid_over(low: float, high: float) -> tuple[Array, Array]:
    """The scale and the zero point that spread a range around 0 over a uint8."""
    scale = max((high - low) / 255, _LEAST_SCALE) if high > low else 1.0
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)


def watcher(graph: Graph, names: Iterable[str]) -> Predictor:
    """Runs the graph as it is, and gives these of its values too."""
    names = dict.fromkeys([*names, *(spec.name for spec in graph.outputs)])
    return Predictor(replace(graph, outputs=[*map(Spec, names)]), optimize=False)


def calibrate(
    graph: Graph, all_feeds: Iterable[Feeds], names: Collection[str]
) -> tuple[dict[str, Statistics], list[Feeds]]:
    """The statistics of the named values, and copies of the first few feeds."""
    predictor = watcher(graph, names)
    seen = {name: Statistics() for name in names}
    kept: list[Feeds] = []
    for index, feeds in enumerate(all_feeds):
        try:
            arrays = _checked(feeds)
            values = predictor.run(arrays)
            for name, statistics in seen.items():
                statistics.add(name, values.pop(name))
        except (TypeError, ValueError, Error) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"quantize: calibration feed {index}: {error}") from error
        if len(kept) < _KEPT_FEEDS:
            kept.append({name: x.copy() for name, x in arrays.items()})
    if not kept:
        raise ValueError(
            "quantize: calibration_feeds is empty, expected at least one dict of inputs, "
            "or None for dynamic quantisation"
        )
    return seen, kept


def _checked(feeds: Feeds) -> dict[str, Array]:
    if not isinstance(feeds, Mapping):
        raise TypeError(f"it is of type {type(feeds).__name__}, expected a dict of inputs by name")
    arrays = {name: np.asarray(x) for name, x in feeds.items()}
    for name, x in arrays.items():
        if x.dtype.kind == "f" and not (is_finite := np.isfinite(x)).all():
            index = tuple(map(int, np.unravel_index(is_finite.argmin(), x.shape)))
            raise ValueError(f"{name} has {x[index]} at {index}, expected no NaN or infinity")
    if arrays and not any(x.size for x in arrays.values()):
        shapes = ", ".join(f"{name} has shape {x.shape}" for name, x in arrays.items())
        raise ValueError(f"it is empty: {shapes}")
    return arrays
