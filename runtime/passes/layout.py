"""Keeps a convolutional network channels-last from end to end.

Importers put each convolution and pool between two transposes. The second one moves down the
graph, `op(transpose(x))` becoming `transpose(op'(x))`, until it meets the first one of the next.
It passes an op whose schema declares `elementwise` or `along`.
"""

from __future__ import annotations

from typing import Any

from oarlock.op_registry import traits
from oarlock.op_registry.schema import Trait
from oarlock.runtime.ir.graph import flat, mapped
from oarlock.runtime.ir.shape_inference import bindings_of
from oarlock.runtime.ir.values import Operation, Value, listed
from oarlock.runtime.passes.editing import ANY_OP, Editor, Rules
from oarlock.runtime.passes.operands import permutation
from oarlock.runtime.passes.simplifying import merge_transposes


def _undone(g: Editor, x: Value, perm: list[int]) -> Any:
    """What `perm` turns into `x`, or into something that broadcasts as `x` does."""
    if (earlier := x.written_by("transpose")) and permutation(earlier) == perm:
        return earlier["x"]
    if all(size == 1 for size in x.shape or ()):
        return x
    missing = list(range(len(perm) - (x.ndim or 0)))
    inverse = [perm.index(axis) for axis in range(len(perm))]
    return g.transpose(g.expand_dims(x, missing) if missing else x, inverse)


def _moved_past(g: Editor, call: Operation, trait: Trait, perm: list[int]) -> list[Value] | None:
    """The same op on operands that are not transposed, and a transpose of each of its outputs."""
    schema = call.schema
    bindings = bindings_of(call) if trait.condition or trait.args else {}
    operands = {x: call.inputs[x] for x in traits.operands(trait, schema) if x in call.inputs}
    ranks = range(0 if trait.name == "elementwise" else len(perm), len(perm) + 1)
    is_ranked = all(x.ndim in ranks for x in flat(operands))
    if not traits.holds(trait, schema, bindings) or not is_ranked:
        return None
    # `again` makes no saved output, and cannot tell a list's length among other outputs.
    written = [y for y in schema.outputs if y.name in call.outputs]
    if any(y.saved or (y.is_list and len(written) > 1) for y in written):
        return None

    axes: list[int] | None = []
    changes = {}
    for name in trait.args[1:]:
        given = call[name]
        if isinstance(given, Value) and (given := given.integers()) is None:
            return None
        if (axes := traits.moved_axes(trait, schema, bindings, given, perm)) is None:
            return None
        changes[name] = traits.as_argument(schema.params[name], axes)
    orders = [traits.output_perm(perm, axes or [], y.ndim) for y in call.writes]
    if None in orders:
        return None

    g.again(call, **mapped(operands, lambda x: _undone(g, x, perm)), **changes)
    made = [y for name in call.outputs for y in listed(g.operations[-1].outputs[name])]
    return [
        y if order == sorted(order or ()) else g.transpose(y, order)
        for y, order in zip(made, orders, strict=True)
    ]


def _leaves_channels_last(transpose: Operation) -> bool:
    """After a window, or where the model itself goes back to channels first, as ConvNeXt does."""
    if not (writer := transpose["x"].writer):
        return False
    is_declared = any(trait.name == "channels_last" for trait in writer.schema.traits)
    return is_declared or transpose["perm"] == [0, 3, 1, 2]


def rules() -> Rules:
    """For one sweep. Other transposes, such as an attention's, stay where they are."""
    moving: set[Operation | None] = set()

    def perm_of(x: Value) -> list[int] | None:
        """Of the transpose that writes `x`, if that one is to move."""
        writer = x.written_by("transpose")
        is_moving = writer and (writer in moving or _leaves_channels_last(writer))
        return permutation(writer) if writer and is_moving else None

    def move(g: Editor, call: Operation) -> Any:
        for trait in call.schema.traits:
            names = traits.operands(trait, call.schema)
            operands = (x for name in names for x in listed(call.inputs.get(name)))
            perm = next(filter(None, map(perm_of, operands)), None)
            if perm and (result := _moved_past(g, call, trait, perm)):
                moving.update(y.writer for y in result)
                return result
        return None

    def shape(g: Editor, call: Operation) -> Any:
        if not (perm := perm_of(call["x"])):
            return None
        return g.gather(g.shape(call["x"].writer["x"]), perm[call["start"] : call["stop"]])

    return {"shape": [shape], "transpose": [merge_transposes], ANY_OP: [move]}
