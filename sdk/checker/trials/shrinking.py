"""Makes a failing plan and call as small and as plain as they can be while they still fail."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from oarlock.checker.arrays import flatten
from oarlock.checker.inputs.cases import BATCH, Unfit, make_arguments
from oarlock.checker.inputs.space import Plan, Space
from oarlock.checker.sandbox.worker import Run
from oarlock.checker.trials.trial import Invocation, Subject

# New sizes make new values, so a candidate gets several chances to fail.
_SEEDS = 3


def shrink(
    subject: Subject,
    plan: Plan,
    call: Invocation,
    fails: Callable[[Plan, Invocation], bool],
    attempts: int,
) -> tuple[Plan, Invocation]:
    """Takes simpler candidates until none fails, or `fails` has been called `attempts` times."""
    tried: set[str] = set()
    while True:
        for candidate in _candidates(subject, plan, call):
            if (key := repr(candidate)) in tried:
                continue
            if len(tried) >= attempts:
                return plan, call
            tried.add(key)
            if fails(*candidate):
                plan, call = candidate
                break
        else:
            return plan, call


def _candidates(
    subject: Subject, plan: Plan, call: Invocation
) -> Iterator[tuple[Plan, Invocation]]:
    space = subject.space
    if call.run.device != "cpu":  # It may get few attempts, and the hints rest on these.
        yield from ((plan, plainer) for plainer in _plainer_calls(subject, call) if plainer != call)
    for simpler in _smaller_examples(space, plan) if plan.drawn else _smaller(space, plan, True):
        yield simpler, call
    for plainer in _plainer_calls(subject, call):
        yield plan, plainer
    for name, regime in plan.regimes.items():
        if regime != "normal":
            yield replace(plan, regimes={**plan.regimes, name: "normal"}), call
    for simpler in () if plan.drawn else _smaller(space, plan, False):
        for seed in range(_SEEDS):
            yield replace(simpler, seed=seed or plan.seed), call


def _plainer_calls(subject: Subject, call: Invocation) -> Iterator[Invocation]:
    run, plain = call.run, Run(call.run.variant)
    if run.chunking != "threads":
        yield call._replace(run=replace(run, chunking="whole", threads=1))
        if run.chunking != "whole":
            yield call._replace(run=replace(run, chunking="grain"))
    if run.placement == "shifted":
        yield call._replace(run=replace(run, placement="start"))
    for setting in ("in_place", "unwanted"):
        yield call._replace(run=replace(run, **{setting: getattr(plain, setting)}))
    for knob in run.knobs:
        rest = {name: value for name, value in run.knobs.items() if name != knob}
        yield call._replace(run=replace(run, knobs=rest))
    below = subject.levels[: call.level]
    yield call._replace(after=tuple(level.variants[0].label for level in below))


def _smaller(space: Space, plan: Plan, only_big_steps: bool) -> Iterator[Plan]:
    for name, value in plan.choices.items():
        for simpler in _simpler_values(space, name, value, only_big_steps):
            choices = space.repair({**plan.choices, name: simpler}, [name], random.Random(0))
            if choices and _weight(space, choices) < _weight(space, plan.choices):
                yield replace(plan, choices=choices)
    # Shapes that broadcast can only shrink together.
    shapes = [plan.choices[group] for group in space.broadcast]
    for size in sorted({size for shape in shapes for size in shape}, reverse=True):
        for smaller in _below(size, only_big_steps) if len(shapes) > 1 else ():
            cut = [tuple(smaller if x == size else x for x in shape) for shape in shapes]
            yield replace(plan, choices=plan.choices | dict(zip(space.broadcast, cut, strict=True)))


def _simpler_values(space: Space, name: str, value: Any, only_big_steps: bool) -> Iterator[Any]:
    if name in space.dims or name.startswith("len("):
        yield from _below(value, only_big_steps)
    elif name in space.groups:
        yield from (value[:axis] + value[axis + 1 :] for axis in range(len(value)))
        yield (math.prod(value),)
        for axis, size in enumerate(value):
            for smaller in _below(size, only_big_steps):
                yield (*value[:axis], smaller, *value[axis + 1 :])
    else:
        yield space.options[name][0]


def _below(size: int, only_big_steps: bool) -> list[int]:
    """Smaller sizes, smallest first. Those just past a power of two have a tail and a body."""
    sizes = {1, 2, 3, *(2**k + 1 for k in range(2, size.bit_length())), size // 2}
    if not only_big_steps:
        sizes |= {4, *(size - 2**k for k in range(size.bit_length()))}
    return sorted(x for x in sizes if 0 < x < size) if size else [1]


def _weight(space: Space, choices: dict[str, Any]) -> tuple[float, int, int]:
    """What shrinking lowers. An empty dim counts as special, so it stays only if it matters."""
    lengths = [name for name in space.options if name.startswith("len(")]
    shapes = [(choices[name],) for name in (*space.dims, *lengths)]
    shapes += [choices[group] for group in space.groups]
    others = [name for name in space.options if name not in lengths]
    return (
        sum(math.prod(size or 1.5 for size in shape) for shape in shapes),
        sum(map(len, shapes)),
        sum(choices[name] != space.options[name][0] for name in others),
    )


def _smaller_examples(space: Space, plan: Plan) -> Iterator[Plan]:
    """The smaller `inputs=` examples of the same batch, smallest first."""
    assert plan.drawn is not None

    def elements(candidate: Plan) -> float:
        try:
            return sum(x.size for x in flatten(make_arguments(space, candidate)).values())
        except Unfit:
            return float("inf")

    others = [replace(plan, drawn=(plan.drawn[0], place)) for place in range(BATCH)]
    sized = sorted(((elements(other), other) for other in others), key=lambda pair: pair[0])
    return (other for size, other in sized if size < elements(plan))
