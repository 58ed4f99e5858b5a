"""ONNX's gathers along several axes, as rules in the form that `rules.py` describes."""

from __future__ import annotations

from typing import Any

import numpy as np

from oarlock.runtime.importers.onnx.rules import FAR, OnnxBuilder, Rule, check_axis, rank_of
from oarlock.runtime.ir.graph import ModelError
from oarlock.runtime.ir.values import Value


def _size_of(g: OnnxBuilder, x: Value, axis: int) -> Any:
    return g.gather(g.shape(x), np.array(axis))


def _at(g: OnnxBuilder, x: Value, coordinates: list[Value]) -> Any:
    """`x[*coordinates]`, as one gather along its first axes, flattened."""
    flat = None
    for axis, coordinate in enumerate(coordinates):
        size = _size_of(g, x, axis)
        # This gather counts negative indices from the end, and refuses those out of range.
        index = g.gather(g.arange(0, size), coordinate)
        flat = index if flat is None else g.add(g.multiply(flat, size), index)
    return g.gather(g.flatten(x, 0, len(coordinates)), flat)


def _positions(g: OnnxBuilder, x: Value, axis: int, rank: int) -> Any:
    """0, 1, 2 and so on along an axis of `x`, in a tensor of this rank."""
    return g.expand_dims(g.arange(0, _size_of(g, x, axis)), [i for i in range(rank) if i != axis])


def _gather_elements(g: OnnxBuilder, x: Value, indices: Value, *, axis: int = 0) -> Any:
    rank = indices.ndim or rank_of(x)
    check_axis(indices if indices.ndim else x, axis)
    parts = [indices if i == axis % rank else _positions(g, indices, i, rank) for i in range(rank)]
    return _at(g, x, parts)


def _gather_nd(g: OnnxBuilder, x: Value, indices: Value, *, batch_dims: int = 0) -> Any:
    count = (indices.shape or [None])[-1]
    rank = rank_of(indices) - 1 if batch_dims else 0
    most = count if count and x.ndim is None else rank_of(x) - batch_dims
    if not 0 <= batch_dims <= rank or not 1 <= (1 if count is None else count) <= most:
        raise ModelError(f"indices has shape {indices.shape}, expected a last dim that fits")
    batch = [_positions(g, indices, axis, rank) for axis in range(batch_dims)]
    if count is not None:
        return _at(g, x, [*batch, *(g.gather(indices, np.array(i), -1) for i in range(count))])
    # Only a run knows how many axes are indexed. Axes of size 1 make up for the others.
    given = g.shape(indices, -1)
    missing, indexed = g.subtract(most, given), g.add(given, batch_dims)
    head, tail = g.slice(g.shape(x), [0], indexed), g.slice(g.shape(x), indexed, [FAR])
    x = g.reshape(x, g.concat([head, g.full(missing, np.array(1)), tail]))
    indices = g.pad(indices, g.concat([np.array([0]), missing]), axes=[-1])
    return _at(g, x, [*batch, *(g.gather(indices, np.array(i), -1) for i in range(most))])


RULES: dict[str, Rule] = {"GatherElements": _gather_elements, "GatherND": _gather_nd}
