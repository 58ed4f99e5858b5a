"""Turns a Paddle inference model into a graph, operator by operator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from oarlock.op_registry.registry import registry
from oarlock.runtime.importers import trainable, user_rules
from oarlock.runtime.importers.builder import ModelBuilder
from oarlock.runtime.importers.paddle import (
    custom_ops,
    json_format,
    layers,
    legacy_ops,
    proto_format,
    rules,
)
from oarlock.runtime.importers.paddle.program import (
    Inputs,
    Operator,
    Program,
    Slot,
    read_parameters,
)
from oarlock.runtime.ir.builder import Builder
from oarlock.runtime.ir.graph import Array, Graph, ModelError, Spec
from oarlock.runtime.ir.schemas import builtin_name
from oarlock.runtime.ir.values import MAX_RANK, Value

RULES = {**rules.RULES, **layers.RULES}
DOMAIN = "paddle"
_PARSERS = {".json": json_format.parse, ".pdmodel": proto_format.parse}
_WEIGHTS = ".pdiparams"
_GARBLED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)

Step: TypeAlias = Callable[[Builder, Operator, Inputs], Iterable[tuple[Slot, Any]]]
"""Records an operator, and pairs its outputs with their results."""


def read(path: Path, files: list[Path]) -> Graph:
    """The graph of a `.json` or `.pdmodel` file, or of the one model in a folder.

    It adds the files that it reads to `files`.
    """
    file = _model_in(path) if path.is_dir() else path
    try:
        program = _parse(file)
        steps = _steps(program)
        specs = {key: program.declared[key] for key in program.parameters}
        weights = _weights_of(file) or file.with_suffix(_WEIGHTS)
        files += [file, weights] if specs else [file]
        return _convert(program, steps, read_parameters(weights, specs) if specs else {})
    except MemoryError as error:
        raise ModelError(f"{file}: its tensors don't fit in memory: {error}") from error
    except ModelError as error:
        error.args = (f"{file}: {error}",)
        raise


def _weights_of(file: Path) -> Path | None:
    siblings = (x for x in file.parent.iterdir() if x.suffix.lower() == _WEIGHTS)
    return next((x for x in siblings if x.stem == file.stem), None)


def _model_in(folder: Path) -> Path:
    """Other JSON files lie beside models. Of one model in both formats, `.json` is read."""
    files = [x for x in sorted(folder.iterdir(), reverse=True) if x.suffix.lower() in _PARSERS]
    models = {x.stem: x for x in [x for x in files if _weights_of(x)] or files}
    if len(models) != 1:
        found = ", ".join(sorted(x.name for x in models.values())) or "none"
        raise ModelError(f"expected one Paddle model, a .json or a .pdmodel, but it has: {found}")
    return models.popitem()[1]


def _parse(file: Path) -> Program:
    try:
        program = _PARSERS[file.suffix.lower()](file.read_bytes())
    except _GARBLED as e:
        problem = f"it lacks the field {e}" if isinstance(e, KeyError) else e
        raise ModelError(f"it is truncated, garbled or not a Paddle program: {problem}") from None
    if not program.outputs:
        raise ModelError("it fetches no output, so it is not an inference model")
    return program


def _steps(program: Program) -> list[Step]:
    kinds = [(op.type, op.may_be_custom) for op in program.operators]
    steps = {kind: _step(*kind, program.is_legacy) for kind in set(kinds)}
    if missing := [(DOMAIN, kind[0]) for kind in kinds if not steps[kind]]:
        also = "A custom operator also resolves to the op of its name in a loaded library."
        raise user_rules.unsupported(missing, also)
    return [step for kind in kinds if (step := steps[kind])]


def _step(kind: str, may_be_custom: bool, is_legacy: bool) -> Step | None:
    """The user's rule, ours, or an op of the operator's name."""
    plain = kind.removesuffix("_")
    if rule := user_rules.RULES.get((DOMAIN, kind)) or user_rules.RULES.get((DOMAIN, plain)):
        return functools.partial(custom_ops.record, rule)
    if is_legacy and kind in legacy_ops.OPERATORS:
        return _legacy
    if not may_be_custom:
        return _ours if plain in RULES else None
    ops = [name for name in registry if name.endswith(f".{kind}") and not builtin_name(name)]
    if len(ops) > 1:
        raise ModelError(f"{kind} may be any of {', '.join(ops)}: choose with rt.add_import_rule")
    return functools.partial(custom_ops.record, registry[ops[0]]) if ops else None


@functools.cache
def _parameters(rule: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(rule).parameters)[1:]


def _call(rule: Callable[..., Any], g: Builder, inputs: list[Any], named: dict[str, Any]) -> Any:
    rest = _parameters(rule)[len(inputs) :]
    return rule(g, *inputs, **{name: named[name] for name in rest if name in named})


def _ours(g: Builder, op: Operator, inputs: Inputs) -> Iterable[tuple[Slot, Any]]:
    rule = RULES[op.type.removesuffix("_")]
    returned = _call(rule, g, [value for _, value in inputs], op.attributes)
    return zip(op.outputs, returned if isinstance(returned, tuple) else [returned], strict=False)


def _legacy(g: Builder, op: Operator, inputs: Inputs) -> Iterable[tuple[Slot, Any]]:
    form = legacy_ops.OPERATORS[op.type]
    slots = {name: value for name, value in inputs if value is not None}
    first = [slots.pop(name, None) for name in form.inputs]
    unknown = [name for name in slots if name not in form.renamed]
    if unknown := unknown + [x for x in legacy_ops.FUSED_BY_PADDLE if op.attributes.get(x)]:
        raise ModelError(f"{' and '.join(unknown)} is not supported")
    given = op.attributes | slots
    renamed = {new: given[old] for old, new in form.renamed.items() if given.get(old, []) != []}
    result = _call(RULES[form.rule], g, first, op.attributes | renamed)
    return [(slot, result) for slot in op.outputs if slot.name == form.output]


def _convert(program: Program, steps: list[Step], weights: dict[Hashable, Array]) -> Graph:
    g, declared = ModelBuilder(), program.declared
    values = {key: g.constant(weights.pop(key), name=declared[key].name) for key in list(weights)}
    for key in program.inputs:
        if key not in declared or declared[key].dtype is None:
            raise ModelError(f"the input {key!r} is not a tensor of a supported dtype")
        values[key] = g.input(declared[key])

    def value_of(key: Hashable) -> Value:
        if key not in values:
            name = declared[key].name if key in declared else key
            raise ModelError(f"it reads {name!r}, which is no supported output of an earlier node")
        return values[key]

    for op, step in zip(program.operators, steps, strict=True):
        with g.node(op.name, op.type), np.errstate(all="ignore"):
            found = [(slot, [value_of(key) for key in slot.keys]) for slot in op.inputs]
            inputs = [(x.name, xs if x.is_list else next(iter(xs), None)) for x, xs in found]
            for slot, result in step(g, op, inputs):
                parts = result if isinstance(result, list) else [result]
                if slot.keys and len(parts) != len(slot.keys):
                    raise ModelError(f"it has {len(slot.keys)} outputs, but gives {len(parts)}")
                for key, part in zip(slot.keys, parts, strict=False):
                    values[key] = _as_declared(g, part, declared.get(key, Spec("")))
            if op.type.endswith("_") and op.type != "batch_norm_":  # It works in place.
                values[op.inputs[0].keys[0]] = values[op.outputs[0].keys[0]]

    results = {name: value_of(key) for name, key in program.outputs}
    graph = g.finish([(Spec(name, y.dtype, y.shape), y) for name, y in results.items()])
    del results
    values.clear()
    trainable.tie_copies(graph)
    for name, array in graph.constants.items():  # One by one, each copy frees its original.
        graph.constants[name] = np.asarray(array, order="C")
    learning = program.trained or set(program.parameters)
    fixed = {spec.name: False for key, spec in declared.items() if key not in learning}
    graph.trainable = trainable.marks(graph, fixed)
    return graph


def _as_declared(g: Builder, result: Any, spec: Spec) -> Value:
    """The model's own shapes tell later rules the ranks, and the sizes that are fixed."""
    value = g.returned_by("its rule", result)
    if value.name is None:
        value.name, shape = spec.name or None, spec.shape
        fits = shape is not None and len(shape) <= MAX_RANK and value.ndim in (None, len(shape))
        if fits and value.array is None:
            value.set_shape(shape or ())
    return value
