"""Tests an op's traits and its shape rule, which the passes take on trust."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oarlock import shape_rules
from oarlock.checker.arrays import Arguments, Array, flatten, shapes_of, transform
from oarlock.checker.judging import messages
from oarlock.checker.judging.tolerance import Judge
from oarlock.op_registry import expressions, traits
from oarlock.op_registry.schema import Schema, Trait
from oarlock.sizes import UNKNOWN, Size, Symbol, Undecided

Attempt = tuple[str, Callable[[], Arguments]]
"""Another way to the same results, if a trait is true: in words, and as a function."""

# In turn: no size is symbolic, every one is, and some are, with some ranks and values unknown.
_SYMBOLIC_SHARES = (0, 1, 0.5, 0.5)
_UNKNOWN_SHARE = 0.2


class _Refused(Exception):
    """The kernel gave no results."""


def disprove_trait(
    trait: Trait,
    kernel: Callable[[Arguments], Any],
    judge: Judge,
    schema: Schema,
    arguments: Arguments,
    results: Arguments,
    rng: np.random.Generator,
) -> str | None:
    """A message, unless the kernel is as right on the arguments rearranged as the trait allows.

    `kernel` gives the outcome of a run.
    """
    bindings = expressions.bind_call(schema, shapes_of(arguments))
    if trait.name == "channels_last" or not traits.holds(trait, schema, bindings):
        return None
    operands = {name: arguments[name] for name in traits.operands(trait, schema)}

    def call(change: Callable[[Array], Array], **others: Any) -> Arguments:
        changed = transform(operands, lambda _, x: np.array(change(x), order="C"))
        outcome = kernel(arguments | changed | others)
        if outcome.kind != "returned":
            raise _Refused(outcome.message)
        return dict(outcome.results)

    if trait.name == "elementwise":
        attempt = _shuffled(results, call, rng)
    else:
        attempt = _transposed(trait, schema, bindings, arguments, results, call, rng)
    if attempt is None:
        return None
    how, run = attempt
    try:
        mismatch = judge.verdict(run()).mismatch
        problem = mismatch and messages.mismatch(mismatch).partition("\n")[0]
    except _Refused as error:
        problem = f"it fails: {error}"
    return problem and (
        f"the schema declares {trait}, but given {how}, {problem}\n"
        "hint: the passes would give wrong results for this op; take the trait out of its schema"
    )


def _transposed(
    trait: Trait,
    schema: Schema,
    bindings: expressions.Bindings,
    arguments: Arguments,
    results: Arguments,
    call: Callable[..., Arguments],
    rng: np.random.Generator,
) -> Attempt | None:
    """What the layout pass does to an op that declares `along`."""
    operands = {trait.args[0]: arguments[trait.args[0]]}
    rank = max((x.ndim for x in flatten(operands).values()), default=0)
    if rank < 2 or any(x.ndim != rank for x in flatten(operands).values()):
        return None
    perm = rng.permutation(rank).tolist()
    perm = perm[::-1] if perm == sorted(perm) else perm
    given = shape_rules.with_numbers(arguments)[trait.args[1]] if trait.args[1:] else None
    if (axes := traits.moved_axes(trait, schema, bindings, given, perm)) is None:
        return None
    orders = {k: traits.output_perm(perm, axes, y.ndim) for k, y in flatten(results).items()}
    if None in orders.values():
        return None
    named = {name: traits.as_argument(schema.params[name], axes) for name in trait.args[1:]}
    words = "".join(f", with {name}={value}" for name, value in named.items())
    named = {k: np.array(x, np.int64) if schema.params[k].host else x for k, x in named.items()}
    inverse = np.argsort(perm).tolist()

    def restored(label: str, y: Array) -> Array:
        order = orders.get(label) or []
        return y.transpose(order) if len(order) == y.ndim else y

    def run() -> Arguments:
        return transform(call(lambda x: x.transpose(inverse), **named), restored)

    return f"{trait.args[0]} transposed by {inverse}{words}", run


def _shuffled(
    results: Arguments, call: Callable[..., Arguments], rng: np.random.Generator
) -> Attempt | None:
    """Two calls, so that an op that reads all the elements, such as `x - x.mean()`, shows too."""
    first = next(iter(flatten(results).values()))

    def part(places: Array) -> Arguments:
        line = rng.permutation([len(places), *[1] * (first.ndim - 1)])
        return call(lambda x: np.broadcast_to(x, first.shape).flat[places].reshape(line))

    def run() -> Arguments:
        joined = transform(results, lambda _, y: np.empty_like(y, order="C"))
        for places in np.array_split(rng.permutation(first.size), 2):
            for label, y in flatten(part(places)).items():
                flatten(joined)[label].flat[places] = y.ravel()
        return joined

    return None if first.size < 2 else ("the elements in another order, half at a time", run)


def disprove_shape_rule(
    rule: shape_rules.ShapeRule,
    schema: Schema,
    arguments: Arguments,
    results: Arguments,
    rng: np.random.Generator,
) -> str | None:
    """A message, unless all that the rule says is true of the results' shapes."""
    for share in _SYMBOLIC_SHARES:
        given, values = _symbolic(schema, arguments, share, rng)
        try:
            problem = next(_false_claims(rule, schema, given, results, values), None)
        except Undecided:
            continue
        except Exception as error:
            problem = f"the shape rule raised {type(error).__name__}: {error}"
        if problem:
            taken = [name for name in shape_rules.parameters(rule) if name in given]
            call = ", ".join(f"{name}={given[name]!r}" for name in taken)
            legend = "; ? is a symbolic size" if values else ""
            return f"{problem}\nhint: the rule was given {call}{legend}"
    return None


