"""Compares gradients with finite differences of a float64 function.

A random direction tests a whole tensor at once. When it disagrees, halving finds one element, and
only that element's own derivative can fail a kernel.

A complex tensor counts as a real one with a last axis for its two parts. The gradient of that is
PyTorch's convention: the derivative by the real part, plus i times that by the imaginary part.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from oarlock.checker.arrays import (
    Arguments,
    Array,
    Tensors,
    as_pairs,
    complex_labels,
    finfo,
    flatten,
    from_pairs,
    is_float,
    largest,
    on_floats,
    transform,
    widened,
)
from oarlock.checker.judging.allowances import (
    ROUNDINGS,
    StatedError,
    is_byte_float,
    relative_error,
    storage_error,
)

Evaluate = Callable[[Arguments], Tensors | None]
Rerun = Callable[[Callable[[Array], Array], bool], Tensors | None]
"""The kernel's gradients, after a change to each floating-point input and saved output; if the
flag is set, to the forward op's other outputs too."""

# Each is a quarter of the last. The smallest suits values that lie 1e8 from zero.
_STEPS = [2.0**-k for k in range(7, 42, 2)]
# Differences in float64 resolve no more than this.
_FINEST = 2.0**-30
# Those of a reference that rounds to float32 are coarser, and still count up to this.
_COARSEST = 3e-3
# A kernel's own rounding noise excuses it up to this share of the gradient's scale.
_MOST_NOISE = 0.02
# A change past this share of the upstream gradient is a branch on `x == y`, and no rounding.
_LEAST_JUMP = 1e-3
_RERUNS = 20


class Slope(NamedTuple):
    """A derivative, and a bound on its error, which is large near a kink."""

    value: float
    error: float


class Disagreement(NamedTuple):
    """One wrong element of a gradient."""

    label: str
    """That of the input."""
    position: tuple[int, ...]
    """In a complex gradient, it ends with 0 for the real part or 1 for the imaginary."""
    got: float
    want: float
    tolerance: float


