"""Makes a failing plan and call as small and as simple as they can be while they still fail."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from oarlock.checker.inputs import strategies
from oarlock.checker.inputs.space import Plan, Space
from oarlock.checker.sandbox.worker import Run
from oarlock.checker.trials.subject import Subject
from oarlock.checker.trials.trial import Invocation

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

    def still_fails(candidate: tuple[Plan, Invocation]) -> bool:
        if (key := repr(candidate)) in tried or len(tried) >= attempts:
            return False
        tried.add(key)
        return fails(*candidate)

    def descend(best: tuple[Plan, Invocation]) -> tuple[Plan, Invocation]:
        while simpler := next(filter(still_fails, _candidates(subject, *best)), None):
            best = simpler
        return best

    plan, call = descend((plan, call))
    plan = _shrink_examples(subject.space, plan, lambda simpler: still_fails((simpler, call)))
    return descend((plan, call))


def _shrink_examples(space: Space, plan: Plan, fails: Callable[[Plan], bool]) -> Plan:
    """Shrinks what the reference's strategies gave, and stays within those."""

    def shrunk(strategy: Any, buffer: bytes, place: Callable[[Plan, bytes], Plan]) -> Plan:
        start = strategies.example(strategy, buffer)
        best = start and strategies.shrink(strategy, start, lambda x: fails(place(plan, x)))
        return place(plan, best.buffer) if best and best is not start else plan

    if plan.drawn:
        plan = shrunk(space.domain.inputs, plan.drawn, lambda old, x: replace(old, drawn=x))
    for name, buffer in space.buffers(plan).items():
        plan = shrunk(space.domain.narrowed[name], buffer, functools.partial(_with_example, name))
    return plan


def _with_example(name: str, plan: Plan, buffer: bytes) -> Plan:
    return replace(plan, shrunk={**plan.shrunk, name: buffer})


def _candidates(
    subject: Subject, plan: Plan, call: Invocation
) -> Iterator[tuple[Plan, Invocation]]:
    space = subject.space
    if call.run.device != "cpu":  # It may get few attempts, and the hints rest on these.
        yield from ((plan, simple) for simple in _simpler_calls(subject, call) if simple != call)
    for name, (style, _) in plan.views.items():
        others = {key: view for key, view in plan.views.items() if key != name}
        yield replace(plan, views=others), call
        if style != "padded":
            yield replace(plan, views=others | {name: ("padded", 1)}), call
    for simpler in () if plan.drawn else _smaller(space, plan, True):
        yield simpler, call
    for simple in _simpler_calls(subject, call):
        yield plan, simple
    for name, regime in plan.regimes.items():
        if regime != "normal":
            yield replace(plan, regimes={**plan.regimes, name: "normal"}), call
    for simpler in () if plan.drawn else _smaller(space, plan, False):
        for seed in range(_SEEDS):
            yield replace(simpler, seed=seed or plan.seed), call


def _simpler_calls(subject: Subject, call: Invocation) -> Iterator[Invocation]:
    run, plain = call.run, Run(call.run.variant)
    if run.chunking != "threads":
        yield call._replace(run=replace(run, chunking="whole", threads=1))
        if run.chunking != "whole":
            yield call._replace(run=replace(run, chunking="grain"))
    if run.placement == "shifted":
        yield call._replace(run=replace(run, placement="start", unshifted=()))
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
