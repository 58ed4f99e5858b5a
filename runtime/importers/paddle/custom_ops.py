"""Gives a Paddle operator to a user's rule or op.

`.json` keeps the order of an operator's inputs and outputs. `.pdmodel` has only their names,
sorted, so there they are paired by name or by elimination.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from oarlock.op_registry.op import Op
from oarlock.runtime.importers.paddle import legacy_ops
from oarlock.runtime.importers.paddle.program import Inputs, Operator, Slot
from oarlock.runtime.ir.builder import Builder
from oarlock.runtime.ir.graph import ModelError
from oarlock.runtime.ir.schemas import by_output, schema_of
from oarlock.runtime.ir.values import Value

# What Paddle calls an operator's result, beside what it keeps for training.
_MAIN_OUTPUTS = ("Out", "Output", "Y")


def record(rule: Any, g: Builder, op: Operator, inputs: Inputs) -> Iterable[tuple[Slot, Any]]:
    """Records the operator, and pairs its outputs with their results."""
    returned = _call_op(rule, g, op, inputs) if isinstance(rule, Op) else _call(rule, op, inputs)
    results = returned.values() if isinstance(returned, dict) else returned
    if not any(slot.name for slot in op.outputs):
        return zip(op.outputs, results, strict=False)
    slots = {slot.name: slot for slot in op.outputs if slot.keys}
    pairs = _same_names(slots, returned) if isinstance(returned, dict) else {}
    if len(returned) == 1 and not pairs:
        main = [name for name in slots if name in _MAIN_OUTPUTS or len(slots) == 1]
        if len(main) == 1:
            return zip([slots[main[0]]], results, strict=True)
    if not isinstance(returned, dict):
        if len(slots) > 1:
            raise ModelError(
                f".pdmodel doesn't keep the order of its outputs {', '.join(slots)}: "
                "let the rule return a dict with those names"
            )
        return zip(slots.values(), returned, strict=False)
    unpaired = [name for name in returned if name not in pairs.values()]
    if unpaired:  # Otherwise the rest, such as what an op saves, just can't be read.
        pairs = _paired("outputs", slots, returned, returned)
    return [(slots[slot], returned[name]) for slot, name in pairs.items()]


def _call(rule: Any, op: Operator, inputs: Inputs) -> Any:
    """A function's results, as a tuple or a dict."""
    signature = inspect.signature(rule)
    params = {
        param.name: param
        for param in signature.parameters.values()
        if param.name not in op.attributes and param.kind is not param.VAR_KEYWORD
    }
    args, kwargs = [value for _, value in inputs], dict(op.attributes)
    if any(slot for slot, _ in inputs):
        required = [name for name, param in params.items() if param.default is param.empty]
        bound = signature.bind_partial()
        for name, value in _by_parameter(op, inputs, [*params], required).items():
            is_variadic = params[name].kind is inspect.Parameter.VAR_POSITIONAL
            bound.arguments[name] = (value,) if is_variadic else value
        args, kwargs = [*bound.args], kwargs | bound.kwargs
    returned = rule(*args, **kwargs)
    return returned if isinstance(returned, tuple | dict) else (returned,)


def _call_op(rule: Op, g: Builder, op: Operator, inputs: Inputs) -> dict[str, Any]:
    """An op's outputs by name."""
    schema = schema_of(rule.name)
    params = {param.name: param for param in schema.inputs if param.kind == "tensor"}
    if any(slot for slot, _ in inputs):
        required = [name for name, p in params.items() if not (p.optional or p.has_default)]
        given = _by_parameter(op, inputs, [*params], required)
    elif any(value for _, value in inputs[len(params) :]):
        raise ModelError(f"it has {len(inputs)} inputs, but the op is {rule.name}{schema.text}")
    else:
        given = {name: value for name, (_, value) in zip(params, inputs, strict=False)}
    for name, value in given.items():
        if params[name].is_list and isinstance(value, Value):
            given[name] = [value]
    longest = max((len(slot.keys) for slot in op.outputs), default=0)
    returned = g.call(rule.name, _list_size=longest, **op.attributes | given)
    return by_output(schema, returned)


def _by_parameter(
    op: Operator, inputs: Inputs, names: Sequence[str], required: Collection[str]
) -> dict[str, Any]:
    """The inputs of a `.pdmodel` operator, in the order of the parameters that take them."""
    values = dict(inputs)
    pairs = _same_names(values, names)
    slots = [slot for slot, value in inputs if value or slot in pairs]
    known = legacy_ops.OPERATORS.get(op.type)  # Of these, the order is known.
    by_place = dict(zip(known.inputs if known else (), names, strict=False))
    if pairs.keys() < {*slots} <= by_place.keys() and pairs.items() <= by_place.items():
        pairs = by_place
    else:
        pairs = _paired("inputs", slots, names, required)
    given = {name: values.get(slot) for slot, name in pairs.items()}
    return {name: given[name] for name in names if name in given}


def _same_names(slots: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    def plain(name: str) -> str:
        return name.replace("_", "").lower()

    slots, names = [*slots], [*names]
    alike = {slot: [name for name in names if plain(name) == plain(slot)] for slot in slots}
    return {
        slot: slot if slot in names else alike[slot][0]
        for slot in slots
        if slot in names or (len(alike[slot]) == 1 and [*map(plain, slots)].count(plain(slot)) == 1)
    }


def _paired(
    side: str, slots: Collection[str], names: Collection[str], required: Collection[str]
) -> dict[str, str]:
    """The name for each slot. One may differ, if no other can be meant."""
    pairs = _same_names(slots, names)
    left = [slot for slot in slots if slot not in pairs]
    free = [name for name in names if name not in pairs.values()]
    free = [name for name in free if name in required] or free
    if len(left) == len(free) == 1:
        return pairs | {left[0]: free[0]}
    if left:
        raise ModelError(
            f".pdmodel doesn't keep the order of its {side} {', '.join(slots)}, and the rule's "
            f"are named {', '.join(names) or 'nothing'}: use Paddle's names, in any letter case, "
            "in the op or in a function for rt.add_import_rule"
        )
    return pairs