class FiniteDifferences:
    """The derivatives of `sum(upstream * function(arguments))`, taken when first needed.

    `inexact` is the error of the function itself, where that is an approximate kernel.
    """

    def __init__(
        self,
        function: Evaluate,
        arguments: Arguments,
        outputs: Tensors,
        upstream: Tensors,
        reads_outputs: bool,
        inexact: StatedError,
    ) -> None:
        self._complex, results = complex_labels(arguments), complex_labels(upstream)

        def on_pairs(arguments: Arguments) -> Tensors | None:
            outputs = function(from_pairs(arguments, self._complex))
            return outputs and as_pairs(outputs, results)

        arguments = as_pairs(arguments, self._complex)
        outputs, upstream = as_pairs(outputs, results), as_pairs(upstream, results)
        self._function, self._arguments, self._reads_outputs = on_pairs, arguments, reads_outputs
        self._inexact = inexact
        self._wide = widened(arguments)
        self._inputs = flatten(self._wide)
        self._outputs = {label: outputs[label] for label in upstream}
        self._upstream = flatten(widened(upstream))
        self._terms = max(x.size for x in (*self._inputs.values(), *upstream.values()))
        self._known: dict[tuple[str, int], tuple[list[Slope], Iterator[Slope]]] = {}

    def verdict(
        self, gradients: Tensors, dtype: np.dtype[Any], stated: StatedError, rerun: Rerun
    ) -> Disagreement | str:
        """A disagreement, or else "passed", "inconclusive" or "empty".

        `gradients` are by the label of their input, and `dtype` is the coarsest that the kernel
        saw.
        """

        def on_pairs(change: Callable[[Array], Array], every_output: bool) -> Tensors | None:
            again = rerun(functools.partial(_on_parts, change), every_output)
            return again and as_pairs(again, self._complex)

        statuses = set()
        with np.errstate(all="ignore"):
            for label, gradient in as_pairs(gradients, self._complex).items():
                if gradient.size:
                    found = _Test(self, label, gradient, dtype, stated, on_pairs).run()
                    if isinstance(found, Disagreement):
                        return found
                    statuses.add(found)
        return min(statuses, default="empty")

    def slopes(self, label: str, direction: Array) -> Iterator[Slope]:
        """Estimates from ever smaller steps. Every variant asks for the same ones."""
        key = label, zlib.crc32(direction.tobytes())
        if key not in self._known:
            self._known[key] = [], self._descend(self._wide, self._outputs, label, direction)
        known, more = self._known[key]
        yield from known
        for slope in more:
            known.append(slope)
            yield slope

    def shifts(self, label: str, direction: Array, error: float, slope: Slope) -> Iterator[float]:
        """How far the derivative moves when the inputs are off by rounding errors."""
        rng = np.random.default_rng(0)
        for _ in range(3):
            moved = on_floats(self._wide, lambda x: x * (1 + error * rng.uniform(-1, 1, x.shape)))
            outputs = self._function(moved)
            other = outputs and best(list(self._descend(moved, outputs, label, direction)))
            yield abs(other.value - slope.value) if other else np.inf

    def _descend(
        self, arguments: Arguments, outputs: Tensors, label: str, direction: Array
    ) -> Iterator[Slope]:
        middle = {name: outputs[name].reshape(g.shape) for name, g in self._upstream.items()}
        touched = {name: np.zeros(g.shape, bool) for name, g in self._upstream.items()}

        @functools.cache
        def rise(step: float) -> tuple[float, bool]:
            """How much the weighted sum grows, and whether any output moved."""
            shifted = transform(arguments, lambda k, x: x + step * direction if k == label else x)
            side = self._function(shifted)
            total, moved = 0.0, False
            for name, g in self._upstream.items():
                if side is None or name not in side or side[name].size != g.size:
                    return np.nan, True
                change = side[name].reshape(g.shape) - middle[name].astype(np.float64, copy=False)
                total += float(np.vdot(g, change))
                touched[name] |= change != 0
                moved |= bool(change.any())
            return total, moved

        # One good step is enough to pass most float32 kernels.
        yield Slope((rise(_STEPS[2])[0] - rise(-_STEPS[2])[0]) / (2 * _STEPS[2]), np.inf)
        # A function that rounds to float32 somewhere needs larger steps, and is noisier.
        coarse = any(y.dtype == np.float32 for y in middle.values()) or not rise(2.0**-34)[1]
        coarse |= any(self._inexact)
        unit = (2.0**-23 if coarse else 2.0**-52) + self._inexact.rtol
        offset = self._inexact.atol * sum(float(np.linalg.norm(g)) for g in self._upstream.values())
        last: tuple[float, float] | None = None
        refined: float | None = None
        for step in _STEPS[0 if coarse else 2 :]:
            (up, moved_up), (down, moved_down) = rise(step), rise(-step)
            central, bend = (up - down) / (2 * step), (up + down) / step
            if not np.isfinite(central):
                last = refined = None
                continue
            if not moved_up and not moved_down and any(mask.any() for mask in touched.values()):
                # Either the function is flat here, or it has rounded the step away.
                yield Slope(0.0, np.inf)
                return
            if last is not None:
                # Richardson's rule cancels the error of order step^2. The gap between the slopes
                # on the two sides shrinks with the step, unless there is a kink.
                value = (16 * central - last[0]) / 15
                kink = abs(4 * bend - last[1]) / 3
                drift = abs(value - (central if refined is None else refined))
                terms = ((g * middle[name])[touched[name]] for name, g in self._upstream.items())
                noise = offset + unit * sum(float(np.linalg.norm(x)) for x in terms)
                yield Slope(value, drift + kink + 2 * noise / step)
                refined = value
            last = central, bend


def _on_parts(change: Callable[[Array], Array], x: Array) -> Array:
    if x.dtype.kind != "c":
        return change(x)
    return np.asarray(change(x.real) + 1j * change(x.imag), x.dtype)


