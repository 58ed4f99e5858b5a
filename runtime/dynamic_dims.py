"""Finds which of a traced graph's dims are dynamic, by planning it at other sizes.

Shape functions are opaque, so trying is the one test that serves every op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from oarlock.runtime.graph import Graph, Spec
from oarlock.runtime.lowering import Lowered, lower

Dim = tuple[str, int]
"""A value's name, and an axis."""
Group = tuple[Dim, ...]
Sizes = dict[Dim, Any]

_CHANGES: tuple[Callable[[int], int], ...] = (
    lambda size: 2 * size,
    lambda size: size + 1,
    lambda size: size // 2 or size,
    lambda size: 1,
)
_MOST_DIMS_PAIRED = 16


def settle_dims(graph: Graph, read_axes: dict[str, set[int]]) -> Graph:
    """The graph, whose specs have the examples' shapes, with None for each dim that may change.

    `read_axes` has the sizes that the traced function read: none of those may change.
    """
    lowered = lower(replace(graph, inputs=[replace(spec, shape=None) for spec in graph.inputs]))
    example = _sizes(graph.inputs)
    known = _plan(lowered, graph, example) or example
    read = _known_dims(read_axes, known)

    @functools.cache
    def plans(group: Group) -> list[Sizes]:
        trials = [example | {x: change(example[x]) for x in group} for change in _CHANGES]
        return [x for sizes in trials if sizes != example and (x := _plan(lowered, graph, sizes))]

    def changes_read(group: Group) -> bool:
        return any(sizes.get(x) != known[x] for sizes in plans(group) for x in read)

    dynamic = {dim for dim in _sizes(graph.outputs) if known.get(dim) is None}
    for dim in example:
        free = next((x for x in _groups(dim, example) if plans(x) and not changes_read(x)), None)
        dynamic |= {x for y in (plans(free) if free else []) for x in known if y.get(x) != known[x]}
    # Two dims that broadcast may each change alone, and yet change a read size together.
    for group in (x for dim in example if read for x in _groups(dim, example)):
        if dynamic.issuperset(group) and changes_read(group):
            dynamic.difference_update(group)
    # Likewise an output's size, which stays as long as one of them has it.
    for group in {x for dim in example for x in _groups(dim, example) if dynamic.issuperset(x)}:
        dynamic |= {x for y in plans(group) for x in known if y.get(x) != known[x]}
    graph.inputs = [_opened(spec, dynamic) for spec in graph.inputs]
    graph.outputs = [_opened(spec, dynamic) for spec in graph.outputs]
    return graph


def require_fixed_sizes(graph: Graph, read_axes: dict[str, set[int]]) -> None:
    """For a graph that runs at its examples' shapes alone: only data could change these sizes."""
    if read_axes:
        _known_dims(
            read_axes, _sizes([*graph.inputs, *lower(graph).describe(graph.inputs).values()])
        )


def _known_dims(read_axes: dict[str, set[int]], known: Sizes) -> list[Dim]:
    read = [(name, axis) for name, axes in read_axes.items() for axis in axes]
    if any(known.get(dim) is None for dim in read):
        raise TypeError(
            "trace: the function reads a size that depends on data, which a graph cannot keep as "
            "a number: use ol.ops.shape"
        )
    return read


def _groups(dim: Dim, example: Sizes) -> list[Group]:
    """The dims that may have to change together with this one, the likeliest first."""
    equal = [x for x in example if example[x] == example[dim]]
    groups = [[dim], [x for x in equal if x[1] == dim[1]], equal]
    if len(example) <= _MOST_DIMS_PAIRED:
        groups += [sorted({dim, other}) for other in example]
    return list(dict.fromkeys(map(tuple, groups)))


def _plan(lowered: Lowered, graph: Graph, sizes: Sizes) -> Sizes | None:
    feeds = [
        replace(spec, shape=tuple(sizes[spec.name, axis] for axis in range(len(spec.shape or ()))))
        for spec in graph.inputs
    ]
    try:
        return sizes | _sizes([*lowered.describe(feeds).values()])
    except Exception:  # A shape function that is written in Python may raise anything.
        return None


def _sizes(specs: list[Spec]) -> Sizes:
    return {(spec.name, axis): n for spec in specs for axis, n in enumerate(spec.shape or ())}


def _opened(spec: Spec, dynamic: set[Dim]) -> Spec:
    dims = enumerate(spec.shape or ())
    return replace(spec, shape=tuple(None if (spec.name, i) in dynamic else n for i, n in dims))
