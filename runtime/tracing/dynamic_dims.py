"""Finds which of a traced graph's dims are dynamic, by planning it at other sizes.

Shape functions are opaque, so trying is the one test that serves every op. A trial plans the whole
graph, so their number is bounded: only some dims are tried alone, and the rest in groups of a kind.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from oarlock.runtime.execution.lowering import Lowered, lower
from oarlock.runtime.ir.graph import Graph, Spec

Dim = tuple[str, int]
"""A value's name, and an axis."""
Group = tuple[Dim, ...]
Sizes = dict[Dim, Any]

RANK = -1
"""The axis that stands for the number of a value's dims."""

_CHANGES: tuple[Callable[[int], int], ...] = (
    lambda size: 2 * size,
    lambda size: size + 1,
    lambda size: size // 2 or size,
    lambda size: 1,
)
# A size that is divided by a stride, and rounded, stays the same under small changes.
_FAR = 1021
_MOST_DIMS_PAIRED = 16
_MOST_DIMS_ALONE = 40


def mark_dynamic_dims(graph: Graph, read_axes: dict[str, set[int]]) -> Graph:
    """The graph, whose specs have the examples' shapes, with None for each dim that may change.

    `read_axes` has the sizes that the traced function read: none of those may change.
    """
    trials = _Trials(graph, read_axes)
    example, kinds = trials.example, _kinds(graph)
    interleaved = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*kinds)))
    alone = {x: _groups(x, example) for x in itertools.islice(interleaved, _MOST_DIMS_ALONE)}
    groups = dict.fromkeys(itertools.chain.from_iterable(alone.values()))

    dynamic = {dim for dim in _sizes(graph.outputs) if trials.known.get(dim) is None}
    for choices in alone.values():
        dynamic |= next((trials.changed(x) for x in choices if trials.is_free(x)), set())
    if len(alone) < len(example):
        # Changes of several dims can cancel in a read size, so these trials keep clear of those.
        sources = _ancestors(graph, {name for name, _ in trials.computed_read})
        for dims in (example, *kinds[:_MOST_DIMS_ALONE]):
            group = tuple(x for x in dims if x[0] not in sources and x not in trials.read)
            if not dynamic.issuperset(group) and trials.is_free(group):
                dynamic |= trials.changed(group)
    # Two dims that broadcast may each change alone, and yet change a read size together.
    for group in groups:
        if trials.read and dynamic.issuperset(group) and trials.changed(group) & trials.read:
            dynamic.difference_update(group)
    # Likewise an output's size, which stays as long as one of them has it.
    for group in [x for x in groups if dynamic.issuperset(x)]:
        dynamic |= trials.changed(group)
    graph.inputs = [_opened(spec, dynamic) for spec in graph.inputs]
    graph.outputs = [_opened(spec, dynamic) for spec in graph.outputs]
    return graph


class _Trials:
    """Plans of one graph, each with other sizes for a group of its inputs' dims."""

    def __init__(self, graph: Graph, read_axes: dict[str, set[int]]) -> None:
        self._inputs = {spec.name: spec for spec in graph.inputs}
        lowered = lower(replace(graph, inputs=[replace(spec, shape=None) for spec in graph.inputs]))
        wanted = {*read_axes, *(spec.name for spec in graph.outputs)}
        self._lowered = Lowered(lowered.executor, {x: lowered.numbers[x] for x in wanted})
        self._changed: dict[Group, set[Dim]] = {}
        self.example = _sizes(graph.inputs)
        self._computed = self._plan({}) or {}
        self.known = self.example | self._computed
        self.read = _known_dims(read_axes, self.known)
        self.computed_read = {dim for dim in self.read if dim[0] not in self._inputs}

    def changed(self, group: Group) -> set[Dim]:
        """The dims that change with the group, and its own. None if it cannot change."""
        if group not in self._changed:
            found = self._changed[group] = set()
            changes = [*_CHANGES]
            # With two large dims in one tensor, a plan could take gigabytes.
            if self.computed_read and len(dict(group)) == len(group):
                changes.append(lambda size: size + _FAR)
            for sizes in {tuple(change(self.example[x]) for x in group) for change in changes}:
                moved = {x: n for x, n in zip(group, sizes, strict=True) if n != self.example[x]}
                if moved and (computed := self._plan(moved)) is not None:
                    found.update(moved)
                    found.update(x for x, n in self._computed.items() if computed.get(x) != n)
        return self._changed[group]

    def is_free(self, group: Group) -> bool:
        """Whether it can change, and leaves every size that was read as it is."""
        return bool(changed := self.changed(group)) and changed.isdisjoint(self.read)

    def _plan(self, moved: Sizes) -> Sizes | None:
        feeds = {**self._inputs}
        for name in {name for name, _ in moved}:
            dims = enumerate(feeds[name].shape or ())
            shape = tuple(moved.get((name, axis), size) for axis, size in dims)
            feeds[name] = Spec(name, feeds[name].dtype, shape)
        try:
            specs = self._lowered.describe(feeds.values()).values()
        except Exception:  # A shape function that is written in Python may raise anything.
            return None
        return _sizes(specs) | {(spec.name, RANK): len(spec.shape or ()) for spec in specs}


def require_fixed_sizes(graph: Graph, read_axes: dict[str, set[int]]) -> None:
    """For a graph that runs at its examples' shapes alone: only data could change these sizes."""
    if any(axes - {RANK} for axes in read_axes.values()):
        specs = [*graph.inputs, *lower(graph).describe(graph.inputs).values()]
        _known_dims(read_axes, _sizes(specs))


def _known_dims(read_axes: dict[str, set[int]], known: Sizes) -> set[Dim]:
    dims = ((name, axis) for name, axes in read_axes.items() for axis in axes)
    read = {dim for dim in dims if dim[1] != RANK or dim in known}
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


def _kinds(graph: Graph) -> list[list[Dim]]:
    """The inputs' dims, by their axes and the parameters that read them. The rarest come first."""
    readers: dict[str, set[tuple[str, str]]] = {spec.name: set() for spec in graph.inputs}
    for node in graph.nodes:
        for param, name in node.operands():
            if name in readers:
                readers[name].add((node.op, param))
    kinds: dict[Any, list[Dim]] = {}
    for spec in graph.inputs:
        for axis in range(rank := len(spec.shape or ())):
            kind = frozenset(readers[spec.name]), rank, axis
            kinds.setdefault(kind, []).append((spec.name, axis))
    return sorted(kinds.values(), key=len)


def _ancestors(graph: Graph, values: set[str]) -> set[str]:
    """These values, and all that they are computed from."""
    found = set(values)
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.writes()):
            found.update(node.reads())
    return found


def _sizes(specs: Iterable[Spec]) -> Sizes:
    return {(spec.name, axis): n for spec in specs for axis, n in enumerate(spec.shape or ())}


def _opened(spec: Spec, dynamic: set[Dim]) -> Spec:
    dims = enumerate(spec.shape or ())
    return replace(spec, shape=tuple(None if (spec.name, i) in dynamic else n for i, n in dims))