def best(slopes: list[Slope]) -> Slope | None:
    """The surest estimate that every finer one confirms: a large step can be steadily wrong."""
    trusted: list[Slope] = []
    for slope in (slope for slope in reversed(slopes) if slope.error < np.inf):
        if any(abs(slope.value - s.value) > 4 * (slope.error + s.error) for s in trusted):
            break
        trusted.append(slope)
    return min(trusted, key=lambda slope: slope.error, default=None)


class _Test:
    """One gradient of one kernel."""

    def __init__(
        self,
        owner: FiniteDifferences,
        label: str,
        gradient: Array,
        dtype: np.dtype[Any],
        stated: StatedError,
        rerun: Rerun,
    ) -> None:
        self.owner, self.label, self.dtype, self.rerun = owner, label, dtype, rerun
        self.x = owner._inputs[label]
        self.got = gradient.astype(np.float64)
        self.limit = float(finfo(gradient.dtype).max)
        stored = max(storage_error(dtype), storage_error(gradient.dtype) / 2)
        self.error = relative_error(dtype, owner._terms) + 2 * stored
        typical = float(np.median(np.abs(self.x))) or largest(self.x) or 1.0
        # Powers of two, so that the steps are exact.
        self.lengths = np.asarray(2.0 ** np.floor(np.log2(np.maximum(np.abs(self.x), typical / 4))))
        # Terms of these sizes cancel in a gradient that vanishes, and leave their rounding errors.
        self.upstream = largest(*owner._upstream.values())
        outputs = largest(*owner._outputs.values())
        cancelled = self.upstream * max(1, outputs / typical)
        self.floor = (relative_error(dtype) + storage_error(dtype)) * cancelled
        self.floor += float(finfo(gradient.dtype).smallest_subnormal) * is_byte_float(
            gradient.dtype
        )
        self.approximation = functools.partial(
            stated.in_gradient, upstream=self.upstream, outputs=outputs
        )

    def run(self) -> Disagreement | str:
        rng = np.random.default_rng(zlib.crc32(self.label.encode()))
        unusual = ~np.isfinite(self.got) | (np.abs(self.got) > 1e30)
        # An exact zero is often a kink, which would spoil a direction that moves all the others.
        for apart in (unusual, self.x == 0):
            for index in np.argwhere(apart)[:2]:
                if isinstance(found := self.element(tuple(map(int, index))), Disagreement):
                    return found
        among = np.flatnonzero(~unusual & (self.x != 0))
        weights = rng.choice([-1, -0.75, -0.5, 0.5, 0.75, 1], self.x.shape) * self.lengths

        def along(indices: Array) -> Array:
            direction = np.zeros(self.x.shape)
            direction.flat[indices] = weights.flat[indices]
            return direction

        if among.size == 0:
            return "inconclusive" if unusual.any() else "empty"
        if self.agrees(along(among)):
            return "passed"
        whole = along(among)
        slope = best(list(self.owner.slopes(self.label, whole)))
        if slope is None or abs(slope.value - self.claim(whole)) <= slope.error:
            return "inconclusive"
        while among.size > 1:
            first, second = np.array_split(among, 2)
            among = second if self.agrees(along(first)) else first
        found = self.element(tuple(map(int, np.unravel_index(among[0], self.x.shape))))
        return found if isinstance(found, Disagreement) else "inconclusive"

    def claim(self, direction: Array) -> float:
        return float(np.sum((self.got * direction)[direction != 0]))

    def agrees(self, direction: Array) -> bool:
        """Whether some step gives the kernel's value, or the surest allows it."""
        claimed = self.claim(direction)
        size = float(np.linalg.norm((self.got * direction)[direction != 0]))
        if not np.isfinite(size):
            return False
        tolerance = 2 * max(self.error, _FINEST) * size
        length = float(np.linalg.norm(direction))
        tolerance += (self.floor + self.approximation(size / length)) * length
        slopes = []
        for slope in self.owner.slopes(self.label, direction):
            if abs(slope.value - claimed) <= tolerance:
                return True
            slopes.append(slope)
            # Two estimates that agree closely with each other and not with the kernel end it.
            if len(slopes) > 2 and slope.error > slopes[-2].error > slopes[-3].error:
                sure = best(slopes)
                if sure and 1e4 * sure.error < abs(sure.value - claimed) < abs(sure.value):
                    return False
        sure = best(slopes)
        return bool(sure and abs(sure.value - claimed) <= 4 * sure.error <= _COARSEST * size)

    def element(self, index: tuple[int, ...]) -> Disagreement | None:
        length, got = float(self.lengths[index]), float(self.got[index])
        direction = np.zeros(self.x.shape)
        direction[index] = length
        if np.isfinite(got) and self.agrees(direction):
            return None
        slope = best(list(self.owner.slopes(self.label, direction)))
        if slope is None:
            return None
        want = slope.value / length
        sane = np.abs(self.got[np.abs(self.got) < 1e30])
        scale = max(abs(want), float(sane.max(initial=0)))
        tolerance = max(self.error, _FINEST) * 2 * scale + self.floor + 8 * slope.error / length
        tolerance += self.approximation(scale)
        if not np.isfinite(got) and 8 * slope.error / length > _MOST_NOISE * abs(want) + self.floor:
            return None
        # The forward op's outputs come rounded, and a kernel that reads them cannot help that.
        most = np.inf if self.owner._reads_outputs else _MOST_NOISE * max(scale, self.upstream)
        noises = (min(4 * gap, most) for gap in self.noises(index))
        # An output that has saturated, as a softmax does at 1, doesn't move with the inputs.
        gaps = self.noises(index, every_output=True) if self.owner._reads_outputs else ()
        saturated = (gap for gap in gaps if gap < _LEAST_JUMP * self.upstream)
        shifts = self.owner.shifts(self.label, direction, self.error, slope)
        for allowances in ([0.0], noises, saturated, (2 * gap / length for gap in shifts)):
            base = tolerance
            for allowance in allowances:
                tolerance = max(tolerance, base + allowance)
                if abs(got - want) <= tolerance or abs(want) + tolerance >= self.limit:
                    return None
        if np.isfinite(got) and self.is_tied(index):
            return None
        return Disagreement(self.label, index, got, want, tolerance)

    def noises(self, index: tuple[int, ...], every_output: bool = False) -> Iterator[float]:
        """How far the kernel's own value moves when its arguments move by a few roundings."""
        rng = np.random.default_rng(0)

        def nudge(x: Array) -> Array:
            most = 1 if storage_error(x.dtype) else ROUNDINGS // 2
            steps = rng.integers(-most, most + 1, x.shape) * float(finfo(x.dtype).eps)
            return (x.astype(np.float64) * (1 + steps)).astype(x.dtype)

        # Reruns are plain calls, so they must not excuse what only this call's strides, knobs or
        # chunks have caused.
        plain = self.rerun(lambda x: x, False)
        got = float(plain[self.label][index]) if plain and self.label in plain else self.got[index]
        for _ in range(_RERUNS):
            again = self.rerun(nudge, every_output)
            if again and self.label in again:
                value = float(again[self.label][index])
                if np.isfinite(value) or np.isfinite(got):
                    yield abs(value - got) if np.isfinite(value - got) else np.inf

    def is_tied(self, index: tuple[int, ...]) -> bool:
        """Whether the element sits on a kink that one coordinate cannot show, as in a median."""
        value = self.x[index]
        attributes = [x for x in self.owner._arguments.values() if isinstance(x, float)]
        if any(abs(x) == abs(value) for x in attributes):
            return True
        tied = self.x == value
        others = (x for k, x in self.owner._inputs.items() if k != self.label and is_float(x.dtype))
        if value != 0 and any((x == value).any() for x in others):
            return True
        return int(tied.sum()) > 1 and self.agrees(np.where(tied, self.lengths, 0))
