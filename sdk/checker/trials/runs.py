"""The ways in which a variant is run on one input: chunks, memory, knobs and outputs."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from oarlock.checker.arrays import flatten
from oarlock.checker.inputs.sweep import LONG
from oarlock.checker.sandbox.worker import Run
from oarlock.checker.trials.trial import Trial
from oarlock.op_registry.schema import Schema, Variant

_MOST_RUNS = 4
# The steps that the simulator may take over a call: on an inessential input, an essential one, and
# an inessential one with a dim past the usual limit of a grid.
_STEPS = 2_000_000, 20_000_000, 120_000_000
_GRID_LIMIT = 65_535
_FEW_ELEMENTS = 1000

Styles = Callable[[random.Random], Iterator[Run]]


def _longest(trial: Trial) -> int:
    return max((size for x in flatten(trial.arguments).values() for size in x.shape), default=0)


def is_very_long(trial: Trial) -> bool:
    """Whether a dim is so long that only a linear op can be expected to finish."""
    return _longest(trial) > 3 * LONG // 2


def plain(rng: random.Random) -> Iterator[Run]:
    """No two runs share a chunking. Each end of a buffer meets a guard page, or it is shifted."""
    chunkings = rng.sample(["whole", "grain", "reversed", "random"], 2)
    poisons = rng.sample([0xFF, rng.choice([0x7B, 0xFB])], 2)
    placements = "end", rng.choice(("start", "shifted"))
    for placement, chunking, poison in zip(placements, chunkings, poisons, strict=True):
        threads = 1 if chunking == "whole" else rng.choice([2, 3, 4, 16])
        yield Run("", {}, chunking, threads, placement, poison)


def on_device(trial: Trial, essential: bool) -> Styles:
    """A simulated thread is slow, so a larger input gets one run, unless it is essential."""
    steps = _STEPS[1 if essential else 2 * (_longest(trial) > _GRID_LIMIT)]
    count = 2 if essential or trial.elements < _FEW_ELEMENTS else 1
    return lambda rng: iter(rng.sample(list(_device_runs(steps, rng)), count))


def _device_runs(steps: int, rng: random.Random) -> Iterator[Run]:
    """Blocks and threads run in each direction, on tensors that are aligned and that are not."""
    chunkings = rng.sample(["whole", "reversed"], 2)
    poisons = rng.sample([0xFF, rng.choice([0x7B, 0xFB, 0])], 2)
    for placement, chunking, poison in zip(("start", "shifted"), chunkings, poisons, strict=True):
        yield Run("", {}, chunking, 1, placement, poison, steps=steps)


def padded(run: Run) -> Run:
    """The run, with no guard page beside its tensors."""
    return replace(run, padded=True, placement="start" if run.placement == "end" else run.placement)


def for_address_sanitizer(rng: random.Random) -> Iterator[Run]:
    """On memory that the sanitizer watches."""
    yield replace(next(plain(rng)), placement="heap")


def threaded(rng: random.Random) -> Iterator[Run]:
    """Neighbouring chunks run on threads that nothing orders."""
    yield Run("", {}, "threads", rng.choice([2, 3, 7]), "heap")


def knob_values(
    variant: Variant, macro_names: Collection[str], builds: list[dict[str, int]], rng: random.Random
) -> list[dict[str, int]]:
    """Values for a few runs. Those of macro knobs come in the combinations that were built."""
    free = {name: values for name, values in variant.knobs.items() if name not in macro_names}
    orders = {name: rng.sample(values, len(values)) for name, values in free.items()}
    builds = rng.sample(builds, len(builds))
    return [
        {name: values[i % len(values)] for name, values in orders.items()} | builds[i % len(builds)]
        for i in range(min(_MOST_RUNS, max([len(builds), *map(len, orders.values())])))
    ]


def vary(
    styles: list[Run],
    variant: Variant,
    schema: Schema,
    knobs: list[dict[str, int]],
    rng: random.Random,
) -> Iterator[Run]:
    """The styles for one variant: over its knobs' values, in place, and with outputs left out."""
    optional = [p.name for p in schema.outputs if p.saved or (p.source and p.optional)]
    tensors = [p.name for p in (*schema.inputs, *schema.outputs) if p.kind == "tensor"]
    count = max(len(styles), len(knobs))
    count = 1 if len(styles) == 1 and variant.target == "cudasim" else count
    special = rng.randrange(max(count, 2))
    for i, style in enumerate(itertools.islice(itertools.cycle(styles), count)):
        unwanted = tuple(name for name in optional if i == special and rng.random() < 0.6)
        if style.placement == "shifted":
            style = replace(style, unshifted=tuple(x for x in tensors if rng.random() < 1 / 3))
        yield replace(
            style,
            variant=variant.label,
            knobs=knobs[i % len(knobs)],
            in_place=i == special,
            unwanted=unwanted,
        )
