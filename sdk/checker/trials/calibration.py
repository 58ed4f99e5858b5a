"""Asks a reference a few questions before the sweep, to learn which inputs are worth making."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from oarlock.checker.arrays import Arguments, flatten, on_floats, widened
from oarlock.checker.inputs.cases import Unfit
from oarlock.checker.inputs.indexing import Indexing
from oarlock.checker.inputs.sweep import LONG, PlanSpec, Sweep
from oarlock.checker.judging import oracle
from oarlock.checker.sandbox.builds import Build
from oarlock.checker.trials.subject import Subject
from oarlock.checker.trials.trial import Crashed, Trial

_LINES = 100_000
_NO_ANSWER = (Unfit, Crashed, oracle.Rejected, oracle.TooSlow)


def calibrate(subject: Subject, sweep: Sweep, plain: Build) -> None:
    """Sets what `sweep` and `subject` leave to be measured."""

    def trials(spec: PlanSpec, count: int) -> Iterator[Trial]:
        for _ in range(count):
            with contextlib.suppress(*_NO_ANSWER):
                if plan := sweep.plan(spec):
                    yield Trial(subject, plan, plain, _LINES)

    # Logarithms, variances and probabilities make only NaNs of values that have both signs.
    usable = {
        regime: [trial for trial in trials(PlanSpec(regime=regime, vary=0), 8) if _is_finite(trial)]
        for regime in ("normal", "unit")
    }
    if len(usable["unit"]) > len(usable["normal"]) + 2:
        sweep.plain = "unit"

    samples, domain = usable[sweep.plain], subject.space.domain
    if not domain.finite:
        subject.infinities_cancel = any(_infinities_cancel(subject, x.arguments) for x in samples)
    for trial in sorted(samples[:4], key=lambda x: x.elements):  # A large one may take gigabytes.
        for name, x in trial.arguments.items():
            # An integer that the reference takes for a count must not be a billion.
            is_wide_int = isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.itemsize > 2
            is_index = isinstance(domain.narrowed.get(name), Indexing)
            if is_wide_int and not is_index and name not in sweep.small_ints:
                counted = {**trial.arguments, name: np.full_like(x, 1 << 19)}
                if _peak_bytes(subject, counted) > 1 << 19:
                    sweep.small_ints.add(name)

    for axis in sweep.axes if domain.inputs is None else ():
        trial = next(trials(PlanSpec({axis: LONG}, vary=0), 2), None)  # type: ignore[assignment]
        if trial and _peak_bytes(subject, trial.arguments) < 200 * trial.elements + 100_000:
            sweep.linear.append(axis)


def _is_finite(trial: Trial) -> bool:
    return all(np.isfinite(x).all() for x in trial.judge.want.values())


def _ask(subject: Subject, arguments: Arguments) -> oracle.Answer:
    level = subject.levels[0]
    assert level.reference is not None
    with oracle.counting_lines(level.reference, _LINES):
        return oracle.ask(level.schema, level.reference, widened(arguments))


def _infinities_cancel(subject: Subject, arguments: Arguments) -> bool:
    """Whether infinities of both signs make a NaN, where those of one sign pass through."""
    rng = np.random.default_rng(0)
    with contextlib.suppress(*_NO_ANSWER):
        mixed = on_floats(arguments, lambda x: rng.choice([np.inf, -np.inf], x.shape))
        one_sign = on_floats(arguments, lambda x: np.full(x.shape, np.inf))
        both, one = (_ask(subject, x).tensors for x in (mixed, one_sign))
        return any(np.isnan(both[k]).any() and not np.isnan(x).all() for k, x in one.items()) or (
            len(flatten(arguments)) > 1 and any(np.isnan(x).any() for x in both.values())
        )
    return False


def _peak_bytes(subject: Subject, arguments: Arguments) -> float:
    level = subject.levels[0]
    assert level.reference is not None
    try:
        with oracle.counting_lines(level.reference, _LINES):
            return oracle.peak_bytes(level.schema, level.reference, widened(arguments))
    except oracle.TooSlow:
        return float("inf")