def _false_claims(
    rule: shape_rules.ShapeRule,
    schema: Schema,
    given: Arguments,
    results: Arguments,
    values: dict[Symbol, int],
) -> Iterator[str]:
    """A symbol that the rule has made may stand for anything, but for the same wherever it is."""
    values = dict(values)

    def meaning(size: Size, real: int) -> int:
        if isinstance(size, int):
            return size
        value = size.evaluate(values)
        return values.setdefault(size, real if value is None else value)

    for name, returned in shape_rules.apply(rule, schema, given).items():
        ys, shapes = results[name], returned
        if not isinstance(ys, list):
            ys, shapes = [ys], [returned]
        for y, sizes in zip(ys, map(shape_rules.as_sizes, shapes), strict=False):
            if y is not None and sizes is not None:
                claim = (*map(meaning, sizes, y.shape), *sizes[y.ndim :])
                if claim != y.shape:
                    yield f"{name} has shape {y.shape}, and the shape rule gives {claim}"


def _symbolic(
    schema: Schema, arguments: Arguments, share: float, rng: np.random.Generator
) -> tuple[Arguments, dict[Symbol, int]]:
    """The arguments as a graph may know them, and what each symbol stands for."""
    values: dict[Symbol, int] = {}
    is_mixed = 0 < share < 1

    def size(n: int) -> Any:
        if rng.random() >= share:
            return n
        twins = [symbol for symbol, value in values.items() if value == n and is_mixed]
        values[symbol := twins[0] if twins else Symbol()] = n
        return symbol

    def number(n: Any, least: int = 0) -> Any:
        if is_mixed and rng.random() < _UNKNOWN_SHARE:
            return UNKNOWN
        return size(n) if type(n) is int and n >= least else n

    def tensor(name: str, x: Array) -> Any:
        is_host = schema.params[name].host
        if (is_mixed and rng.random() < _UNKNOWN_SHARE) or (is_host and x.ndim > 1):
            return UNKNOWN
        if is_host:
            # Two sizes of 0 in a shape are the exception that docs/passes.md makes.
            least = int(np.count_nonzero(x == 0) > 1)
            return tuple(number(n, least) for n in x.tolist()) if x.ndim else number(x.item())
        return tuple(map(size, x.shape))

    return _replaced(arguments, tensor), values


def _replaced(arguments: Arguments, function: Callable[[str, Array], Any]) -> Arguments:
    def replace(name: str, x: Any) -> Any:
        if isinstance(x, list):
            return [replace(name, item) for item in x]
        return function(name, x) if isinstance(x, np.ndarray) else x

    return {name: replace(name, x) for name, x in arguments.items()}
