"""What can be chosen about an op's input, and how to make choices meet its conditions."""

from __future__ import annotations

import contextlib
import dis
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from hypothesis.strategies import SearchStrategy

from oarlock.checker.inputs import indexing, strategies
from oarlock.checker.inputs.indexing import Indexing
from oarlock.checker.inputs.views import View
from oarlock.checker.references import Domain, Function, domain_of
from oarlock.op_registry import expressions
from oarlock.op_registry.expressions import UNDEFINED, Bindings, conjuncts, names_in, walk
from oarlock.op_registry.schema import Expr, Param, Schema

_INTS = (1, 2, 3, 0, -1, 4, 5, -2, 7, 8, -3, 16, 17, 33, 100)
# Powers of two make exact ties with the tensors' values; the others make products inexact.
_FLOATS = (0.5, 2.0, 0.1, 1.0, 0.0, 0.25, -1.0, 0.9, 3.7, 0.01, -0.3, 4.0, 1e-3, 30.0, -0.5)
_REPAIR_STEPS = 12


@dataclass(frozen=True)
class Plan:
    """A small description of one input, from which `cases` makes the arrays."""

    dtypes: dict[str, str]
    choices: Bindings
    regimes: dict[str, str]
    seed: int
    drawn: bytes | None = None
    """The buffer of an `inputs=` example, which then replaces the choices."""
    shrunk: dict[str, bytes] = field(default_factory=dict)
    """By argument, the buffer to which shrinking has taken the example of its own strategy."""
    views: dict[str, View] = field(default_factory=dict)
    """By `strided` argument. One without a view is as dense as its alignment allows."""


