"""What a schema's traits promise of one call: the layout pass uses it, and the checker tests it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oarlock.op_registry import expressions
from oarlock.op_registry.expressions import Bindings
from oarlock.op_registry.schema import Param, Schema, Trait


def holds(trait: Trait, schema: Schema, bindings: Bindings) -> bool:
    """Whether the call meets the trait's condition."""
    condition = trait.condition
    return condition is None or bool(expressions.evaluate(condition, bindings, schema.params))


def operands(trait: Trait, schema: Schema) -> list[str]:
    """The inputs whose axes may be rearranged together."""
    if trait.name == "elementwise":
        return [param.name for param in schema.inputs if param.dims]
    return [*trait.args[:1]]


def moved_axes(
    trait: Trait, schema: Schema, bindings: Bindings, given: Any, perm: Sequence[int]
) -> list[int] | None:
    """For `along(x, axes)`, where `x` is `transpose(z, perm)`: the axes of `z` that it works along.

    `given` is the argument for `axes`. None if the axes are unknown, repeated or out of range.
    """
    rank, param = len(perm), schema.params[trait.args[-1]]
    if given is None and len(trait.args) > 1 and (param.is_list or param.dims):
        # The first axes: as many as a vector of the same length has, or else all.
        twins = [x for x in schema.inputs if param.dims and x.dims == param.dims]
        present = [x for x in twins if not expressions.is_absent(x, bindings)]
        count = bindings.get(f"shape({present[0].name})", ()) if present else (rank,)
        if len(count) != 1 or not isinstance(count[0], int):
            return None
        given = range(min(count[0], rank + 1))
    listed = [] if given is None else [given] if isinstance(given, int) else given
    axes = [perm[axis] for axis in listed if -rank <= axis < rank]
    return axes if len(set(axes)) == len(listed) else None


def as_argument(param: Param, axes: list[int]) -> Any:
    """The result of `moved_axes` in the form that the parameter takes."""
    return axes if param.is_list or param.dims else axes[0] if axes else None


def output_perm(perm: Sequence[int], axes: Sequence[int], rank: int | None) -> list[int] | None:
    """The transpose that an output of this rank then needs. It has all axes, none, or the rest."""
    if rank in (0, len(perm)):
        return [*perm[:rank]]
    kept = [axis for axis in perm if axis not in axes]
    return [sorted(kept).index(axis) for axis in kept] if rank == len(kept) else None
