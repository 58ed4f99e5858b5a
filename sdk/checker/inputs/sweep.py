"""The plans of a check: a sweep over the boundary cases, then random combinations."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from oarlock.builder.recipe import DEVICE_TARGETS
from oarlock.checker.inputs import strategies
from oarlock.checker.inputs.space import Plan, Space
from oarlock.checker.inputs.values import EXTREME, REGIMES
from oarlock.checker.inputs.views import STYLES, View
from oarlock.op_registry.dtypes import NUMPY_NAMES
from oarlock.op_registry.expressions import Bindings
from oarlock.op_registry.schema import Expr, Variant

# Each side of every vector width and of the usual tiles, and primes past the usual blocks.
SIZES = (0, 1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100)
SIZES += (127, 128, 129, 255, 256, 257, 512, 521, 1024)  # type: ignore[assignment]
LONG = 1031
LONGER = (2053, 4099, 8209, 70001)
"""For ops whose cost is linear in the dim. The last is past 16 bits, and past the usual grains."""

# For a GPU: around the largest block, and past 1,024 blocks of 256 threads, where grids are capped.
_DEVICE_SIZES = (96, 511, 513, 1023, 1025, 2048)
_DEVICE_LONGEST = 300_007

_MEDIUM = (9, 13, 17, 19, 23, 33, 37, 48, 64, 67, 70, 131)
_ESSENTIAL_SIZES = (0, 1, 19, 67, LONG)
_ESSENTIAL_REGIMES = list(REGIMES)[2:9]
# In these, it matters where a special value lands, so they are tried more often.
_POSITIONAL = ("ties", "halves", "nan", "infinite", "masked", "sparse")
_COSTLY = 300  # in a dim whose cost is not linear
_MOST_WORK = 1 << 21
_RANDOM_PLANS = 100
_EXAMPLES = 200  # of `inputs=`, at scale 1
_DTYPES_EACH = 4

Dtypes = dict[str, str]


@dataclass(frozen=True)
class PlanSpec:
    """What a plan is for. The rest of it is small and random."""

    pins: Bindings = field(default_factory=dict)
    """An int for a group is the size of one of its dims."""
    regime: str | None = None
    only: str | None = None
    """The one tensor that has the regime."""
    dtypes: Dtypes | None = None
    goal: Expr | None = None
    vary: float = 0.3
    """The chance that an attribute leaves its default."""
    styles: dict[str, str] | None = None
    """Those of the `strided` arguments that are views."""


def dtype_choices(variants: Sequence[Variant]) -> list[Dtypes]:
    """Every binding of the dtype variables that some function has."""
    found: list[Dtypes] = []
    names = sorted(NUMPY_NAMES, key=lambda name: name != "f32")
    for bound in (bound for variant in variants for bound in variant.dtypes):
        for shift in range(len(names) if None in bound.values() else 1):
            dtypes = {
                variable: dtype or names[shift * (2 * i + 1) % len(names)]
                for i, (variable, dtype) in enumerate(bound.items())
            }
            if dtypes not in found:
                found.append(dtypes)
    return found or [{}]


class Sweep:
    """Makes the plans of one op from a seed."""

    def __init__(
        self, space: Space, own: Sequence[Variant], variants: Sequence[Variant], seed: int
    ) -> None:
        """`variants` has the gradients' too, for their knobs and conditions."""
        self.space = space
        self.variants = variants
        self.dtypes = dtype_choices(own)
        self.axes = [*space.dims, *(g for g in space.groups if g not in space.broadcast[1:])]
        self.plain = "normal"
        """The regime of tensors that a plan is not about."""
        self.small_ints: set[str] = set()
        """The tensors whose integers must stay small."""
        self.linear: list[str] = []
        """The axes that may be longer than LONG."""
        self._strided = [param.name for param in space.tensors if param.strided]
        self._on_device = any(variant.target in DEVICE_TARGETS for variant in variants)
        self._rng = random.Random(seed)

    def plans(self, scale: float) -> Iterator[tuple[Plan, bool]]:
        """Each plan, and whether it is essential. A prefix of them has some of every kind."""
        if self.space.domain.inputs is not None:
            yield from self._drawn(scale)
            return
        conditions = dict.fromkeys(v.condition for v in self.variants if v.condition)
        goals = [goal for goal in conditions if self.space.can_evaluate(goal)]
        essential = list(self._essential())
        essential += [replace(spec, goal=goal) for goal in goals for spec in essential]
        yield from ((plan, True) for spec in essential if (plan := self.plan(spec)))
        for done in range(math.ceil(scale)):
            share = min(1, scale - done)
            kinds = [self._sizes(), self._longer(), self._tiles()]
            kinds += [self._values(), self._exact_ties(), self._options()]
            lists = [list(kind) for kind in (*kinds, self._random())]
            everything = [spec for specs in lists for spec in specs]
            for goal in goals:
                sample = self._rng.sample(everything, len(everything) // max(2, len(goals)))
                lists.append([replace(spec, goal=goal) for spec in sample])
            ranked = [
                (place / len(specs), spec)
                for specs in lists
                for place, spec in enumerate(self._rng.sample(specs, len(specs)))
            ]
            for rank, spec in sorted(ranked, key=lambda pair: pair[0]):
                if rank < share and (plan := self.plan(spec)):
                    yield plan, False

    def _some_dtypes(self, count: int = _DTYPES_EACH) -> list[Dtypes]:
        return self._rng.sample(self.dtypes, min(count, len(self.dtypes)))

    def _essential(self) -> Iterator[PlanSpec]:
        for dtypes in self.dtypes:
            yield PlanSpec(dtypes=dtypes, vary=0)
            yield PlanSpec(dict.fromkeys(self.axes[:1], 37), dtypes=dtypes)
        for name, options in self.space.options.items():
            yield from (PlanSpec({name: value}, vary=0) for value in options[1:4])
        for axis in self.axes:
            yield from (PlanSpec({axis: size}) for size in _ESSENTIAL_SIZES)
            if self._on_device and axis in self.linear:
                yield PlanSpec({axis: LONGER[-1]})  # past a grid's y and z
        for regime in _ESSENTIAL_REGIMES:
            yield from (PlanSpec(regime=regime, dtypes=dtypes) for dtypes in self._some_dtypes(2))
        for style in STYLES if self._strided else ():
            for names in (self._strided, *([name] for name in self._strided)):
                # Some strides show only with three dims, or only in a vector loop.
                pins = {axis: self._rng.choice((2, 3, 19)) for axis in self.space.dims[-2:]}
                yield PlanSpec(pins, styles=dict.fromkeys(names, style))

    def _sizes(self) -> Iterator[PlanSpec]:
        knobs = {k for v in self.variants for values in v.knobs.values() for k in values}
        around = {size for k in knobs if 0 < k < LONG for size in (k - 1, k, k + 1, 2 * k + 1)}
        around.update(_DEVICE_SIZES if self._on_device else ())
        each = _DTYPES_EACH if len(self.axes) <= 2 else 2 if len(self.axes) <= 4 else 1
        for axis, size in itertools.product(self.axes, sorted({*SIZES, *around})):
            for dtypes in self._some_dtypes(each) * (3 if size < 2 else 1):
                if size < _COSTLY or axis in self.linear:
                    yield PlanSpec({axis: size}, dtypes=dtypes)

    def _longer(self) -> Iterator[PlanSpec]:
        for axis in self.axes:
            for dtypes in self._some_dtypes():
                yield PlanSpec({axis: LONG}, dtypes=dtypes)
                # Long sums overflow narrow accumulators only if their terms have one sign.
                for regime in ("far", "unit", "ties"):
                    size = self._rng.choice((521, LONG)) if axis in self.linear else 263
                    yield PlanSpec({axis: size}, regime, dtypes=dtypes)
            if axis in self.linear:
                yield from (PlanSpec({axis: size}) for size in LONGER[:-1])
                yield from (PlanSpec({axis: LONGER[-1]}, dtypes=d) for d in self._some_dtypes(2))
                yield PlanSpec({axis: LONGER[-2]}, "ties")
                if self._on_device:
                    yield PlanSpec({axis: _DEVICE_LONGEST})

    def _tiles(self) -> Iterator[PlanSpec]:
        pairs = list(itertools.permutations(self.axes, 2))
        for first, second in self._rng.sample(pairs, min(len(pairs), 12)):
            for sizes in ((19, 35), (67, 131), (263, 70), (32, 64), (0, 0), (1, 1), (9, LONG)):
                if sizes[1] < _COSTLY or second in self.linear:
                    yield PlanSpec({first: sizes[0], second: sizes[1]})
        for _ in range(12):
            yield PlanSpec({axis: self._rng.choice(_MEDIUM) for axis in self.axes})
        yield PlanSpec(dict.fromkeys(self.axes, 1))

    def _values(self) -> Iterator[PlanSpec]:
        names = [param.name for param in self.space.tensors]
        for regime in REGIMES:
            positional = regime in _POSITIONAL
            alone = names if len(names) > 1 else []
            if alone and not positional:
                alone = [names[0], self._rng.choice(names[1:])]
            kinds = list(itertools.product(self._some_dtypes(6), [None, *alone]))
            for _ in range(math.ceil((20 if positional else 4) / len(kinds))):
                for dtypes, only in kinds:
                    wide = self.axes and self._rng.random() < 0.6
                    pins = {self._rng.choice(self.axes): self._rng.choice(_MEDIUM)} if wide else {}
                    yield PlanSpec(pins, regime, only, dtypes)

    def _exact_ties(self) -> Iterator[PlanSpec]:
        """A tie is real only if the float attributes are exact too."""
        exact = {
            name: [x for x in values if x in (0.5, 1.0, 2.0)]
            for name, values in self.space.options.items()
            if all(isinstance(x, float | None) for x in values)
        }
        for regime in ("ties", "halves", "halves", "powers") * (4 if any(exact.values()) else 1):
            pins = {name: self._rng.choice(values) for name, values in exact.items() if values}
            pins |= {axis: self._rng.choice(_MEDIUM) for axis in self.axes[-1:]}
            yield PlanSpec(pins, regime)

    def _options(self) -> Iterator[PlanSpec]:
        options = self.space.options
        for name, values in options.items():
            for value in values:
                yield from (PlanSpec({name: value}, dtypes=d) for d in self._some_dtypes(2))
                yield PlanSpec({name: value}, self._rng.choice(("ties", "halves", "tens")))
        switches = [name for name, values in options.items() if len(values) <= 4]
        for setting in itertools.islice(itertools.product(*(options[n] for n in switches)), 32):
            for dtypes in self._some_dtypes(2):
                yield PlanSpec(dict(zip(switches, setting, strict=True)), dtypes=dtypes)

    def _random(self) -> Iterator[PlanSpec]:
        rng = random.Random(self._rng.getrandbits(32))
        tensors = [None, *(param.name for param in self.space.tensors)]
        for _ in range(_RANDOM_PLANS):
            pins = {axis: rng.randint(*rng.choice(((1, 9), (0, 80)))) for axis in self.axes}
            pins |= {name: rng.choice(values) for name, values in self.space.options.items()}
            yield PlanSpec(pins, rng.choice([None, *REGIMES]), rng.choice(tensors))

    def _drawn(self, scale: float) -> Iterator[tuple[Plan, bool]]:
        essential = max(_EXAMPLES // 4, 2 * len(self.dtypes))
        count = max(essential, int(2 * _EXAMPLES * scale))
        drawn = strategies.examples(self.space.domain.inputs, count // 2, self._rng.getrandbits(32))
        for i in range(count):
            # Each example is used twice: with plain values, and with those of another regime.
            regime = self._rng.choice(list(REGIMES)) if i % 2 else None
            only = self._rng.choice([None, *(param.name for param in self.space.tensors)])
            dtypes = self.dtypes[i // 2 % len(self.dtypes)]
            buffer = drawn[i // 2 % len(drawn)].buffer
            plan = Plan(dtypes, {}, self._regimes(regime, only), self._rng.getrandbits(32), buffer)
            yield replace(plan, views=self._views(PlanSpec())), i < essential

    def _views(self, spec: PlanSpec) -> dict[str, View]:
        """A kernel may have a path for when all are dense, so that is common."""
        rng, styles = self._rng, spec.styles
        if styles is None:
            names = self._strided if self._strided and spec.vary and rng.random() < 0.7 else []
            styles = {name: rng.choice(STYLES) for name in names if rng.random() < 0.8}
        return {name: (style, rng.getrandbits(16)) for name, style in styles.items()}

    def _regimes(self, regime: str | None, only: str | None) -> dict[str, str]:
        regimes = {param.name: self.plain for param in self.space.tensors}
        for name in regimes:
            if (
                regime
                and only in (None, name)
                and not (name in self.small_ints and regime in EXTREME)
            ):
                regimes[name] = regime
        return regimes

    def plan(self, spec: PlanSpec) -> Plan | None:
        """A plan as near to `spec` as the conditions and the cost allow."""
        rng, space = self._rng, self.space
        if space.domain.inputs is not None:
            regimes = self._regimes(spec.regime, spec.only)
            drawn = rng.choice(strategies.examples(space.domain.inputs, _EXAMPLES // 4, 0))
            return Plan(spec.dtypes or self.dtypes[0], {}, regimes, 0, drawn.buffer)
        for _ in range(4):
            choices = space.repair(self._choose(spec), list(spec.pins), rng, spec.goal)
            if choices is not None and space.work(choices) <= _MOST_WORK * (64 if spec.goal else 2):
                regimes = self._regimes(spec.regime, spec.only)
                dtypes = spec.dtypes or rng.choice(self.dtypes)
                return Plan(dtypes, choices, regimes, rng.getrandbits(32), views=self._views(spec))
        return None

    def _choose(self, spec: PlanSpec) -> Bindings:
        rng, space = self._rng, self.space
        pinned = math.prod(max(1, spec.pins.get(axis, 1)) for axis in self.axes)
        small = [2, 3, 4, 5, 6, 7] if pinned < 100 else [2, 3] if pinned < 5000 else [1, 2]
        unequal = itertools.cycle(rng.sample(small, len(small)))
        sizes = {axis: spec.pins.get(axis, next(unequal)) for axis in self.axes}
        while math.prod(max(1, size) for size in sizes.values()) > _MOST_WORK // 4:
            free = [axis for axis in sizes if axis not in spec.pins and sizes[axis] > 1]
            axis = max(free or sizes, key=sizes.__getitem__)
            sizes[axis] = sizes[axis] // 2 | (sizes[axis] > 3)

        choices: Bindings = {}
        for name, options in space.options.items():
            varied = rng.choice(options[:8]) if rng.random() < spec.vary else options[0]
            choices[name] = spec.pins.get(name, varied)
        for axis, size in sizes.items():
            if axis in space.dims:
                choices[axis] = size
            elif axis not in spec.pins and spec.vary and rng.random() < 0.15:
                choices[axis] = ()
            else:
                extra = rng.choice((0, 0, 1, 1, 2, 3) if pinned < 100 else (0, 0, pinned < 5000))
                shape = [rng.choice((1, 2, 2, 3)) for _ in range(extra)]
                shape.insert(rng.randint(0, extra), size)
                choices[axis] = tuple(shape)
        if space.broadcast:
            choices.update(self._broadcasting(choices[space.broadcast[0]]))
        return choices

    def _broadcasting(self, shape: tuple[int, ...]) -> dict[str, Any]:
        rng, groups = self._rng, self.space.broadcast
        shapes = dict.fromkeys(groups, shape)
        if len(groups) > 1:
            for group in rng.sample(groups, rng.choice((0, 1, 1, len(groups) - 1, len(groups)))):
                kept = shape[rng.choice((0, rng.randint(0, len(shape)))) :]
                shapes[group] = tuple(size if rng.random() < 0.65 else 1 for size in kept)
        return shapes