class Space:
    """The choices that a schema and its reference leave open."""

    def __init__(self, schema: Schema, reference: Function) -> None:
        self.schema = schema
        self.domain = domain_of(reference)
        self.params = {param.name: param for param in schema.inputs}
        self.tensors = [param for param in schema.inputs if param.kind == "tensor"]
        self.conditions = [part for whole in schema.conditions for part in conjuncts(whole)]
        written = [dim for p in (*schema.inputs, *schema.outputs) for dim in p.dims or ()]
        self._shapes = [dim for dim in written if dim.op not in ("dim", "group", "const")]
        nodes = [node for dim in written for node in walk(dim)]
        self.dims = list(dict.fromkeys(node.value for node in nodes if node.op == "dim"))
        self.groups = list(dict.fromkeys(node.value for node in nodes if node.op == "group"))
        self.groups += [f"shape({param.name})" for param in self.tensors if param.dims is None]
        self.broadcast = [
            group
            for group in self.groups
            if group.startswith("shape(")
            or any(n.op == "broadcast" and group in names_in(n, self.params) for n in nodes)
        ]
        """Groups that are made from one shape, since unrelated ones would be refused."""

        self._validate(self.domain)
        self._implied = [
            condition
            for name, kind in self.domain.narrowed.items()
            if isinstance(kind, Indexing)
            for condition in indexing.conditions(schema, self.params[name], kind)
        ]
        self.conditions += self._implied
        self.pools = {
            name: strategies.examples(
                strategy, 300 if self.params[name].kind == "tensor" else 40, 0
            )
            for name, strategy in self.domain.narrowed.items()
            if not isinstance(strategy, Indexing)
        }
        self.options: dict[str, list[Any]] = {}
        """The values of every choice but the sizes. The first is the simplest."""
        for param in schema.inputs:
            if param.kind == "tensor":
                if param.optional:
                    self.options[f"{param.name} is None"] = [False, True]
                if param.is_list:
                    self.options[f"len({param.name})"] = [2, 1, 3, 5, 0]
            elif param.kind != "dtype":
                self.options[param.name] = self._options(param, reference)

    def _validate(self, domain: Domain) -> None:
        if domain.inputs is not None and not isinstance(domain.inputs, SearchStrategy):
            raise ValueError(f"@ol.reference: inputs is {domain.inputs!r}, expected a strategy")
        for name, strategy in domain.narrowed.items():
            if name not in self.params:
                raise ValueError(f"@ol.reference narrows {name!r}, which is not in {self.schema}")
            if isinstance(strategy, Indexing):
                indexing.validate(self.schema, self.params[name], strategy)
            elif not isinstance(strategy, SearchStrategy):
                raise ValueError(
                    f"@ol.reference: {name} is {strategy!r}, "
                    "expected ol.indices or a strategy, or ol.offsets"
                )

    def _options(self, param: Param, reference: Function) -> list[Any]:
        if param.name in self.pools:
            return list(dict.fromkeys(frozen(x.value) for x in self.pools[param.name]))
        default = frozen(param.default) if param.has_default else None
        named = self.constants_near(param.name, self.conditions)
        values: list[Any]
        if param.kind == "bool":
            values = [False, True]
        elif param.kind == "str":
            values = [x for x in named if isinstance(x, str)]
            values = values or _compared_strings(reference, param.name) or [default or ""]
        elif param.kind == "int":
            values = [*_INTS, *(x + d for x in named if isinstance(x, int) for d in (0, 1, -1))]
        else:
            values = [*_FLOATS, *(float(x) for x in named if not isinstance(x, str))]
            if isinstance(default, float):
                values += [10 * default, default / 2]
        if param.is_list:
            rng = random.Random(0)
            length = len(default or ())
            lengths = [length] * 9 if length else [2, 1, 3] * 3
            values = [tuple(rng.choices(values[:4], k=k)) for k in lengths] + [
                tuple(rng.choices(values[:9], k=k)) for k in (0, 1, 2, 3, 4, *lengths[:3])
            ]
        first = [] if default is None else [default]
        return list(dict.fromkeys([*first, *values[:1], *[None] * param.optional, *values]))

    def can_evaluate(self, expr: Expr) -> bool:
        """False for a gradient's condition that reads what only the gradient has."""
        named = (node.value for node in walk(expr) if node.op != "const" and node.value is not None)
        return all(name in (*self.params, *self.dims, *self.groups) for name in named)

    def admits(self, plan: Plan) -> bool:
        """Whether a plan that was saved earlier still fits the schema and the reference."""
        if set(plan.dtypes) != set(self.schema.variables):
            return False
        if plan.drawn or self.domain.inputs is not None:
            return bool(plan.drawn)
        narrowed = [name for name in self.pools if name in self.options and name not in plan.shrunk]
        return set(plan.choices) == {*self.dims, *self.groups, *self.options} and all(
            plan.choices[name] in self.options[name] for name in narrowed
        )

    def buffers(self, plan: Plan) -> dict[str, bytes]:
        """For each argument that its strategy gives as a whole, the buffer of the plan's value."""
        found = {}
        for name, pool in self.pools.items():
            planned = (x for x in pool if frozen(x.value) == plan.choices[name])
            chosen = next(planned, None) if name in plan.choices else pool[plan.seed % len(pool)]
            if chosen and (self.params[name].kind != "tensor" or np.ndim(chosen.value) > 0):
                found[name] = chosen.buffer
        return found | {name: x for name, x in plan.shrunk.items() if name in self.pools}

    def constants_near(self, name: str, conditions: Sequence[Expr]) -> list[Any]:
        """The constants of the conditions that read a choice."""
        reading = [c for c in conditions if name in names_in(c, self.params)]
        negated = [n.args[0] for c in reading for n in walk(c) if n.op == "neg"]
        constants = [n.value for c in reading for n in walk(c) if n.op == "const"]
        return constants + [-n.value for n in negated if n.op == "const"]

    def shape(self, param: Param, choices: Bindings) -> tuple[int, ...]:
        """A tensor's shape, or that of each item of a list."""
        return expressions.shape_of(param, choices, self.params)

    def work(self, choices: Bindings) -> int:
        """The product of all sizes: the cost of an op that has one loop for each."""
        sizes = [choices[dim] for dim in self.dims]
        sizes += [math.prod(choices[g]) for g in self.groups if g not in self.broadcast]
        sizes.append(max((math.prod(choices[g]) for g in self.broadcast), default=1))
        return math.prod(max(size, 1) for size in sizes)

    def broken(self, choices: Bindings, goal: Expr | None = None) -> list[Expr]:
        """The conditions that fail, and the dims that are negative or undefined."""
        failed = []
        wanted = conjuncts(goal) if goal else []
        for expr in (*self.conditions, *wanted):
            try:
                value = expressions.evaluate(expr, choices, self.params)
            except UNDEFINED:
                value = False
            if (value is None and expr in wanted) or (value is not None and not value):
                failed.append(expr)
        for expr in self._shapes:
            try:
                value = expressions.evaluate(expr, choices, self.params)
            except UNDEFINED:
                value = -1
            if isinstance(value, int) and value < 0:
                failed.append(expr)
        return failed

    def repair(
        self, choices: Bindings, pinned: Sequence[str], rng: random.Random, goal: Expr | None = None
    ) -> Bindings | None:
        """Nearby choices that meet the conditions and the goal, or None if none is found.

        Each step changes the choice that helps most, and a pinned one only if no other helps.
        """
        choices = dict(choices)
        for _ in range(_REPAIR_STEPS):
            broken = self.broken(choices, goal)
            if not broken:
                return choices
            culprit = rng.choice(broken)
            names = [name for name in names_in(culprit, self.params) if name in choices]
            rng.shuffle(names)
            moves: list[tuple[float, int, str, Any]] = []
            for name in sorted(names, key=lambda name: name in pinned):
                for value in self._moves(name, choices, culprit, rng):
                    left = self.broken({**choices, name: value}, goal)
                    if culprit not in left:
                        moves.append((len(left) + 1.5 * (name in pinned), len(moves), name, value))
                        if len(left) < len(broken):
                            break
                if moves and min(moves)[0] < len(broken):
                    break
            if moves:
                _, _, name, choices[name] = min(moves)
            elif names:
                options = list(self._moves(names[0], choices, culprit, rng))[:6]
                choices[names[0]] = rng.choice(options or [choices[names[0]]])
        return None

    def _moves(self, name: str, choices: Bindings, expr: Expr, rng: random.Random) -> Iterator[Any]:
        """Other values for a choice, nearest first, among them those that `expr` hints at."""
        now = choices[name]
        seen = []
        for node in walk(expr):
            with contextlib.suppress(*UNDEFINED):
                seen.append(expressions.evaluate(node, choices, self.params))
        hints = [x for x in seen if type(x) is int]

        def near(value: int) -> list[int]:
            found = {value + step for step in range(-4, 5)} | set(range(4))
            for hint in hints:
                found |= {hint - 1, hint, hint + 1, value + hint, value - hint}
                found |= {value // hint * hint + k * hint for k in (0, 1)} if hint else set()
            if expr in self._implied:  # A bound is often a product.
                found |= {value << power for power in range(1, 12)}
            # An empty tensor meets most conditions, and tests nothing.
            return sorted(found - {value}, key=lambda x: (x <= 0 < value, abs(x - value), x))

        param = self.params.get(name) if name in self.options else None
        if name in self.dims or name.startswith("len("):
            yield from (x for x in near(now) if x >= 0)
        elif name in self.groups:
            for rank in sorted(range(7), key=lambda rank: abs(rank - len(now))):
                yield (*(rng.randint(1, 3) for _ in range(rank)), *now)[len(now) :]
        else:
            yield from rng.sample(self.options[name], len(self.options[name]))
            if param is None or name in self.pools or now is None:
                return
            if param.is_list:
                plain = 1 if param.kind == "int" else 1.0
                yield from ((*now, *[plain] * size)[:size] for size in hints if 0 <= size <= 32)
                for i, item in enumerate(now):
                    others = near(item) if param.kind == "int" else _FLOATS
                    yield from ((*now[:i], x, *now[i + 1 :]) for x in others)
            elif param.kind == "int":
                yield from near(now)
            elif param.kind == "float":
                seen += self.constants_near(name, self.conditions)
                numbers = [float(x) for x in seen if type(x) in (int, float)]
                yield from ((a + b) / 2 for a in numbers for b in numbers)
                yield from (x + step for x in numbers for step in (1, -1))
            elif param.kind == "str":
                yield from (x for x in seen if isinstance(x, str))


def frozen(value: Any) -> Any:
    """A choice as plans hold it: in Python's own types, and with a tuple for a list."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def _compared_strings(function: Function, name: str) -> list[str]:
    """The strings in the reference's `name == "..."` and `name in (...)`."""
    code = getattr(function, "__code__", None)
    steps = list(dis.get_instructions(code)) if code else []
    found: list[Any] = []
    for load, constant, test in zip(steps, steps[1:], steps[2:], strict=False):
        compares = test.opname in ("COMPARE_OP", "CONTAINS_OP") and constant.opname == "LOAD_CONST"
        if compares and load.argval == name:
            several = isinstance(constant.argval, tuple | frozenset)
            found += sorted(constant.argval, key=str) if several else [constant.argval]
    return [x for x in found if isinstance(x, str)]
